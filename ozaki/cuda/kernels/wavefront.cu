// A triangular solve of moderate order in one short launch, on FP64 tensor cores. Its reference is the BLAS's trsm.
//
// A block takes 8 right-hand sides, and each of its warps holds 16 of their rows. The warps take turns from the top.
// One solves for its unknowns by substitution and shares them, and each warp below subtracts their product with its
// own tile of the triangle. Every block reads the whole triangle, so substitute.cu is faster for very many sides.
//
// Macros: ORDER, the order of the largest triangle that it takes; STORED, the type of the entries in memory.
// ELEMENT is that type in double precision, in which all the arithmetic is done.
#include "ampere.cuh"
#include "scalars.cuh"

constexpr int TILE = 16, SIDES = 8, DEPTH = 4;  // One mma multiplies TILE x DEPTH entries by DEPTH x SIDES.
constexpr int STEPS = TILE / DEPTH;

struct System {
    Matrix lower, b;
    i64 unit, conjugate;
    double alpha[2];
};

// As mma has it, a warp's lanes form 8 quads of 4. A quad holds the row of its own number, and the row 8 below that.
__device__ __forceinline__ int quad() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_in_quad() { return threadIdx.x % 4; }
__device__ __forceinline__ int own_row(int half) { return threadIdx.x / 32 * TILE + 8 * half + quad(); }

// Returns an entry. Beyond the last row or column it returns the nearest one, whose effects are never stored.
__device__ __forceinline__ ELEMENT read(const Matrix& a, int row, int column) {
    const STORED x = *reinterpret_cast<const STORED*>(&a(min(row, int(a.rows) - 1), min(column, int(a.columns) - 1)));
    return number(x.part[0], x.part[IMAGINARY]);
}

__device__ __forceinline__ void write(const Matrix& a, int row, int column, ELEMENT x) {
    STORED rounded;
    rounded.part[IMAGINARY] = x.part[IMAGINARY], rounded.part[0] = x.part[0];
    if (row < a.rows && column < a.columns) *reinterpret_cast<STORED*>(&a(row, column)) = rounded;
}

__device__ __forceinline__ ELEMENT from_lane(ELEMENT x, int lane, int width) {
#pragma unroll
    for (Real& part : x.part) part = __shfl_sync(~0u, part, lane, width);
    return x;
}

// A lane's share of a square of the triangle: every fourth column of its two rows.
struct Tile {
    ELEMENT entries[STEPS][2];

    static __device__ __forceinline__ Tile at(const Matrix& lower, int first_column) {
        Tile tile;
#pragma unroll
        for (int i = 0; i < 2 * STEPS; ++i)
            tile.entries[i / 2][i % 2] = read(lower, own_row(i % 2), first_column + i / 2 * DEPTH + lane_in_quad());
        return tile;
    }
};

// A lane's share of the right-hand sides: two adjacent columns of its two rows, with each part as mma takes it.
struct Sides {
    double parts[ELEMENT::PARTS][4];

    __device__ __forceinline__ ELEMENT get(int i) const { return number(parts[0][i], parts[IMAGINARY][i]); }
    __device__ __forceinline__ void set(int i, ELEMENT x) {
        parts[IMAGINARY][i] = x.part[IMAGINARY], parts[0][i] = x.part[0];
    }

    // Subtracts the product of a tile with the unknowns of its columns.
    __device__ __forceinline__ void subtract(const Tile& tile, const ELEMENT (&unknowns)[TILE][SIDES]) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const ELEMENT x = unknowns[step * DEPTH + lane_in_quad()][quad()], (&t)[2] = tile.entries[step];
            const double real[2] = {t[0].part[0], t[1].part[0]};
            mma(parts[0], real, -x.part[0]);
            if (!COMPLEX) continue;
            const double imaginary[2] = {t[0].part[IMAGINARY], t[1].part[IMAGINARY]};
            mma(parts[IMAGINARY], real, -x.part[IMAGINARY]);
            mma(parts[0], imaginary, x.part[IMAGINARY]);
            mma(parts[IMAGINARY], imaginary, -x.part[0]);
        }
    }

    // Solves with the lower triangle of a tile on the diagonal, given the divisors of the lane's two rows.
    __device__ __forceinline__ void substitute(const Tile& tile, const Divisor (&divisors)[2]) {
#pragma unroll
        for (int j = 0; j < TILE; ++j) {
            ELEMENT solved[2];
#pragma unroll
            for (int side = 0; side < 2; ++side)
                solved[side] = from_lane(divisors[j / 8].divide(get(j / 8 * 2 + side)), j % 8 * 4 + lane_in_quad(), 32);
#pragma unroll
            for (int half = j / 8; half < 2; ++half) {
                const ELEMENT entry = from_lane(tile.entries[j / DEPTH][half], j % DEPTH, 4);
#pragma unroll
                for (int side = 0, i = 2 * half; side < 2; ++side, ++i)
                    if (8 * half + quad() > j) set(i, less_product(get(i), entry, solved[side]));
            }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) set(i, divisors[i / 2].divide(get(i)));
    }
};

// Waits for the warp whose turn it is and for all those below it. The warps above have left.
__device__ __forceinline__ void meet_in_turn(int turn) {
    asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x - 32 * turn) : "memory");
}

// Computes b = alpha·lower⁻¹·b. The block has a warp for every 16 rows.
extern "C" __global__ __launch_bounds__(ORDER / TILE * 32) void wavefront(const __grid_constant__ System system) {
    // Odd and even turns use different memory, so that one barrier in each turn is enough.
    __shared__ ELEMENT unknowns[2][TILE][SIDES];
    const Matrix &lower = system.lower, &b = system.b;
    const int warp = threadIdx.x / 32, first_side = blockIdx.x * SIDES + 2 * lane_in_quad();

    Tile tile = Tile::at(lower, 0);
    const ELEMENT alpha = number(system.alpha[0], system.alpha[1]);
    const bool scaled = system.alpha[0] != 1 || system.alpha[1] != 0;
    Sides x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const ELEMENT given = read(b, own_row(i / 2), first_side + i % 2);
        x.set(i, conjugated(scaled ? given * alpha : given, system.conjugate));
    }
    Divisor divisors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const ELEMENT pivot = system.unit ? number(1) : read(lower, own_row(half), own_row(half));
        divisors[half] = Divisor::of(pivot).for_huge_quotients();
    }

#pragma unroll 1
    for (int turn = 0; turn < warp; ++turn) {
        const Tile next = Tile::at(lower, (turn + 1) * TILE);
        meet_in_turn(turn);
        x.subtract(tile, unknowns[turn % 2]);
        tile = next;
    }
    x.substitute(tile, divisors);
#pragma unroll
    for (int i = 0; i < 4; ++i) unknowns[warp % 2][i / 2 * 8 + quad()][2 * lane_in_quad() + i % 2] = x.get(i);
    meet_in_turn(warp);
#pragma unroll
    for (int i = 0; i < 4; ++i) write(b, own_row(i / 2), first_side + i % 2, conjugated(x.get(i), system.conjugate));
}
