// Starts the helper process in such a way that the program cannot notice it, and that it ends with the program.
//
// A process that has called exec always signals its end to its parent, and an orphan goes to a subreaper or to
// process 1, which the program may be. So the helper's parent is a keeper: a clone that never calls exec and has no
// exit signal, which wait() therefore ignores. It shares the program's memory, so that none has to be copied.
#pragma once
#include "call.h"

#include <sys/types.h>

struct keeper {
    pid_t pid;
    int socket;  // This is the program's end. The helper has the other as its standard input.
    dev_t device;
    ino_t inode;
    void *memory;
    size_t size;
};

bool start_keeper(struct keeper *keeper);

// Returns whether the socket is still ours. A program may close every descriptor, and use the numbers again.
bool has_socket(const struct keeper *keeper);

// Ends the helper and the keeper, if there are any, and waits for that.
void stop_keeper(struct keeper *keeper);

// Lets go of the parent's helper in a forked child.
void forget_keeper(struct keeper *keeper);
