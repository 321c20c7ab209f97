// Finds a BLAS or LAPACK routine for a program that has none of its own.
//
// Such a program looked for an optional library, and found our symbols. ozaki computes most of its calls, and the rest
// go to the library that SciPy or NumPy uses.
#pragma once
#include "call.h"

// Loads a library that has the routine, out of the program's sight, and returns the routine. Returns NULL if none has.
void *last_resort(const struct symbol *symbol);
