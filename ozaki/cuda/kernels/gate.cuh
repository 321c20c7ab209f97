// Kernels are queued before it is known whether they are wanted. These structs let each check that for itself, and
// return at once if it is not. They mirror core/job.py and core/steps.py.
#pragma once
#include "instructions.cuh"

// From sm_90 on, a kernel may be started before the one ahead of it in the stream has ended, which hides the latency of
// its launch. This waits until that one has ended and its writes can be seen. The kernels that launches.py lists as
// STARTING_EARLY call it before they touch global memory.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start once every block of this one has called it. Otherwise it starts as the last block exits.
// The last kernel of a program must not call it, since the next is then another library's.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Lets a kernel run only if the selection is this level.
struct Gate {
    const i64* selection;  // It is null if the kernel is to run in any case.
    i64 level;

    // Waits for the previous kernel, and returns whether this one is wanted.
    __device__ __forceinline__ bool opens() const {
        await_previous_kernel();
        return !selection || *selection == level;
    }
};

// Holds what one block of screen.cu found among its VOTERS entries. planning/screening.py says what is counted.
struct Vote {
    u32 counts;     // It has a byte for each Count.
    u32 expensive;  // It has four bits for each of the FILLS.
};
enum Count { GRADED, HARD, STRAY, OCCUPIED };
constexpr int VOTERS = 4, FILLS = 8, OCCUPIED_STEPS = 30;
__device__ constexpr u32 SIXTEENTHS[FILLS] = {16, 13, 10, 8, 6, 4, 2, 1};  // These are the fills.

// Reads what screen.cu found, and holds the limits on its counts. Whole warps must call the methods.
struct Votes {
    const uint4* words;  // Each holds two votes. It is null if there was no sample.
    i64 blocks, most_expensive, least_graded, most_hard;

    // Returns the sum of the two votes that this lane adds up.
    __device__ __forceinline__ Vote own() const {
        const u32 lane = threadIdx.x % 32;
        const uint4 both = 2 * lane < u32(blocks) ? words[lane] : uint4{};
        return {both.x + both.z, both.y + both.w};
    }
    // These return totals over all blocks.
    __device__ __forceinline__ u32 tally(Count count) const { return warp_sum(own().counts >> 8 * count & 255); }
    __device__ __forceinline__ u32 expensive(int fill) const { return warp_sum(own().expensive >> 4 * fill & 15); }

    // Returns the number of the fill that is nearest to the sample's mean.
    __device__ __forceinline__ int nearest_fill() const {
        const u32 occupied = tally(OCCUPIED), whole = OCCUPIED_STEPS * VOTERS * u32(blocks);
        int fill = 0;
#pragma unroll
        for (int i = 1; i < FILLS; ++i) fill += 32 * occupied <= (SIXTEENTHS[i - 1] + SIXTEENTHS[i]) * whole;
        return fill;
    }
    // Returns whether enough of the sample is graded along k for balancing to help.
    __device__ __forceinline__ bool graded() const { return words && tally(GRADED) >= u32(least_graded); }
    // Returns whether the hard entries are few enough, and close enough together, to be repaired.
    __device__ __forceinline__ bool patchy() const {
        return tally(HARD) <= u32(most_hard) && tally(STRAY) <= u32(most_expensive);
    }
    // Returns whether the sample shows that native will be faster. Easy data is told by the first count alone.
    __device__ __forceinline__ bool hopeless() const {
        const u32 most = most_expensive;
        return words && expensive(0) > most && expensive(nearest_fill()) > most && !graded() && !patchy();
    }
};
