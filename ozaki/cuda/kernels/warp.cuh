// Reductions over groups of adjacent lanes. Every lane of a group gets the same result.
#pragma once

// Combines the values of each group of LANES lanes.
template <int LANES, class T, class Combine> __device__ __forceinline__ T across(T value, Combine combine) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
}
template <int LANES, class T> __device__ __forceinline__ T sum_across(T value) {
    return across<LANES>(value, [](T a, T b) { return a + b; });
}
template <int LANES, class T> __device__ __forceinline__ T max_across(T value) {
    return across<LANES>(value, [](T a, T b) { return max(a, b); });
}

// Returns the sum over this lane and the lanes before it. Unlike the others, it gives each lane its own result.
template <class T> __device__ __forceinline__ T running_sum(T value) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
        const T earlier = __shfl_up_sync(~0u, value, step);
        if (threadIdx.x % 32 >= step) value += earlier;
    }
    return value;
}
