// The symmetric and antisymmetric halves of many square matrices, in one pass over memory.
//
// Matrix p has entries x[starts[p] + c * row_stride + d], and for c >= d
//     halves[0][p][c (c + 1) / 2 + d] = entry(c, d) + entry(d, c)
//     halves[1][p][c (c + 1) / 2 + d] = entry(c, d) - entry(d, c).
//
// Each halves[s][p] has `length` entries, of which those past the triangle are not written.
//
// The grid is (tiles, tiles, matrices) and a block is (TILE, ROWS) threads. A block turns its mirror tile
// over in shared memory, so that both of its reads run along d.

constexpr int TILE = 32, ROWS = 4;

extern "C" __global__ void split_halves(const double* __restrict__ x, const long long* __restrict__ starts,
                                        long long row_stride, long long size, long long length,
                                        double* __restrict__ halves) {
    __shared__ double mirror[TILE][TILE + 1];  // the odd width keeps a column off a single bank
    if (blockIdx.x > blockIdx.y) return;

    const double* matrix = x + starts[blockIdx.z];
    double* symmetric = halves + blockIdx.z * length;
    double* antisymmetric = symmetric + gridDim.z * length;
    const long long first_c = blockIdx.y * TILE, first_d = blockIdx.x * TILE;

    // All the reads are issued before the barrier, so that they wait for memory together.
    double entries[TILE / ROWS], mirrored[TILE / ROWS];
#pragma unroll
    for (int step = 0; step < TILE / ROWS; step++) {
        const int row = step * ROWS + threadIdx.y, column = threadIdx.x;
        const long long c = first_c + row, d = first_d + column;
        const long long mirror_c = first_c + column, mirror_d = first_d + row;
        entries[step] = c < size && d <= c ? matrix[c * row_stride + d] : 0;
        mirrored[step] = mirror_c < size && mirror_d <= mirror_c ? matrix[mirror_d * row_stride + mirror_c] : 0;
    }
#pragma unroll
    for (int step = 0; step < TILE / ROWS; step++) mirror[step * ROWS + threadIdx.y][threadIdx.x] = mirrored[step];
    __syncthreads();
#pragma unroll
    for (int step = 0; step < TILE / ROWS; step++) {
        const int row = step * ROWS + threadIdx.y;
        const long long c = first_c + row, d = first_d + threadIdx.x;
        if (c < size && d <= c) {
            symmetric[c * (c + 1) / 2 + d] = entries[step] + mirror[threadIdx.x][row];
            antisymmetric[c * (c + 1) / 2 + d] = entries[step] - mirror[threadIdx.x][row];
        }
    }
}
