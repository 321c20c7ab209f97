// Prove: find, for each entry, the first budget level whose error bound keeps the promise, and count what
// each level would leave to repair. Twin: cpu/prove.py.
//
// A warp takes one repair tile at a time, a lane to a column; in the tallies, a lane stands for a level.
// Macros: SIDE and FEW, as planning/search.py prices repairs.
#include "rows.cuh"
#include "sums.cuh"

constexpr int WARPS = 8, LEVELS = 32;  // the last level means that none will do
static_assert(SIDE == 32, "a lane for each column");

// Mirrors planning/proof.py.
struct alignas(8) RowTerms {
    float size, weight, mean, deviation, unit;
    int exact_from;
};

struct Trial {
    Table<RowTerms> left, right;
    Axes left_matrix, right_matrix;
    Sums magnitudes;  // null data if only the moments are used
    Levels levels;    // null data if only the tallies are wanted
    u64* tallies;
    i64 matrices, rows, columns, triangle, lead, level_count;
    float factors[LEVELS][2];
};

extern "C" __global__ __launch_bounds__(32 * WARPS) void prove(const __grid_constant__ Trial trial) {
    __shared__ float2 factors[LEVELS];
    __shared__ u32 histograms[WARPS][LEVELS];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (warp == 0) factors[lane] = make_float2(trial.factors[lane][0], trial.factors[lane][1]);
    __syncthreads();

    const u32 down = ceil_div(trial.rows, SIDE), across = ceil_div(trial.columns, SIDE);
    u64 failing = 0, work = 0;
    for (u32 tile = blockIdx.x * WARPS + warp; tile < down * across * trial.matrices; tile += gridDim.x * WARPS) {
        const u32 matrix = tile / (down * across), first_row = tile / across % down * SIDE;
        const u32 column = tile % across * SIDE + lane, left_matrix = trial.left_matrix.offset(matrix);
        const u32 rows = column < trial.columns ? min(u32(SIDE), u32(trial.rows) - first_row) : 0;
        const RowTerms b = rows ? trial.right.at(trial.right_matrix.offset(matrix), column) : RowTerms{};
        const RowTerms* left = &trial.left.at(left_matrix, first_row);
        const i64* products = trial.magnitudes.at<i64>(matrix, 0, column / GROUP, first_row) + column % GROUP;
        u8* levels = trial.levels.data + matrix * trial.levels.matrix_stride + first_row * trial.levels.row_stride + column;
        const int above_diagonal = trial.lead + column - first_row;
        histograms[warp][lane] = 0;
        __syncwarp();

#pragma unroll 4
        for (u32 i = 0; i < rows; ++i) {
            if (int(trial.triangle) * (above_diagonal - int(i)) < 0) continue;
            const RowTerms a = left[i];
            float floor = fmaxf(a.mean * b.mean - a.deviation * b.deviation, 0);
            if (trial.magnitudes.data) floor = fmaxf(floor, float(products[i * GROUP]) * (a.unit * b.unit));
            const float left_error = a.size * b.weight, right_error = b.size * a.weight;
            const auto passes = [&](int level) {
                return (level < a.exact_from ? left_error * factors[level].x : 0) +
                           (level < b.exact_from ? right_error * factors[level].y : 0) <= floor;
            };
            int level = 0;
            if (!passes(0)) {
#pragma unroll
                for (int step = LEVELS / 2; step > 0; step /= 2)
                    if (!passes(min(level + step, int(trial.level_count)) - 1)) level += step;
            }
            if (trial.levels.data) levels[i * trial.levels.row_stride] = level;
            if (level) atomicAdd(&histograms[warp][level], 1);
        }
        __syncwarp();
        if (!__any_sync(~0u, histograms[warp][lane])) continue;

        u32 above = 0;
        for (int level = LEVELS - 1; level > lane; --level) above += histograms[warp][level];
        failing += above, work += min(above, u32(FEW));
        __syncwarp();
    }
    if (trial.tallies && failing) atomicAdd(trial.tallies + lane, failing), atomicAdd(trial.tallies + LEVELS + lane, work);
}
