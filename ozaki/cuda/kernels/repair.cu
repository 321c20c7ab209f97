// Repair: compute the entries that decode left out, in floating point. Twin: cpu/repair.py.
//
// Each warp looks over one tile, and the block then repairs those that need it. A few entries get a dot
// product each; more get a product of the whole tile.
// The factors' windows have all of k, and are never groups.
// Macros: LEFT and RIGHT, the factors' types; SIDE and FEW, as planning/search.py prices them.
#include "result.cuh"

using Wide = Number<decltype(Real() + LEFT::Real() + RIGHT::Real()), PARTS>;

constexpr int THREADS = 256, WARPS = THREADS / 32, HALF = SIDE / 2, DEPTH = sizeof(Wide) > 8 ? 32 : 64;
static_assert(HALF * HALF == THREADS, "a thread has four entries of the tile");

template <class Element> __device__ __forceinline__ Wide read(const View& view, const char* address) {
    const Element element = *reinterpret_cast<const Element*>(address);
    Wide value = {};
    value.part[0] = element.part[0];
    if (Element::PARTS == 2) {
        const Wide::Real imag = element.part[Element::PARTS - 1];
        value.part[PARTS - 1] = view.conjugate ? -imag : imag;
    }
    return value;
}

__device__ __forceinline__ void add_product(Wide& sum, const Wide& a, const Wide& b) {
    sum.part[0] = fma(a.part[0], b.part[0], sum.part[0]);
    if (PARTS == 2) {
        constexpr int IMAG = PARTS - 1;
        sum.part[0] = fma(-a.part[IMAG], b.part[IMAG], sum.part[0]);
        sum.part[IMAG] = fma(a.part[IMAG], b.part[0], fma(a.part[0], b.part[IMAG], sum.part[IMAG]));
    }
}

__device__ __forceinline__ Result narrowed(const Wide& sum) {
    Result value;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) value.part[part] = sum.part[part];
    return value;
}

// The whole block calls this; thread 0 gets the result.
__device__ __forceinline__ Wide dot(const View& left, const char* a, const View& right, const char* b) {
    __shared__ Wide partial[THREADS];
    Wide sum = {};
#pragma unroll 4
    for (u32 t = threadIdx.x; t < left.columns; t += THREADS)
        add_product(sum, read<LEFT>(left, a + left.column_offset(0, t)), read<RIGHT>(right, b + right.column_offset(0, t)));
    for (int active = THREADS / 2; active > 0; active /= 2) {
        if (threadIdx.x >= active && threadIdx.x < 2 * active) partial[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < active) add(sum, partial[threadIdx.x + active]);
    }
    __syncthreads();
    return sum;
}

// A factor's SIDE x DEPTH entries on their way to shared memory. All are asked for before any is used.
template <class Element> struct Slab {
    static constexpr int OWNED = SIDE * DEPTH / THREADS;
    const View& view;
    const char* const* rows;
    Wide values[OWNED];

    // Adjacent threads take entries that are adjacent in memory.
    __device__ __forceinline__ uint2 place(int i) const {
        const u32 index = i * THREADS + threadIdx.x;
        const bool down = view.row_axes.stride[0] == sizeof(Element);
        return down ? make_uint2(index % SIDE, index / SIDE) : make_uint2(index / DEPTH, index % DEPTH);
    }

    __device__ __forceinline__ void fetch(u32 first) {
        const char* addresses[OWNED];
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const u32 t = first + place(i).y;
            const i64 offset = view.column_axes.count == 1 ? t * view.column_axes.stride[0] : view.column_axes.offset(t);
            addresses[i] = rows[place(i).x] && t < view.columns ? rows[place(i).x] + offset : nullptr;
        }
#pragma unroll
        for (int i = 0; i < OWNED; ++i) values[i] = addresses[i] ? read<Element>(view, addresses[i]) : Wide{};
    }

    __device__ __forceinline__ void put(Wide (*tile)[SIDE + 1]) const {
#pragma unroll
        for (int i = 0; i < OWNED; ++i) tile[place(i).y][place(i).x] = values[i];
    }
};

struct Tile {
    u32 matrix, row, column;

    static __device__ __forceinline__ u32 count(const View& out) {
        return ceil_div(out.rows, SIDE) * ceil_div(out.columns, SIDE) * u32(out.matrices);
    }

    __device__ __forceinline__ Tile(const View& out, u32 index) {
        const u32 down = ceil_div(out.rows, SIDE), across = ceil_div(out.columns, SIDE);
        matrix = index / (down * across), row = index / across % down * SIDE, column = index % across * SIDE;
    }
};

// A quick look by one warp, a lane to a column. It may say yes wrongly, but never no.
__device__ __forceinline__ bool may_need_repair(const Target& target, const Tile& tile) {
    const u32 lane = threadIdx.x % 32, rows = min(u32(SIDE), u32(target.out.rows) - tile.row);
    const u32 row = tile.row + min(lane, rows - 1), column = min(tile.column + lane, u32(target.out.columns) - 1);
    bool any = target.left_rows.at(target.left_matrix.offset(tile.matrix), row).nonfinite |
               target.right_rows.at(target.right_matrix.offset(tile.matrix), column).nonfinite;
    if (target.levels.data) {
        const u8* levels = target.levels.data + tile.matrix * target.levels.matrix_stride + column;
#pragma unroll 16
        for (u32 i = 0; i < SIDE; ++i)
            any |= levels[(tile.row + min(i, rows - 1)) * target.levels.row_stride] > int(target.level);
    }
    return __any_sync(~0u, any);
}

__device__ __forceinline__ void repair_tile(const Target& target, const View& left, const View& right, Tile tile) {
    __shared__ Line lines[2 * SIDE];
    __shared__ const char* starts[2 * SIDE];
    __shared__ Wide left_tile[DEPTH][SIDE + 1], right_tile[DEPTH][SIDE + 1];
    __shared__ int listed, list[FEW];

    if (threadIdx.x == 0) listed = 0;
    if (threadIdx.x < 2 * SIDE) {
        const bool is_row = threadIdx.x < SIDE;
        const u32 matrix = tile.matrix, index = (is_row ? tile.row : tile.column) + threadIdx.x % SIDE;
        Row measured;
        const Line line = is_row ? row_line(target, matrix, index, measured) : column_line(target, matrix, index, measured);
        lines[threadIdx.x] = line;
        starts[threadIdx.x] = line.state == OUTSIDE ? nullptr
                              : is_row              ? left.row_address(target.left_matrix.offset(matrix), index)
                                                    : right.row_address(target.right_matrix.offset(matrix), index);
    }
    __syncthreads();

    const int y = threadIdx.x / HALF, x = threadIdx.x % HALF;
    u32 failing = 0;  // a bit for each of the thread's entries
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int row = y + i / 2 * HALF, column = x + i % 2 * HALF;
        if (!Entry{target, lines[row], lines[SIDE + column]}.repaired()) continue;
        failing |= 1 << i;
        const int slot = atomicAdd(&listed, 1);
        if (slot < FEW) list[slot] = row * SIDE + column;
    }
    __syncthreads();

    if (listed <= FEW) {
        for (int i = 0; i < listed; ++i) {
            const int row = list[i] / SIDE, line = SIDE + list[i] % SIDE;
            const Wide sum = dot(left, starts[row], right, starts[line]);
            const Entry entry = {target, lines[row], lines[line]};
            if (threadIdx.x == 0) entry.store(entry.combined(narrowed(sum)));
        }
        return;
    }

    Wide sums[4] = {};
    Slab<LEFT> a = {left, starts};
    Slab<RIGHT> b = {right, starts + SIDE};
    a.fetch(0), b.fetch(0);
    for (u32 first = 0; first < left.columns; first += DEPTH) {
        a.put(left_tile), b.put(right_tile);
        __syncthreads();
        a.fetch(first + DEPTH), b.fetch(first + DEPTH);
#pragma unroll 8
        for (int t = 0; t < (failing ? DEPTH : 0); ++t) {
#pragma unroll
            for (int i = 0; i < 4; ++i) add_product(sums[i], left_tile[t][y + i / 2 * HALF], right_tile[t][x + i % 2 * HALF]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const Entry entry = {target, lines[y + i / 2 * HALF], lines[SIDE + x + i % 2 * HALF]};
        if (failing >> i & 1) entry.store(entry.combined(narrowed(sums[i])));
    }
}

struct Repair {
    Target target;
    View left, right;
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void repair(const __grid_constant__ Repair repair) {
    const Target& target = repair.target;
    __shared__ bool suspect[WARPS];
    // A block's tiles are far apart and in different columns, so a failing row or column spreads over many blocks.
    const auto index = [](u32 warp) { return warp * gridDim.x + (blockIdx.x + warp) % gridDim.x; };
    const u32 own = index(threadIdx.x / 32);
    const bool found = own < Tile::count(target.out) && may_need_repair(target, Tile(target.out, own));
    if (threadIdx.x % 32 == 0) suspect[threadIdx.x / 32] = found;
#pragma unroll 1
    for (int warp = 0; warp < WARPS; ++warp) {
        __syncthreads();
        if (suspect[warp]) repair_tile(target, repair.left, repair.right, Tile(target.out, index(warp)));
    }
}
