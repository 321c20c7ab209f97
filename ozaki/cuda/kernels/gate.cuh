// Kernels are queued before it is known whether they are wanted, and look for themselves. Mirrors core/steps.py.
#pragma once
#include "instructions.cuh"

struct Gate {
    const i64* selection;  // null if the kernel is to run in any case
    i64 level;

    __device__ __forceinline__ bool opens() const { return !selection || *selection == level; }
};

// What screen.cu found: for each of its blocks, a byte for each count. Whole warps read it.
enum Count { EXPENSIVE, GRADED, HARD, STRAY };

struct Votes {
    const uint2* words;  // null if there was no sample
    i64 blocks, most_expensive, least_graded, most_hard;

    __device__ __forceinline__ u32 tally(Count count) const {
        const u32 lane = threadIdx.x % 32;
        const uint2 own = 2 * lane < u32(blocks) ? __ldg(words + lane) : uint2{};
        return warp_sum((own.x + own.y) >> 8 * count & 255);
    }
    __device__ __forceinline__ bool graded() const { return words && tally(GRADED) >= u32(least_graded); }
    __device__ __forceinline__ bool patchy() const {
        return tally(HARD) <= u32(most_hard) && tally(STRAY) <= u32(most_expensive);
    }
    __device__ __forceinline__ bool hopeless() const {
        return words && tally(EXPENSIVE) > u32(most_expensive) && !graded() && !patchy();
    }
};
