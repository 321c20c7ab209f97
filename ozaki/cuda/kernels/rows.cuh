// What is known about each row of an operand, and the scale that follows. Mirrors planning/rows.py.
#pragma once
#include "view.cuh"

struct alignas(16) Row {
    int top, lowest;                     // exponents of the highest and the lowest set bit
    float norm, total, mean, deviation;  // in units of 2^top
    int unit;                            // exponent of one step of the proof's magnitude bytes
    int nonfinite;
};

// Per-row records of a window of an operand.
template <class Record> struct Table {
    Record* first;
    i64 pitch;

    __device__ __forceinline__ Record& at(u32 matrix, u32 row) const { return first[matrix * pitch + row]; }
};

struct Scaling {
    double room;
    i64 by_norm;

    // The largest s with 2^s · size <= room. The floor of the logarithm of a quotient is the exponent
    // field of the difference of the bit patterns.
    __device__ __forceinline__ int exponent(const Row& row) const {
        const double size = by_norm && row.norm > 0 ? row.norm : 1.0f;
        return int((__double_as_longlong(room) - __double_as_longlong(size)) >> 52) - row.top;
    }
};
