// What is known about each row of an operand, and the scale that follows. This mirrors planning/rows.py.
#pragma once
#include "view.cuh"

constexpr int CHUNK = 128;  // This many columns are measured, encoded and skipped together.
constexpr u32 SLAB = 256;   // This many rows share an occupancy: a mask of the chunks that hold nonzeros.

// Holds what measuring found out about one row.
struct alignas(16) Row {
    int top, lowest;                     // These are the exponents of the highest and the lowest set bit.
    float norm, total, mean, deviation;  // These are in units of 2^top.
    i64 nonfinite;
};

// Holds the largest value of each figure over an operand's rows.
struct Summary {
    double nonfinite, width, span, norm, inverse_norm, inverse_total, inverse_mean;
    double total_per_norm, norm_per_mean, total_per_mean, deviation_per_mean;
};
constexpr int FIGURES = sizeof(Summary) / sizeof(double);

// Locates the row records and occupancies of a window of an operand. In a slab's occupancy, bit c >> shift is clear
// only if chunk c is zero in all its finite rows.
struct Table {
    Row* first;
    u64* slabs;
    i64 pitch, first_row, shift;

    __device__ __forceinline__ Row& at(u32 matrix, u32 row) const { return first[matrix * pitch + row]; }
    __device__ __forceinline__ u64& occupancy(u32 matrix, u32 row) const {
        return slabs[matrix * ceil_div(pitch, SLAB) + min(u32(first_row) + row, u32(pitch) - 1) / SLAB];
    }
    // Returns the occupancy of the window's SLAB rows around this one, which may lie in two of the operand's slabs.
    // Encode and multiply must agree on it, so both call this.
    __device__ __forceinline__ u64 occupancy_around(u32 matrix, u32 row) const {
        return __ldg(&occupancy(matrix, row / SLAB * SLAB)) | __ldg(&occupancy(matrix, row | (SLAB - 1)));
    }
};

// Tells which of `count` chunks, from chunk `first` on, an occupancy marks. Its methods number them from `first`.
struct Occupied {
    u64 bits;
    u32 first, count, shift;

    __device__ __forceinline__ bool has(u32 chunk) const { return bits >> ((first + chunk) >> shift) & 1; }
    __device__ __forceinline__ u32 size() const { return below(first + count) - below(first); }

    // Returns the first marked chunk from `chunk` on, or at least `count` if there is none.
    __device__ __forceinline__ u32 from(u32 chunk) const {
        const u32 bit = (first + chunk) >> shift;
        if (has(chunk)) return chunk;
        return bits >> bit ? ((bit + __ffsll(bits >> bit) - 1) << shift) - first : count;
    }

    // Returns the first unmarked chunk from `chunk` on, or `count` if there is none.
    __device__ __forceinline__ u32 end_of_run(u32 chunk) const {
        return min(Occupied{~bits, first, count, shift}.from(chunk), count);
    }

    // Returns how many of the operand's chunks before `end` are marked, counting from its very first.
    __device__ __forceinline__ u32 below(u32 end) const {
        const u32 bit = end >> shift;
        return (__popcll(bits & ((1ull << bit) - 1)) << shift) + (bits >> bit & 1 ? end - (bit << shift) : 0);
    }
};

// Points to a byte for each entry of a result, which is the first level of the ladder of budgets that proves it.
struct Levels {
    u8* data;
    i64 matrix_stride, row_stride;
};

// Says how rows are scaled before they are rounded. A row's size is its norm, or else its leading power of two.
struct Scaling {
    double row_range;
    i64 by_norm, octaves;

    // Returns the largest s with 2^s · size <= row_range · 2^octaves. The floor of the logarithm of a quotient is
    // the exponent field of the difference of the bit patterns.
    __device__ __forceinline__ int exponent(const Row& row) const {
        const double size = by_norm && row.norm > 0 ? row.norm : 1.0f;
        return int((__double_as_longlong(row_range) - __double_as_longlong(size)) >> 52) + int(octaves) - row.top;
    }
};
