// In a dry run, copies a few rows of a large call's two factors to the ledger. rehearsal.py reads them after the run.
//
// The copy is made after the call, so that it holds a solver's factors and solution. On a GPU it is queued on the
// caller's stream, and nothing waits for it.
#pragma once
#include "call.h"

// Takes a sample of a call that has just been counted in this row, if one is due.
void sample(const struct call *call, struct ledger *ledger, struct row *row);
