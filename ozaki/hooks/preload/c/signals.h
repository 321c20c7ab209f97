// Keeps the program's signals away from our threads, and from work that must not be left half done.
#pragma once
#include "call.h"

#include <signal.h>

// Blocks every signal but those of faults. Threads that are started meanwhile inherit that.
void block_signals(sigset_t *before);

// Does the same, but leaves open the signals that end or stop a program, since a call may be long.
void block_most_signals(sigset_t *before);

// Between these two, the program's handlers do not run on any thread. Signals that came are then raised again.
void hold_signals(void);
void release_signals(void);
