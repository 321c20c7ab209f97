// Repair computes in FP64 the entries that decode left out. The reference is cpu/repair.py.
//
// A block takes one tile of native_tile.cuh. A few such entries get a dot product each; for more, the warps
// that have any multiply their parts of the tile. The factors' windows have all of k, and are never groups.
#include "instructions.cuh"
#include "native_tile.cuh"
#include "warp.cuh"

constexpr int WARPS = THREADS / 32, MOST_DOTS = 48;  // So many dot products take about as long as a tile.
using Wide = Number<double, PARTS>;

struct Repair {
    Target target;
    View left, right;
    i64 triangles[2];  // Each is 1 or -1 if that factor is upper or lower triangular.
};

// Finds the matrix, first row and first column of this block's tile.
struct Corner {
    u32 matrix, row, column;

    // Tiles run down bands of a few rows, so that those in flight share their factors in L2.
    __device__ __forceinline__ explicit Corner(const View& out) {
        constexpr u32 BAND = 8;
        const u32 down = ceil_div(out.rows, HEIGHT), across = ceil_div(out.columns, WIDTH);
        matrix = blockIdx.x / (down * across);
        const u32 place = blockIdx.x - matrix * down * across, band = place / (BAND * across);
        const u32 within = place - band * BAND * across, height = min(BAND, down - band * BAND);
        row = (band * BAND + within % height) * HEIGHT, column = within / height * WIDTH;
    }
};

// Returns whether this thread's part of a column of the tile may hold an unproved entry. It is a quick look at the
// levels, which may say yes wrongly, but never no.
__device__ __forceinline__ bool may_be_unproved(const Target& target, const Corner& corner) {
    if (!target.levels.data) return false;
    const u32 column = min(corner.column + threadIdx.x % WIDTH, u32(target.out.columns) - 1);
    const u8* levels = target.levels.data + corner.matrix * target.levels.matrix_stride + column;
    int highest = 0;
#pragma unroll
    for (u32 row = threadIdx.x / WIDTH, i = 0; i < HEIGHT * WIDTH / THREADS; ++i, row += THREADS / WIDTH)
        highest = max(highest, int(levels[min(corner.row + row, u32(target.out.rows) - 1) * target.levels.row_stride]));
    return highest > int(target.level);
}

// Returns an entry of a factor in double precision, conjugated if the view says so. `start` is its row's address.
template <class Element>
__device__ __forceinline__ Wide read(const View& view, u32 row, const char* start, u32 column) {
    const Element element = STRUCTURED && view.structure
                                ? view.entry<Element>(row, column)
                                : *reinterpret_cast<const Element*>(start + offset_along_k(view, column));
    Wide value = {element.part[0]};
    if (Element::PARTS == 2) value.part[PARTS - 1] = element.part[Element::PARTS - 1] * (view.conjugate ? -1 : 1);
    return value;
}

// Sums the terms of one entry's dot product.
struct Terms {
    const Repair& repair;
    const Occupied& chunks;
    u32 row, column;
    const char *left, *right;

    // Returns whether term t counts. The zeros outside a triangular factor do not, so they meet no Inf or NaN.
    __device__ __forceinline__ bool has(u32 t) const {
        const int i = repair.target.left_rows.first_row + row, j = repair.target.right_rows.first_row + column;
        const int depth = int(repair.triangles[0]) * (int(t) - i) + int(repair.triangles[1]) * (int(t) - j);
        return t < u32(repair.left.columns) && chunks.has(t / CHUNK) && !(STRUCTURED && depth < 0);
    }

    // Returns the sum of the terms first, first + STEP, ...
    template <int STEP> __device__ __forceinline__ Wide sum(i64 first) const {
        constexpr int IMAG = PARTS - 1, AHEAD = 16 / PARTS;
        Wide sum = {};
        for (; first < repair.left.columns; first += AHEAD * STEP) {
            Wide a[AHEAD] = {}, b[AHEAD] = {};
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                const u32 t = first + i * STEP;
                if (!has(t)) continue;
                a[i] = read<LEFT>(repair.left, row, left, t), b[i] = read<RIGHT>(repair.right, column, right, t);
            }
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                sum.part[0] = fma(a[i].part[0], b[i].part[0], sum.part[0]);
                if (PARTS == 1) continue;
                sum.part[0] = fma(-a[i].part[IMAG], b[i].part[IMAG], sum.part[0]);
                sum.part[IMAG] = fma(a[i].part[IMAG], b[i].part[0], fma(a[i].part[0], b[i].part[IMAG], sum.part[IMAG]));
            }
        }
        return sum;
    }
};

// Returns the sum of all an entry's terms to thread 0. The whole block calls it.
__device__ __forceinline__ Wide dot(const Terms& terms) {
    __shared__ Wide partial[WARPS];
    Wide sum = terms.sum<THREADS>(threadIdx.x);
#pragma unroll
    for (double& part : sum.part) part = sum_across<32>(part);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) add(sum, partial[warp]);
    return sum;
}

// Rounds a sum to the result's type, applies the epilogue, and stores the entry.
__device__ __forceinline__ void finish(const Entry& entry, const double* parts) {
    Result value;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) value.part[part] = parts[part];
    entry.store(entry.combined(value));
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void repair(const __grid_constant__ Repair repair) {
    __shared__ const char* starts[HEIGHT + WIDTH];
    __shared__ unsigned short list[MOST_DOTS];
    __shared__ int listed;
    Line* const lines = dynamic_shared<Line>();  // The stages overwrite these, so they are made again afterwards.
    const Target& target = repair.target;
    const Corner corner(target.out);
    const i64 above_diagonal = target.lead + corner.column - corner.row;
    if (target.triangle > 0 ? above_diagonal + WIDTH <= 0 : target.triangle < 0 && above_diagonal >= HEIGHT) return;

    const u32 left = target.left_matrix.offset(corner.matrix), right = target.right_matrix.offset(corner.matrix);
    const bool is_row = threadIdx.x < HEIGHT;
    const u32 index = is_row ? corner.row + threadIdx.x : corner.column + (threadIdx.x - HEIGHT) % WIDTH;
    const auto describe_lines = [&] {
        Row measured;
        const Line line = is_row ? row_line(target, corner.matrix, index, measured)
                                 : column_line(target, corner.matrix, index, measured);
        lines[threadIdx.x] = line;
        return __syncthreads_or(line.state == NONFINITE);
    };
    const auto entry = [&](u32 own) {
        return Entry{target, lines[row_of(own)], lines[HEIGHT + column_of(own) / PARTS]};
    };

    const bool suspect = may_be_unproved(target, corner), nonfinite = describe_lines();
    if (threadIdx.x == 0) listed = 0;
    if (!__syncthreads_or(suspect || nonfinite)) return;

    const View& view = is_row ? repair.left : repair.right;
    if (threadIdx.x < HEIGHT + WIDTH)
        starts[threadIdx.x] = view.row_address(is_row ? left : right, min(index, u32(view.rows) - 1));
    u64 failing = 0;  // This has a bit for each of the thread's sums that begins an entry to repair.
#pragma unroll 16
    for (u32 own = 0; own < 64; own += PARTS) failing |= u64(entry(own).repaired()) << own;
    int slot = failing ? atomicAdd(&listed, __popcll(failing)) : 0;
    for (u64 rest = failing; rest && slot < MOST_DOTS; rest &= rest - 1) {
        const u32 own = __ffsll(rest) - 1;
        list[slot++] = row_of(own) * WIDTH + column_of(own) / PARTS;
    }
    __syncthreads();

    // Zeros cannot be skipped where they may meet an Inf or NaN.
    const u64 both =
        target.left_rows.occupancy_around(left, corner.row) & target.right_rows.occupancy_around(right, corner.column);
    const Occupied chunks = {nonfinite ? ~0ull : both, 0, ceil_div(repair.left.columns, CHUNK),
                             u32(target.left_rows.shift)};
    const auto terms = [&](u32 row, u32 column) {
        return Terms{repair, chunks, corner.row + row, corner.column + column, starts[row], starts[HEIGHT + column]};
    };
    if (listed <= MOST_DOTS) {
        for (int i = 0; i < listed; ++i) {
            const u32 row = list[i] / WIDTH, column = list[i] % WIDTH;
            const Wide sum = dot(terms(row, column));
            if (threadIdx.x == 0) finish({target, lines[row], lines[HEIGHT + column]}, sum.part);
        }
        return;
    }
    // A tile would multiply an Inf or NaN by the zeros outside a triangle, so each thread sums its own entries.
    if (STRUCTURED && nonfinite && (repair.triangles[0] || repair.triangles[1])) {
        for (u64 rest = failing; rest; rest &= rest - 1) {
            const u32 own = __ffsll(rest) - 1;
            const Wide sum = terms(row_of(own), column_of(own) / PARTS).sum<1>(0);
            finish(entry(own), sum.part);
        }
        return;
    }

    double sums[64] = {};
    const bool wanted = __any_sync(~0u, failing != 0);
    multiply_tile(repair.left, repair.right, corner.row, corner.column, starts, chunks, wanted, sums);
    describe_lines();
    // The sums go through shared memory, so that the epilogue can be a loop.
    double* const parked = reinterpret_cast<double*>(lines + THREADS) + threadIdx.x;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int i = 0; i < 32; ++i) parked[i * THREADS] = sums[32 * half + i];
        for (u32 rest = failing >> 32 * half; rest; rest &= rest - 1) {
            const u32 own = __ffs(rest) - 1;
            const double parts[2] = {parked[own * THREADS], parked[(own + PARTS - 1) * THREADS]};
            finish(entry(32 * half + own), parts);
        }
    }
}
