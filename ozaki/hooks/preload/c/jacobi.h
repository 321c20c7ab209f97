// cuSOLVER's gesvdj leaves its residual and its number of sweeps in an object of the caller's. After a call that ozaki
// took, that object holds nothing, so the functions that read it are answered here: no sweep, and no residual.
#pragma once
#include "call.h"

// Notes whether ozaki took the latest call that was given this object.
void note_jacobi_call(word parameters, bool was_taken);
