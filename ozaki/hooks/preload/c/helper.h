// Sends a call on host arrays to the helper process, which computes it. helper.py is the other side.
//
//   ASK    The helper says whether it wants the call, and makes room in the shared memory.
//   RUN    The operands are there. The helper computes the result in their place, and answers when it is whole.
//   DONE   The result has been copied back, so the helper may give the memory up.
//
// Nothing of the program's is written before the answer to RUN, so after any failure the original can still run.
#pragma once
#include "call.h"

// Gives the call its outcome, and returns the floating-point exceptions for `raise_exceptions`.
unsigned offer_to_helper(struct call *call);
