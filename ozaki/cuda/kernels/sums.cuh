// The INT8 products leave their sums in squares of 64 x 64, in the order [matrix][square][plane][row][column].
// A matrix's squares are in row-major order.
//
// Entries are bytes for residues, floats for magnitudes, and otherwise 64-bit integers. The bytes of a group are
// ordered so that a tensor-core thread stores 16 adjacent ones: column 8j + i is byte 8i + j.
#pragma once
#include "view.cuh"

constexpr int GROUP = 64, PLANE_STRIDE = GROUP * GROUP;

struct Sums {
    void* data;
    i64 planes, groups, rows;  // A group is 64 columns.

    // Returns the first of a row's 64 entries in one group of one plane.
    template <class Entry>
    __device__ __forceinline__ Entry* at(u32 matrix, u32 plane, u32 group, u32 row) const {
        const u32 square = (matrix * ceil_div(rows, GROUP) + row / GROUP) * u32(groups) + group;
        return static_cast<Entry*>(data) + u64(square * u32(planes) + plane) * PLANE_STRIDE + row % GROUP * GROUP;
    }
};
