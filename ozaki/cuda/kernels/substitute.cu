// A small triangular solve with many right-hand sides. Its reference is the BLAS's trsm.
//
// Macros: ORDER, the order of the largest triangle that it takes.
#include "ampere.cuh"
#include "scalars.cuh"

constexpr int THREADS = 256, LANES = 4, SLOTS = ORDER / LANES, RUN = 4, PITCH = ORDER + 1;

struct System {
    Matrix lower, b;
    i64 unit, conjugate;
    double alpha[2];
};

// Computes b = alpha·lower⁻¹·b. Four lanes hold a column of b, and take its entries in turn, so that memory is read
// in whole sectors whichever way b lies. Solved entries leave the registers and the rest move up, which keeps the
// loop rolled.
extern "C" __global__ __launch_bounds__(THREADS, 2) void substitute(const __grid_constant__ System system) {
    // There are ORDER + 1 columns, because reads run past the end of the last. What they find is not used.
    ELEMENT* const columns = dynamic_shared<ELEMENT>();
    __shared__ Divisor divisors[ORDER];
    const Matrix &lower = system.lower, &b = system.b;
    const int order = lower.rows, lane = threadIdx.x % LANES,
              own = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;

    const bool by_rows = llabs(lower.across) < llabs(lower.down);
    for (int entry = threadIdx.x; entry < ORDER * ORDER; entry += THREADS) {
        const int i = by_rows ? entry / ORDER : entry % ORDER, j = by_rows ? entry % ORDER : entry / ORDER;
        if (j < i && i < order) copy_or_zero<sizeof(ELEMENT)>(columns + j * PITCH + i, &lower(i, j), true);
    }
    commit_copies();
    ELEMENT x[SLOTS];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot)
        x[slot] = own < b.columns && slot * LANES + lane < order ? b(slot * LANES + lane, own) : number(0);
    if (const int j = threadIdx.x; j < ORDER)
        divisors[j] = Divisor::of(j < order && !system.unit ? lower(j, j) : number(1)).for_huge_quotients();
    const ELEMENT alpha = number(system.alpha[0], system.alpha[1]);
    const bool scaled = system.alpha[0] != 1 || system.alpha[1] != 0;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) x[slot] = conjugated(scaled ? x[slot] * alpha : x[slot], system.conjugate);
    wait_for_copies<0>();
    __syncthreads();

#pragma unroll 1
    for (int first = 0; first < order; first += LANES) {
#pragma unroll
        for (int turn = 0; turn < LANES; ++turn) {
            const ELEMENT* const column = columns + (first + turn) * PITCH + first + lane;
            ELEMENT solved = divisors[first + turn].divide(x[0]);
#pragma unroll
            for (Real& part : solved.part) part = __shfl_sync(~0u, part, turn, LANES);
            x[0] = lane == turn ? solved : lane > turn ? less_product(x[0], column[0], solved) : x[0];
#pragma unroll
            for (int slot = 1; slot < SLOTS; ++slot) {
                if (slot % RUN == 0 && first + slot * LANES >= order) break;
                x[slot] = less_product(x[slot], column[slot * LANES], solved);
            }
        }
        if (own < b.columns && first + lane < order) b(first + lane, own) = conjugated(x[0], system.conjugate);
#pragma unroll
        for (int slot = 1; slot < SLOTS; ++slot) x[slot - 1] = x[slot];
    }
}
