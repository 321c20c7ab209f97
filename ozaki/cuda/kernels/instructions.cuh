// Wrappers for PTX instructions that every card's kernels use. NVRTC 12.1 and 12.2 do not declare them as intrinsics.
#pragma once
#include "view.cuh"

// Returns c plus the products of the four unsigned bytes of a and of b.
__device__ __forceinline__ u32 dp4a(u32 a, u32 b, u32 c) {
    asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
}

// These return c plus the products of the two halves of a and the low, or the high, two bytes of b.
__device__ __forceinline__ u32 dp2a_lo(u32 a, u32 b, u32 c) {
    asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
}
__device__ __forceinline__ u32 dp2a_hi(u32 a, u32 b, u32 c) {
    asm("dp2a.hi.u32.u32 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c));
    return c;
}

// Returns the place of the highest bit that differs from the sign bit, or -1 if none does.
__device__ __forceinline__ int highest_unlike_sign(u32 word) {
    int place;
    asm("bfind.s32 %0, %1;" : "=r"(place) : "r"(word));
    return place;
}

// Starts to bring the line of memory around an address into L2.
__device__ __forceinline__ void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Returns the sum of all 32 lanes' values to each of them.
__device__ __forceinline__ u32 warp_sum(u32 value) {
    asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(value));
    return value;
}
