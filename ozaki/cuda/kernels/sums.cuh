// Where the INT8 products leave their sums: [matrix][plane][group of 64 columns][row][64 entries].
//
// Entries are bytes for residues and 64-bit integers otherwise. The bytes of a group are ordered so that
// a tensor-core thread stores 16 adjacent ones: column 32h + 8b + 2t + e is byte 16t + 8h + 4e + b.
#pragma once
#include "view.cuh"

constexpr int GROUP = 64;

struct Sums {
    void* data;
    i64 planes, groups, rows;

    __device__ __forceinline__ i64 plane_stride() const { return groups * rows * GROUP; }

    template <class Entry>
    __device__ __forceinline__ Entry* at(u32 matrix, u32 plane, u32 group, u32 row) const {
        return static_cast<Entry*>(data) + (((matrix * planes + plane) * groups + group) * rows + row) * GROUP;
    }
};
