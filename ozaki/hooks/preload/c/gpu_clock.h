// Times large calls on the GPU with events, which are read when they have passed. Nothing waits for them.
#pragma once
#include "call.h"

void start_gpu_clock(struct call *call);

// Arranges for the GPU's time, once it is known, to replace the host's nanoseconds that were `added` to a total.
void stop_gpu_clock(const struct call *call, _Atomic word *total, word added);

// Returns for how many of a thread's calls this one's time stands. The first all count, and then one in seventeen,
// which is a prime so as not to fall in step with a program's loop.
enum { BEFORE_SAMPLING = 256, SAMPLE_STEP = 17 };
static inline word sample_weight(uint64_t number) {
    return number <= BEFORE_SAMPLING ? 1 : number % SAMPLE_STEP ? 0 : SAMPLE_STEP;
}
