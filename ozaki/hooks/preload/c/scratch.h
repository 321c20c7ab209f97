// Gives the GPU's scratch memory back to the card once no call has used it for a second.
//
// The pool keeps it between calls, since mapping memory anew takes longer than a product gains.
#pragma once
#include "call.h"

// Notes that a call has just used its pool. The call's context must be current.
void note_scratch(const struct call *call);
