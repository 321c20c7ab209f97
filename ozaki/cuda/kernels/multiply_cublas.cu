// Where cuBLAS makes the INT8 products, this kernel turns one plane's 32-bit accumulators into its sums.
//
// A block takes a square of 64 x 64. Its warps load their rows as tensor cores would have left them, so that
// the epilogue of the other two kernels serves here too.
#include "tiles.cuh"

struct Reduce {
    Product product;
    const int* accumulators;  // They lie as [matrix][row][column], padded to whole squares.
    i64 plane;
};

extern "C" __global__ __launch_bounds__(128) void multiply_reduce(const __grid_constant__ Reduce reduce) {
    const Product& product = reduce.product;
    const u32 down = ceil_div(product.out.rows, GROUP), across = product.out.groups;
    const u32 line = blockIdx.x / across, group = blockIdx.x % across, matrix = line / down, square = line % down;
    if (product.triangle * (int(group) - int(square)) < 0) return;

    const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16;
    const i64 pitch = i64(across) * GROUP;
    const int* first =
        reduce.accumulators + (i64(line) * GROUP + row + lane / 4) * pitch + group * GROUP + lane % 4 * 2;
    int fragments[32];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int2 pair = __ldcs(reinterpret_cast<const int2*>(first + i % 2 * 8 * pitch + i / 2 * 8));
        fragments[2 * i] = pair.x, fragments[2 * i + 1] = pair.y;
    }
    const Sum sum = product.sums[u32(reduce.plane) % u32(product.sum_count)];
    Outlet(product, matrix, reduce.plane, square * GROUP + row, group).store<1>(sum, fragments);
}
