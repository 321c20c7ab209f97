// What the decompositions need besides products: weighted sums of matrices, the Frobenius norm, and a small LU.
// They share one file so that they are compiled at once. Their references are in cpu/entrywise.py.
#include "scalars.cuh"

constexpr int SIDE = 32, THREADS = 256, TURNS = SIDE * SIDE / THREADS;

// A square of one member's entries. The tiles of a batch are numbered down the columns, member by member.
struct Tile {
    u32 member;
    int top, left;

    static __device__ __forceinline__ Tile of(const Matrix& a, u32 number) {
        const u32 down = ceil_div(a.rows, SIDE), in_member = down * ceil_div(a.columns, SIDE);
        return {number / in_member, int(number % down * SIDE), int(number % in_member / down * SIDE)};
    }

    // Calls visit(row, column) for a thread's entries. A warp takes a run along a row, or else down a column.
    template <class Visit> __device__ __forceinline__ void walk(const Matrix& a, bool by_rows, Visit visit) const {
#pragma unroll
        for (int entry = threadIdx.x, turn = 0; turn < TURNS; ++turn, entry += THREADS) {
            const int fast = entry % SIDE, slow = entry / SIDE;
            const int row = top + (by_rows ? slow : fast), column = left + (by_rows ? fast : slow);
            if (row < a.rows && column < a.columns) visit(row, column);
        }
    }
};

// Returns a number in [-1, 1) that looks random and depends only on its place. The mixing is SplitMix64's.
__device__ __forceinline__ double noise_at(u32 row, u32 column) {
    u64 bits = ((u64(row) << 32 | column) + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
    return int(bits >> 32) / 2147483648.0;
}

struct Sum {
    Matrix target, first, second, third, fourth;
    i64 terms;
    i64 conjugates;  // It has a bit for each term.
    double weights[4];
    double shift, noise;
    const double *row_weights, *column_weights;  // If given, they are added to the first term's weight.
    i64 hermitian;                               // This says to compute the lower triangle, and mirror it.
};

__device__ __forceinline__ ELEMENT sum_at(const Sum& job, u32 member, int row, int column) {
    double real = 0, imaginary = 0, first_weight = job.weights[0];
    if (job.row_weights) first_weight += job.row_weights[member * job.target.rows + row];
    if (job.column_weights) first_weight += job.column_weights[member * job.target.columns + column];
    const auto add = [&](int term, const Matrix& matrix, double weight) {
        if (term >= job.terms) return;
        const ELEMENT x = conjugated(matrix.member(member)(row, column), COMPLEX && job.conjugates >> term & 1);
        real += weight * x.part[0], imaginary += weight * x.part[IMAGINARY];
    };
    add(0, job.first, first_weight);
    add(1, job.second, job.weights[1]);
    add(2, job.third, job.weights[2]);
    add(3, job.fourth, job.weights[3]);
    if (row == column) real += job.shift;
    if (job.noise) real += job.noise * noise_at(row, column);
    return number(real, job.hermitian && row == column ? 0 : imaginary);
}

// Writes a weighted sum to the target. A term may be the target, or in a Hermitian sum also its adjoint.
extern "C" __global__ __launch_bounds__(THREADS) void combine(const __grid_constant__ Sum job) {
    __shared__ ELEMENT sums[SIDE][SIDE + 1];
    const Tile tile = Tile::of(job.target, blockIdx.x);
    if (job.hermitian && tile.left > tile.top) return;
    const Matrix target = job.target.member(tile.member);
    const bool by_rows = target.across < target.down;
    tile.walk(target, job.terms ? job.first.across < job.first.down : by_rows, [&](int i, int j) {
        if (j <= i || !job.hermitian) sums[i % SIDE][j % SIDE] = sum_at(job, tile.member, i, j);
    });
    __syncthreads();
    tile.walk(target, by_rows, [&](int i, int j) {
        if (j <= i || !job.hermitian) target(i, j) = sums[i % SIDE][j % SIDE];
    });
    if (!job.hermitian) return;
    tile.walk(target, !by_rows, [&](int i, int j) {
        if (j < i) target(j, i) = conjugated(sums[i % SIDE][j % SIDE]);
    });
}

struct Squares {
    Matrix a;
    i64 tiles;
    double* sums;  // There is one for each block.
};

// Sums the squared magnitudes of one matrix's entries, in an order that depends only on its shape and layout.
extern "C" __global__ __launch_bounds__(THREADS) void sum_squares(const __grid_constant__ Squares job) {
    __shared__ double of_warps[THREADS / 32];
    double sum = 0;
    for (i64 number = blockIdx.x; number < job.tiles; number += gridDim.x)
        Tile::of(job.a, number).walk(job.a, job.a.across < job.a.down, [&](int i, int j) {
            const ELEMENT x = job.a(i, j);
            for (int part = 0; part < ELEMENT::PARTS; ++part) sum += double(x.part[part]) * x.part[part];
        });
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int warp = 1; warp < THREADS / 32; ++warp) sum += of_warps[warp];
    job.sums[blockIdx.x] = sum;
}

constexpr int ORDER = 64, GROUPS = 16, OWN = ORDER / GROUPS;

struct Square {
    Matrix a;
};

// Factors a − S = L·U without pivoting, for an order up to ORDER. Each entry of the diagonal S is the one of
// ±1 that moves its pivot away from zero. A thread keeps every GROUPS-th entry of one row in registers.
extern "C" __global__ __launch_bounds__(ORDER* GROUPS) void factor_signed(const __grid_constant__ Square job) {
    __shared__ ELEMENT pivot_rows[2][ORDER], pivot_columns[2][ORDER];  // Steps use the two in turn.
    const int order = job.a.rows, row = threadIdx.x % ORDER, group = threadIdx.x / ORDER;
    ELEMENT own[OWN];
#pragma unroll
    for (int k = 0, column = group; k < OWN; ++k, column += GROUPS)
        own[k] = row < order && column < order ? job.a(row, column) : number(0);
    for (int step = 0; step < order; ++step) {
        ELEMENT *pivot_row = pivot_rows[step % 2], *pivot_column = pivot_columns[step % 2];
#pragma unroll
        for (int k = 0, column = group; k < OWN; ++k, column += GROUPS) {
            if (row == step && column == step) own[k].part[0] += own[k].part[0] < 0 ? -1 : 1;
            if (row == step) pivot_row[column] = own[k];
            if (column == step) pivot_column[row] = own[k];
        }
        __syncthreads();
        if (row <= step) continue;
        const ELEMENT multiplier = Divisor::of(pivot_row[step]).divide(pivot_column[row]);
#pragma unroll
        for (int k = 0, column = group; k < OWN; ++k, column += GROUPS)
            if (column >= step) own[k] = column == step ? multiplier : less_product(own[k], multiplier, pivot_row[column]);
    }
#pragma unroll
    for (int k = 0, column = group; k < OWN; ++k, column += GROUPS)
        if (row < order && column < order) job.a(row, column) = own[k];
}
