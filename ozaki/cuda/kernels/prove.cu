// Prove finds, for each entry, the first level of a ladder of budgets whose error bound keeps the promise. It also
// counts what each level would leave to repair. The reference is cpu/prove.py.
//
// A warp takes one repair tile at a time, with a lane for each column. In the tallies, a lane stands for a level.
// The macros SIDE, TILE_DOTS, FEW and CROWDED are the constants with which planning/proof.py prices repairs.
#include "gate.cuh"
#include "rows.cuh"
#include "sums.cuh"

constexpr int WARPS = 8, LEVELS = 32;  // The last level means that no budget will do.
constexpr int INFINITE = 255 << 23;
static_assert(SIDE == 32, "a lane for each column");

// Holds one budget's coefficients for the left factor and the right.
struct Level {
    float factors[2], row_ranges[2];  // The ranges are zero unless rows are scaled by their norms.
};

// This is the kernel's argument. Its last fields mirror Trial in core/job.py.
struct Prove {
    Gate gate;  // The magnitudes were multiplied only if this gate is open.
    Table left, right;
    Axes left_matrix, right_matrix;
    Sums magnitudes;  // Its data is null if only the moments are used.
    Levels levels;    // Its data is null if only the tallies are wanted.
    u64* tallies;
    i64 matrices, rows, columns, triangle, lead, by_norm, rooted, level_count;
    double least_weight, unit, excess;
    Level ladder[LEVELS];
};

// Holds what one row contributes to the error bound of its entries. planning/proof.py has the inequality.
struct Terms {
    float norm, weight, span, step;  // The step is the row's rounding error over the tolerance.
    bool rooted;

    // Returns x, or its fourth root if the inequality is between fourth roots.
    __device__ __forceinline__ float term(float x) const { return rooted ? sqrtf(sqrtf(x)) : x; }

    __device__ __forceinline__ Terms(const Prove& prove, const Row& row)
        : norm(row.norm), step(__int_as_float(INFINITE)), rooted(prove.rooted) {
        const float least_weight = prove.least_weight;
        weight = term(prove.by_norm ? fmaxf(row.total, norm * least_weight) : (norm > 0) * least_weight);
        span = norm * __int_as_float(min(row.top - row.lowest + 127, 255) << 23);
    }

    // Updates the step for the next level. It never grows, and it is zero once the row rounds exactly.
    __device__ __forceinline__ void rise_to(const Level& level, int side) {
        // The size is the range over twice the row's scale. That is the number in [norm / 2, norm) that has the
        // range's significand.
        const int row_range = __float_as_int(level.row_ranges[side]),
                  octaves = ((row_range - __float_as_int(norm)) >> 23) + 1;
        const float size = row_range ? __int_as_float(row_range - octaves * (1 << 23)) : 1;
        step = span > level.row_ranges[side] ? fminf(step, term(size) * level.factors[side]) : 0;
    }
};

extern "C" __global__ __launch_bounds__(32 * WARPS, 2) void prove(const __grid_constant__ Prove prove) {
    __shared__ float2 shared_rows[WARPS][SIDE];
    __shared__ u64 tallies[3][LEVELS];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (warp < 3) tallies[warp][lane] = 0;
    __syncthreads();
    float2* const of_row = shared_rows[warp];
    const auto share = [&](float x, float y) { __syncwarp(), of_row[lane] = make_float2(x, y), __syncwarp(); };
    const bool has_magnitudes = prove.magnitudes.data && prove.gate.opens();
    const float infinity = __int_as_float(INFINITE), unit = prove.unit, excess = prove.excess;

    const u32 down = ceil_div(prove.rows, SIDE), across = ceil_div(prove.columns, SIDE);
    u64 failing = 0, work = 0, lines = 0;
    for (u32 tile = blockIdx.x * WARPS + warp; tile < down * across * prove.matrices; tile += gridDim.x * WARPS) {
        const u32 matrix = tile / (down * across), first_row = tile / across % down * SIDE,
                  column = tile % across * SIDE + lane;
        const int triangle = prove.triangle, above_diagonal = prove.lead + column - first_row;
        if (triangle * (above_diagonal - int(lane)) < 0) continue;
        const u32 left = prove.left_matrix.offset(matrix), right = prove.right_matrix.offset(matrix);
        const int rows = column < prove.columns ? min(u32(SIDE), u32(prove.rows) - first_row) : 0;

        float floors[SIDE] = {};
        if (has_magnitudes) {  // The squares of sums are padded, so these loads need no bounds.
            const float* sums = prove.magnitudes.at<float>(matrix, 0, column / GROUP, first_row) + column % GROUP;
#pragma unroll
            for (int i = 0; i < SIDE; ++i) floors[i] = __ldcs(sums + i * GROUP);
        }
        const Row a = prove.left.at(left, min(first_row + lane, u32(prove.rows) - 1));
        const Row b = prove.right.at(right, min(column, u32(prove.columns) - 1));
        const u32 occupied = __popcll(prove.left.occupancy(left, first_row) & prove.right.occupancy(right, column));
        const u32 nonfinite = __ballot_sync(~0u, a.nonfinite) | (b.nonfinite ? ~0u : 0);
        share(prove.rooted ? 0 : a.mean, a.deviation);
#pragma unroll
        for (int i = 0; i < SIDE; ++i) {
            // The sum of magnitudes is zero only if every term is, and then so is the error.
            const float from_magnitudes = floors[i] == 0 && has_magnitudes ? infinity : floors[i] * unit - excess;
            floors[i] = fmaxf(fmaxf(of_row[i].x * b.mean - of_row[i].y * b.deviation, from_magnitudes), 0);
            if (nonfinite >> i & 1) floors[i] = -1;
            if (i >= rows || triangle * (above_diagonal - i) < 0) floors[i] = infinity;
        }

        Terms left_terms(prove, a), right_terms(prove, b);
        int levels[SIDE] = {};
        for (int level = 0; level < int(prove.level_count); ++level) {
            left_terms.rise_to(prove.ladder[level], 0), right_terms.rise_to(prove.ladder[level], 1);
            share(left_terms.step, left_terms.weight);
            u32 count = 0;
#pragma unroll
            for (int i = 0; i < SIDE; ++i)
                if (!(of_row[i].x * right_terms.weight + right_terms.step * of_row[i].y <= floors[i]))
                    ++count, ++levels[i];
            if (!(count = warp_sum(count))) break;
            if (lane != level) continue;
            failing += count, lines += count > FEW,
                work += min(count, u32(count > CROWDED ? TILE_DOTS : FEW)) * occupied;
        }
        if (!prove.levels.data) continue;
        u8* found =
            prove.levels.data + matrix * prove.levels.matrix_stride + first_row * prove.levels.row_stride + column;
#pragma unroll
        for (int i = 0; i < SIDE; ++i)
            if (i < rows) found[i * prove.levels.row_stride] = levels[i];
    }
    if (!prove.tallies) return;
    if (failing)
        atomicAdd(&tallies[0][lane], failing), atomicAdd(&tallies[1][lane], work), atomicAdd(&tallies[2][lane], lines);
    __syncthreads();
    if (warp < 3 && tallies[warp][lane]) atomicAdd(prove.tallies + threadIdx.x, tallies[warp][lane]);
}
