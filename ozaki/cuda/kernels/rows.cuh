// What is known about each row of an operand, and the scale that follows. Mirrors planning/rows.py.
#pragma once
#include "view.cuh"

struct alignas(16) Row {
    int top, lowest;                     // exponents of the highest and the lowest set bit
    float norm, total, mean, deviation;  // in units of 2^top
    int unit;                            // exponent of one step of the proof's magnitude bytes
    int nonfinite;
};

// The largest value of each figure over an operand's rows.
struct Summary {
    double nonfinite, width, span, norm, inverse_norm, inverse_total, inverse_mean;
    double total_per_norm, norm_per_mean, total_per_mean, deviation_per_mean;
};
constexpr int FIGURES = sizeof(Summary) / sizeof(double);

// Per-row records of a window of an operand.
template <class Record> struct Table {
    Record* first;
    i64 pitch;

    __device__ __forceinline__ Record& at(u32 matrix, u32 row) const { return first[matrix * pitch + row]; }
};

// For each entry of a result, the first level of the ladder of budgets that proves it.
struct Levels {
    u8* data;
    i64 matrix_stride, row_stride;
};

struct Scaling {
    double room;
    i64 by_norm, octaves;

    // The largest s with 2^s · size <= room · 2^octaves. The floor of the logarithm of a quotient is the
    // exponent field of the difference of the bit patterns.
    __device__ __forceinline__ int exponent(const Row& row) const {
        const double size = by_norm && row.norm > 0 ? row.norm : 1.0f;
        return int((__double_as_longlong(room) - __double_as_longlong(size)) >> 52) + int(octaves) - row.top;
    }
};
