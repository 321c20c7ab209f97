// Repair: compute the entries that decode left out, in the result's own precision. Twin: cpu/repair.py.
//
// A block looks at one tile. A few entries get a dot product each; more get a product of the whole tile.
// The factors are never groups of differing shapes.
// Macros: LEFT and RIGHT, the factors' types; SIDE and FEW, as planning/adp.py prices them.
#include "result.cuh"

constexpr int THREADS = 256, HALF = SIDE / 2, DEPTH = 32;
static_assert(HALF * HALF == THREADS, "a thread has four entries of the tile");

template <class Element> __device__ __forceinline__ Result read(const View& view, const char* address) {
    const Element element = *reinterpret_cast<const Element*>(address);
    Result value = {};
    value.part[0] = element.part[0];
    if (Element::PARTS == 2) {
        const Real imag = element.part[Element::PARTS - 1];
        value.part[PARTS - 1] = view.conjugate ? -imag : imag;
    }
    return value;
}

__device__ __forceinline__ void add_product(Result& sum, const Result& a, const Result& b) {
    sum.part[0] = fma(a.part[0], b.part[0], sum.part[0]);
    if (PARTS == 2) {
        constexpr int IMAG = PARTS - 1;
        sum.part[0] = fma(-a.part[IMAG], b.part[IMAG], sum.part[0]);
        sum.part[IMAG] = fma(a.part[IMAG], b.part[0], fma(a.part[0], b.part[IMAG], sum.part[IMAG]));
    }
}

// The whole block calls this; thread 0 gets the result.
__device__ __forceinline__ Result dot(const View& left, const char* a, const View& right, const char* b) {
    __shared__ Result partial[THREADS];
    Result sum = {};
#pragma unroll 4
    for (u32 t = threadIdx.x; t < left.columns; t += THREADS)
        add_product(sum, read<LEFT>(left, a + left.column_offset(0, t)), read<RIGHT>(right, b + right.column_offset(0, t)));
    for (int active = THREADS / 2; active > 0; active /= 2) {
        if (threadIdx.x >= active && threadIdx.x < 2 * active) partial[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < active) Entry::add(sum, partial[threadIdx.x + active]);
    }
    __syncthreads();
    return sum;
}

template <class Element>
__device__ __forceinline__ void stage(const View& view, const char* const* rows, u32 first, Result (*tile)[SIDE + 1]) {
    const bool down = view.row_axes.stride[0] == sizeof(Element);
#pragma unroll
    for (int i = 0; i < SIDE * DEPTH; i += THREADS) {
        const u32 place = i + threadIdx.x, row = down ? place % SIDE : place / DEPTH;
        const u32 t = down ? place / SIDE : place % DEPTH;
        const bool inside = rows[row] && first + t < view.columns;
        tile[t][row] = inside ? read<Element>(view, rows[row] + view.column_offset(0, first + t)) : Result{};
    }
}

extern "C" __global__ __launch_bounds__(THREADS) void repair(const __grid_constant__ Target target,
                                                             const __grid_constant__ View left,
                                                             const __grid_constant__ View right) {
    __shared__ Line lines[2 * SIDE];
    __shared__ const char* starts[2 * SIDE];
    __shared__ Result left_tile[DEPTH][SIDE + 1], right_tile[DEPTH][SIDE + 1];
    __shared__ int listed, list[FEW];

    const u32 down = ceil_div(target.out.rows, SIDE), across = ceil_div(target.out.columns, SIDE);
    const u32 matrix = blockIdx.x / (down * across);
    if (threadIdx.x == 0) listed = 0;
    if (threadIdx.x < 2 * SIDE) {
        const bool is_row = threadIdx.x < SIDE;
        const u32 index = (is_row ? blockIdx.x / across % down : blockIdx.x % across) * SIDE + threadIdx.x % SIDE;
        Row measured;
        const Line line = is_row ? row_line(target, matrix, index, measured) : column_line(target, matrix, index, measured);
        lines[threadIdx.x] = line;
        starts[threadIdx.x] = line.state == OUTSIDE ? nullptr
                              : is_row     ? left.row_address(target.left_matrix.offset(matrix), index)
                                           : right.row_address(target.right_matrix.offset(matrix), index);
    }
    __syncthreads();

    const int y = threadIdx.x / HALF, x = threadIdx.x % HALF;
    bool failing[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int row = y + i / 2 * HALF, column = x + i % 2 * HALF;
        const Entry entry = {target, lines[row], lines[SIDE + column]};
        failing[i] = entry.repaired();
        const int slot = failing[i] ? atomicAdd(&listed, 1) : FEW;
        if (slot < FEW) list[slot] = row * SIDE + column;
    }
    __syncthreads();

    if (listed <= FEW) {
        for (int i = 0; i < listed; ++i) {
            const int row = list[i] / SIDE, line = SIDE + list[i] % SIDE;
            const Result sum = dot(left, starts[row], right, starts[line]);
            const Entry entry = {target, lines[row], lines[line]};
            if (threadIdx.x == 0) entry.store(entry.combined(sum));
        }
        return;
    }

    Result sums[4] = {};
    for (u32 first = 0; first < left.columns; first += DEPTH) {
        stage<LEFT>(left, starts, first, left_tile);
        stage<RIGHT>(right, starts + SIDE, first, right_tile);
        __syncthreads();
#pragma unroll
        for (int t = 0; t < DEPTH; ++t) {
#pragma unroll
            for (int i = 0; i < 4; ++i) add_product(sums[i], left_tile[t][y + i / 2 * HALF], right_tile[t][x + i % 2 * HALF]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Entry entry = {target, lines[y + i / 2 * HALF], lines[SIDE + x + i % 2 * HALF]};
        if (failing[i]) entry.store(entry.combined(sums[i]));
    }
}
