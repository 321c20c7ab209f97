// Kernels are queued before it is known whether they are wanted. These structs let each check that for itself, and
// return at once if it is not. They mirror core/job.py and core/steps.py.
#pragma once
#include "instructions.cuh"

// Lets a kernel run only if the selection is this level.
struct Gate {
    const i64* selection;  // It is null if the kernel is to run in any case.
    i64 level;

    __device__ __forceinline__ bool opens() const { return !selection || *selection == level; }
};

// Each block of screen.cu leaves a byte for each of these counts. planning/screening.py says what they mean.
enum Count { EXPENSIVE, GRADED, HARD, STRAY };

// Reads what screen.cu found, and holds the limits on its counts. Whole warps must call the methods.
struct Votes {
    const uint2* words;  // It is null if there was no sample.
    i64 blocks, most_expensive, least_graded, most_hard;

    // Returns the total of one count over all blocks.
    __device__ __forceinline__ u32 tally(Count count) const {
        const u32 lane = threadIdx.x % 32;
        const uint2 own = 2 * lane < u32(blocks) ? __ldg(words + lane) : uint2{};
        return warp_sum((own.x + own.y) >> 8 * count & 255);
    }
    // Returns whether enough of the sample is graded along k for balancing to help.
    __device__ __forceinline__ bool graded() const { return words && tally(GRADED) >= u32(least_graded); }
    // Returns whether the hard entries are few enough, and close enough together, to be repaired.
    __device__ __forceinline__ bool patchy() const {
        return tally(HARD) <= u32(most_hard) && tally(STRAY) <= u32(most_expensive);
    }
    // Returns whether the sample shows that native will be faster.
    __device__ __forceinline__ bool hopeless() const {
        return words && tally(EXPENSIVE) > u32(most_expensive) && !graded() && !patchy();
    }
};
