// Kernels are queued before it is known whether they are wanted, and look for themselves. Mirrors core/steps.py.
#pragma once
#include "instructions.cuh"

struct Gate {
    const i64* verdict;  // null if the kernel is to run in any case
    i64 level;

    __device__ __forceinline__ bool opens() const { return !verdict || *verdict == level; }
};

// What screen.cu found: a byte for every four sampled entries. Whole warps read it.
struct Votes {
    const u32* words;  // null if there was no sample
    i64 entries, most_dear;

    // The low half of a byte marks the entries that are too dear, and the high half those that are graded.
    __device__ __forceinline__ u32 tally(int half) const {
        const u32 lane = threadIdx.x % 32;
        return warp_sum(16 * lane < u32(entries) ? __popc(__ldg(words + lane) >> 4 * half & 0x0f0f0f0f) : 0);
    }
    __device__ __forceinline__ bool graded() const { return words && 4 * tally(1) >= 3 * u32(entries); }
    __device__ __forceinline__ bool hopeless() const { return words && tally(0) > u32(most_dear) && !graded(); }
};
