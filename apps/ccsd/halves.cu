// The symmetric and antisymmetric halves of many square matrices, in one pass over memory.
//
// Matrix p has entries x[starts[p] + c * row_stride + d], and for c >= d
//     halves[0][p][c (c + 1) / 2 + d] = entry(c, d) + entry(d, c)
//     halves[1][p][c (c + 1) / 2 + d] = entry(c, d) - entry(d, c).
//
// Each halves[s][p] has `length` entries, of which those past the triangle are not written.
//
// The grid is (tiles, tiles, matrices) and a block is (TILE, any) threads. A block turns its mirror tile
// over in shared memory, so that both of its reads run along d.

constexpr int TILE = 32;

extern "C" __global__ void split_halves(const double* __restrict__ x, const long long* __restrict__ starts,
                                        long long row_stride, long long size, long long length,
                                        double* __restrict__ halves) {
    __shared__ double mirror[TILE][TILE + 1];  // the odd width keeps a column off a single bank
    if (blockIdx.x > blockIdx.y) return;

    const double* matrix = x + starts[blockIdx.z];
    double* symmetric = halves + blockIdx.z * length;
    double* antisymmetric = symmetric + gridDim.z * length;
    const long long first_c = blockIdx.y * TILE, first_d = blockIdx.x * TILE;

    for (int row = threadIdx.y; row < TILE; row += blockDim.y) {
        const long long d = first_d + row, c = first_c + threadIdx.x;
        if (c < size && d <= c) mirror[row][threadIdx.x] = matrix[d * row_stride + c];
    }
    __syncthreads();
    for (int row = threadIdx.y; row < TILE; row += blockDim.y) {
        const long long c = first_c + row, d = first_d + threadIdx.x;
        if (c < size && d <= c) {
            const double entry = matrix[c * row_stride + d], mirrored = mirror[threadIdx.x][row];
            symmetric[c * (c + 1) / 2 + d] = entry + mirrored;
            antisymmetric[c * (c + 1) / 2 + d] = entry - mirrored;
        }
    }
}
