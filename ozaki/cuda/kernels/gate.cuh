// A product is queued for the likeliest budget before the verdict is known. Mirrors core/steps.py.
#pragma once
#include "view.cuh"

struct Gate {
    const i64* verdict;  // null if the kernel is to run in any case
    i64 level;

    __device__ __forceinline__ bool opens() const { return !verdict || *verdict == level; }
};
