// Counts calls in memory that every process of a run has mapped, so that no way of ending loses a count.
// ledger.py makes that memory, and reads it.
#pragma once
#include "call.h"

enum { TINY_WORK = 1 << 18 };

// After a thread's first tiny calls, only a sample is timed. Until the next, the others can be counted in a few steps.
extern _Thread_local struct tiny_calls {
    word seen, until_sample;
    uint64_t work;                            // This is added to the ledger with the next sample.
    _Atomic word *products[TYPE_UNKNOWN];  // These count the thread's tiny host products, once there has been one.
} tiny_calls HIDDEN;

void start_counting(struct call *call);

// In a dry run, this may also sample the operands of a call that has `succeeded`.
void count(const struct call *call, bool succeeded);
