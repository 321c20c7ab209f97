// LAPACK's row swaps. They depend on each other, so a batch of them is first made into moves that do not.
//
// Macros: BATCH, the most swaps in a batch; MOVES, the number of moves that a thread makes.
#include "scalars.cuh"

struct Swaps {
    Matrix a;
    const int* pivots;  // They count from 1.
    i64 first, count, backwards;
    int2* moves;  // Each swap has two, and each of those names a source row and a target row.

    __device__ __forceinline__ int size_of(int batch) const { return min(int(count) - batch * BATCH, BATCH); }
};

// Each thread follows one of the rows that a batch touches. Some are followed twice, and then moved twice alike.
extern "C" __global__ __launch_bounds__(128) void trace(const __grid_constant__ Swaps swaps) {
    __shared__ int pivots[BATCH];
    const int index = blockIdx.x * 128 + threadIdx.x, batch = index / (2 * BATCH), own = index % (2 * BATCH);
    const int first = swaps.first + batch * BATCH, size = swaps.size_of(batch);
    for (int i = threadIdx.x; i < size; i += 128) pivots[i] = swaps.pivots[first + i] - 1;
    __syncthreads();
    if (own >= 2 * size) return;
    const int source = own < size ? first + own : pivots[own - size];
    int row = source;
#pragma unroll 8
    for (int i = 0; i < size; ++i) row = row == first + i ? pivots[i] : row == pivots[i] ? first + i : row;
    swaps.moves[index] = swaps.backwards ? make_int2(row, source) : make_int2(source, row);
}

// A block takes a column through all the batches, so that the column is fetched into the cache only once.
extern "C" __global__ __launch_bounds__(2 * BATCH / MOVES) void move(const __grid_constant__ Swaps swaps) {
    const int batches = ceil_div(swaps.count, BATCH);
    for (int column = blockIdx.x; column < swaps.a.columns; column += gridDim.x) {
        for (int turn = 0; turn < batches; ++turn) {
            const int batch = swaps.backwards ? batches - 1 - turn : turn, count = 2 * swaps.size_of(batch);
            int2 moves[MOVES];
            ELEMENT values[MOVES];
#pragma unroll
            for (int i = 0, own = threadIdx.x; i < MOVES; ++i, own += blockDim.x)
                moves[i] = own < count ? swaps.moves[batch * 2 * BATCH + own] : make_int2(0, 0);
#pragma unroll
            for (int i = 0; i < MOVES; ++i)
                if (moves[i].x != moves[i].y) values[i] = swaps.a(moves[i].x, column);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < MOVES; ++i)
                if (moves[i].x != moves[i].y) swaps.a(moves[i].y, column) = values[i];
            __syncthreads();
        }
    }
}
