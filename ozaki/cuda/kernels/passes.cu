// The solvers' simple passes over a matrix or a batch: copies, row swaps, lists of members and norms.
// They share one file so that a first solve compiles them at once. Their references are in core/backend.py.
#include "scalars.cuh"

constexpr int SIDE = 32, THREADS = 256;

__device__ __forceinline__ u64 thread_number() { return u64(blockIdx.x) * THREADS + threadIdx.x; }

struct Copy {
    Matrix source, target;
    i64 lower_only, clears_above;
};

// Calls visit(row, column) for a thread's entries of the block's tile. A warp takes adjacent ones.
template <class Visit> __device__ __forceinline__ void walk(const Matrix& a, Visit visit) {
    const int down = ceil_div(a.rows, SIDE), top = blockIdx.x % down * SIDE, left = blockIdx.x / down * SIDE;
#pragma unroll
    for (int entry = threadIdx.x, turn = 0; turn < SIDE * SIDE / THREADS; ++turn, entry += THREADS) {
        const int fast = entry % SIDE, slow = entry / SIDE, by_rows = a.across < a.down;
        const int row = top + (by_rows ? slow : fast), column = left + (by_rows ? fast : slow);
        if (row < a.rows && column < a.columns) visit(row, column);
    }
}

// Copies one matrix or its lower triangle, at full speed whichever way the source and the target lie.
extern "C" __global__ __launch_bounds__(THREADS) void copy_tiles(const __grid_constant__ Copy job) {
    __shared__ ELEMENT tile[SIDE][SIDE + 1];
    walk(job.source, [&](int i, int j) {
        if (j <= i || !job.lower_only) tile[i % SIDE][j % SIDE] = job.source(i, j);
    });
    __syncthreads();
    walk(job.target, [&](int i, int j) {
        if (j <= i || !job.lower_only) job.target(i, j) = tile[i % SIDE][j % SIDE];
    });
}

// Writes zeros above the diagonal of one matrix, the target.
extern "C" __global__ __launch_bounds__(THREADS) void clear_tiles(const __grid_constant__ Copy job) {
    walk(job.target, [&](int i, int j) {
        if (j > i) job.target(i, j) = number(0);
    });
}

// Copies a batch, with a thread for each entry, so its members may be tiny.
extern "C" __global__ __launch_bounds__(THREADS) void copy_members(const __grid_constant__ Copy job) {
    const Matrix& shape = job.target;
    const u64 area = shape.rows * shape.columns, member = thread_number() / area;
    if (member >= shape.members) return;
    const bool by_rows = shape.across < shape.down;
    const u32 entry = thread_number() - member * area, run = by_rows ? shape.columns : shape.rows;
    const int row = by_rows ? entry / run : entry % run, column = by_rows ? entry % run : entry / run;
    ELEMENT& target = job.target.member(member)(row, column);
    if (column <= row || !job.lower_only) target = job.source.member(member)(row, column);
    else if (job.clears_above) target = number(0);
}

struct IntegerCopy {
    const void* source;
    i64 source_bytes, target_bytes, length, shift;
    void* target;
};

// Adds a shift to integers of 32 or 64 bits, and stores them in either width.
extern "C" __global__ __launch_bounds__(THREADS) void copy_integers(const __grid_constant__ IntegerCopy job) {
    const u64 at = thread_number();
    if (at >= job.length) return;
    const i64 value = job.source_bytes == 8 ? static_cast<const i64*>(job.source)[at]
                                            : static_cast<const int*>(job.source)[at];
    if (job.target_bytes == 8) static_cast<i64*>(job.target)[at] = value + job.shift;
    else static_cast<int*>(job.target)[at] = value + job.shift;
}

struct Lists {
    Matrix first, second;
    i64 length;
    char** addresses;
};

// Lists the addresses of the first batch's members, and after those, if the list is longer, the second's.
extern "C" __global__ __launch_bounds__(THREADS) void list_members(const __grid_constant__ Lists job) {
    const u64 at = thread_number(), members = job.first.members;
    if (at >= job.length) return;
    job.addresses[at] = (at < members ? job.first.member(at) : job.second.member(at - members)).address;
}

struct MemberSwaps {
    Matrix a;
    const int* pivots;  // Each member has one for each of its rows, counted from 1.
    i64 backwards;
};

// Swaps every row of a batch with its pivot, as LAPACK's laswp does. A thread takes one column of one member.
extern "C" __global__ __launch_bounds__(THREADS) void swap_in_members(const __grid_constant__ MemberSwaps job) {
    const u64 member = thread_number() / job.a.columns;
    if (member >= job.a.members) return;
    const Matrix a = job.a.member(member);
    const int column = thread_number() - member * a.columns, rows = a.rows;
    for (int turn = 0; turn < rows; ++turn) {
        const int row = job.backwards ? rows - 1 - turn : turn, partner = job.pivots[member * rows + row] - 1;
        const ELEMENT own = a(row, column);
        a(row, column) = a(partner, column);
        a(partner, column) = own;
    }
}

// The bits of two doubles without their signs. They compare as the doubles do, and a NaN is the greatest.
struct alignas(16) Range {
    u64 least, greatest;

    __device__ __forceinline__ void widen(u64 low, u64 high) {
        least = min(least, low), greatest = max(greatest, high);
    }
};

struct Norms {
    Matrix a;
    i64 lanes;             // So many adjacent lanes sum one column. It is a power of two, up to 32.
    i64 columns_in_block;  // The columns are numbered right through the batch.
    Range* ranges;         // There is one for each block.
};

// Finds the least and the greatest sum of magnitudes among a block's columns. An Inf or a NaN makes its sum NaN.
// The block's first thread stores that range, and returns it.
template <class Job> __device__ __forceinline__ Range measure_columns(const Job& job) {
    __shared__ Range of_warps[THREADS / 32];
    const int lanes = job.lanes, rows = job.a.rows;
    const i64 start = blockIdx.x * job.columns_in_block;
    const i64 stop = min(start + job.columns_in_block, job.a.members * job.a.columns);
    Range range{~0ull >> 1, 0};
    for (i64 first = start; first < stop; first += blockDim.x / lanes) {
        const i64 line = first + threadIdx.x / lanes, member = line / job.a.columns;
        const Matrix a = job.a.member(member);
        const int column = line - member * a.columns;
        double sum = 0;
#pragma unroll 8
        for (i64 row = line < stop ? threadIdx.x % lanes : rows; row < rows; row += lanes) {
            const ELEMENT x = a(row, column);
            const double real = x.part[0], imaginary = x.part[IMAGINARY];
            sum += (COMPLEX ? hypot(real, imaginary) : fabs(real)) + (real * 0 + imaginary * 0);
        }
        for (int step = 1; step < lanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        const u64 bits = u64(__double_as_longlong(sum)) << 1 >> 1;
        if (line < stop) range.widen(bits, bits);
    }
    for (int step = lanes; step < 32; step *= 2)
        range.widen(__shfl_xor_sync(~0u, range.least, step), __shfl_xor_sync(~0u, range.greatest, step));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = range;
    __syncthreads();
    if (threadIdx.x) return range;
    for (int warp = 1; warp < blockDim.x / 32; ++warp) range.widen(of_warps[warp].least, of_warps[warp].greatest);
    return job.ranges[blockIdx.x] = range;
}

extern "C" __global__ __launch_bounds__(THREADS) void norm_ranges(const __grid_constant__ Norms job) {
    measure_columns(job);
}

struct Watch {
    Matrix a;  // This is a diagonal, as a row.
    i64 lanes, columns_in_block;
    u64 bounds[2];  // These are the bits of the least and the greatest magnitude that is expected.
    Matrix b, backup;
    Range* ranges;  // There is one for each block.
};

// Measures a diagonal, and copies b if that is out of bounds. Since it seldom is, each block that finds so
// makes the whole copy by itself.
extern "C" __global__ __launch_bounds__(THREADS) void watch_diagonal(const __grid_constant__ Watch job) {
    __shared__ bool is_expected;
    const Range range = measure_columns(job);
    if (threadIdx.x == 0) is_expected = job.bounds[0] <= range.least && range.greatest <= job.bounds[1];
    __syncthreads();
    if (is_expected) return;
    const u32 rows = job.b.rows, entries = rows * job.b.columns;
    for (u32 at = threadIdx.x; at < entries; at += THREADS)
        job.backup(at % rows, at / rows) = job.b(at % rows, at / rows);
}

struct Review {
    Matrix a;  // This is the diagonal of the factors, as a row for each member.
    i64 lanes, columns_in_block;
    const int* pivots;
    int* pivots_from_0;  // It may be null.
    const int* infos;
    i64 info_count;
    Range* ranges;  // There is one for each block, and the copy of `infos` comes after the last.
};

// Does all that follows an LU in one launch: it stores the pivots, copies `infos` and measures the diagonal.
extern "C" __global__ __launch_bounds__(THREADS) void review_lu(const __grid_constant__ Review job) {
    const i64 threads = i64(gridDim.x) * THREADS, pivots = job.pivots_from_0 ? job.a.members * job.a.columns : 0;
    for (i64 at = thread_number(); at < pivots; at += threads) job.pivots_from_0[at] = job.pivots[at] - 1;
    int* const infos = reinterpret_cast<int*>(job.ranges + gridDim.x);
    for (i64 at = thread_number(); at < job.info_count; at += threads) infos[at] = job.infos[at];
    measure_columns(job);
}
