// Copies and norms of a batch of matrices. A thread or a few take each entry or column, so members may be tiny.
// Their references are the array operations of linalg/backend.py.
#include "scalars.cuh"

constexpr int THREADS = 256;

struct Batch {
    char* address;
    i64 rows, columns, down, across, members, pitch;

    __device__ __forceinline__ Matrix member(u64 number) const {
        return {address + number * pitch, rows, columns, down, across};
    }
};

struct Copy {
    Batch source, target;
    i64 lower_only, clears_above;
};

extern "C" __global__ __launch_bounds__(THREADS) void copy_members(const __grid_constant__ Copy job) {
    const Batch& shape = job.target;
    const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x, area = shape.rows * shape.columns, member = index / area;
    if (member >= job.target.members) return;
    const bool by_rows = shape.across < shape.down;
    const u32 entry = index - member * area, run = by_rows ? shape.columns : shape.rows;
    const int row = by_rows ? entry / run : entry % run, column = by_rows ? entry % run : entry / run;
    if (column <= row || !job.lower_only)
        job.target.member(member)(row, column) = job.source.member(member)(row, column);
    else if (job.clears_above) job.target.member(member)(row, column) = number(0);
}

struct Norms {
    Batch a;
    i64 lanes;   // So many adjacent lanes sum one column. It is a power of two, up to 32.
    u64* norms;  // These are the bits of a double for each member, and start as zero.
};

// Finds each member's largest sum of magnitudes down a column. It is NaN if the member holds an Inf or a NaN.
extern "C" __global__ __launch_bounds__(THREADS) void one_norms(const __grid_constant__ Norms job) {
    const int lanes = job.lanes, rows = job.a.rows;
    const u64 line = (u64(blockIdx.x) * THREADS + threadIdx.x) / lanes, member = line / job.a.columns;
    const bool exists = member < job.a.members;
    const Matrix a = job.a.member(member);
    const int column = line - member * a.columns;
    double sum = 0;
#pragma unroll 4
    for (i64 row = exists ? threadIdx.x % lanes : rows; row < rows; row += lanes) {
        const ELEMENT x = a(row, column);
        const double real = x.part[0], imaginary = x.part[IMAGINARY];
        sum += (COMPLEX ? hypot(real, imaginary) : fabs(real)) + (real * 0 + imaginary * 0);
    }
    for (int step = 1; step < lanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    // Without their signs, doubles compare as their bits do, and a NaN is the greatest.
    if (exists && threadIdx.x % lanes == 0) atomicMax(job.norms + member, u64(__double_as_longlong(sum)) << 1 >> 1);
}
