// Reductions over groups of adjacent lanes. Every lane of a group gets the same result.
#pragma once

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
