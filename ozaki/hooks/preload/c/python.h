// Runs device_calls.py on the calling thread, where that is safe. The program's signals, floating-point state and
// CUDA context stay its own.
#pragma once
#include "call.h"

// Gives the call its outcome, or returns why Python could not be asked.
const char *offer_to_python(struct call *call);
