// Measure: one pass over an operand gives each row's statistics and their maxima. Twin: cpu/measure.py.
//
// Magnitudes are quantised against the largest entry of their own 128-column chunk and summed as
// integers, so the result does not depend on layout or on the order of the sums.
#include "strip.cuh"

constexpr int MEASURE_BLOCKS = BALANCED ? 1 : PARTS == 1 ? 5 : 3;  // on a multiprocessor, which limits the registers
constexpr int NO_TOP = -(1 << 20), NO_LOWEST = 1 << 20;
constexpr int MAGNITUDE_BITS = 10;  // a chunk's largest part lands in [2^10, 2^11)
constexpr u32 CLIP_EIGHTHS = 13;    // of the chunk's mean nonzero magnitude
constexpr u32 SHORTFALL = PARTS == 1 ? 1 : 3;
constexpr int SUM_FRACTION = 18, SQUARE_FRACTION = 8;  // extra bits kept when chunks are merged
constexpr double MARGIN = 1.0 / 1024;                  // covers every floating-point rounding of the proof

struct alignas(16) Chunk {
    int top, lowest;
    u32 nonfinite, nonzeros, sum, squares, clipped_sum, clipped_squares;
};

struct Measured {
    Panel panel;
    Chunk* chunks;
    u64* summary;
    i64 first;  // whether the summary starts afresh
};
using Measure = Sides<Measured>;

template <int LANES, class T, class Combine> __device__ __forceinline__ T across(T value, Combine combine) {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
}
template <int LANES, class T> __device__ __forceinline__ T sum_across(T value) {
    return across<LANES>(value, [](T a, T b) { return a + b; });
}
template <int LANES> __device__ __forceinline__ int max_across(int value) {
    return across<LANES>(value, [](int a, int b) { return max(a, b); });
}

__device__ __forceinline__ u64 magnitude_bits(double x) {
    return u64(__double2hiint(x) & 0x7fffffff) << 32 | u32(__double2loint(x));
}

extern "C" __global__ __launch_bounds__(THREADS, MEASURE_BLOCKS) void measure_chunks(const __grid_constant__ Measure measure) {
    const Measured& side = measure.of(blockIdx.x);
    const View& view = side.panel.view;
    const u32 block = measure.within(blockIdx.x);
    if (block == 0 && side.first && threadIdx.x < FIGURES) side.summary[threadIdx.x] = 0;
    const Strip strip(view, Place(view, block), side.panel.shifts);

    int lowest = NO_LOWEST;
    u32 nonzeros = 0, highest_word = 0;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
        u32 any = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const u64 bits = magnitude_bits(strip.value[i].part[part]), trailing = ~bits & (bits - 1);
            const int place = max(int(bits >> 52), 1) + __popc(u32(trailing)) + __popc(trailing >> 32 & 0xfffff);
            lowest = min(lowest, bits ? place + strip.shift(i) : NO_LOWEST);
            highest_word = max(highest_word, u32(bits >> 32));
            any |= u32(bits >> 32) | u32(bits);
        }
        nonzeros += min(any, 1u);
    }
    // The highest word tells the largest exponent, unless there are shifts or nothing but subnormals.
    int top = highest_word >> 20 && !BALANCED ? int(highest_word >> 20) - 1023 : NO_TOP;
    if (nonzeros && top == NO_TOP) {
#pragma unroll
        for (int i = 0; i < OWNED * PARTS; ++i) {
            const double x = strip.value[i / PARTS].part[i % PARTS];
            if (x != 0 && isfinite(x)) top = max(top, ilogb(x) + strip.shift(i / PARTS));
        }
    }
    top = max_across<SHARERS>(top);

    u32 magnitude[OWNED], sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
        magnitude[i] = strip.magnitude(i, MAGNITUDE_BITS - top);
        sum += magnitude[i];
        squares += magnitude[i] * magnitude[i];
    }
    sum = sum_across<SHARERS>(sum);
    nonzeros = sum_across<SHARERS>(nonzeros);

    const u32 clip = CLIP_EIGHTHS * sum / max(8 * nonzeros, 1u);
    u32 clipped_sum = 0, clipped_squares = 0;
#pragma unroll
    for (int i = 0; i < OWNED; ++i) {
        const u32 clipped = min(magnitude[i], clip);
        clipped_sum += clipped;
        clipped_squares += clipped * clipped;
    }

    const Chunk chunk = {top,
                         -max_across<SHARERS>(-lowest) - 1075,
                         max_across<SHARERS>(highest_word >> 20) == 2047,
                         nonzeros,
                         sum + SHORTFALL * nonzeros,
                         sum_across<SHARERS>(squares) + SHORTFALL * (2 * sum + SHORTFALL * nonzeros),
                         sum_across<SHARERS>(clipped_sum),
                         sum_across<SHARERS>(clipped_squares)};
    if (strip.sharer == 0 && strip.row < view.rows)
        side.chunks[(strip.matrix * view.rows + strip.row) * strip.chunks + strip.chunk] = chunk;
}

__device__ __forceinline__ u64 shifted_down(u64 value, int bits) { return value >> min(bits, 62); }
__device__ __forceinline__ u64 shifted_up(u64 value, int bits) {
    return shifted_down(value + (1ull << min(bits, 62)) - 1, bits);
}

// Merges one row's chunks; a whole warp calls it.
__device__ __forceinline__ Row merged(const Chunk* chunks, u32 count, int columns) {
    const u32 lane = threadIdx.x % 32;
    int top = NO_TOP, lowest = NO_LOWEST, nonfinite = 0;
    for (u32 i = lane; i < count; i += 32) {
        top = max(top, chunks[i].top);
        lowest = min(lowest, chunks[i].lowest);
        nonfinite |= chunks[i].nonfinite;
    }
    top = max_across<32>(top), lowest = -max_across<32>(-lowest), nonfinite = max_across<32>(nonfinite);
    if (nonfinite || top == NO_TOP) return Row{0, 0, 0, 0, 0, 0, 0, nonfinite};

    u64 nonzeros = 0, sum = 0, squares = 0, clipped_sum = 0, clipped_squares = 0;
    for (u32 i = lane; i < count; i += 32) {
        const Chunk chunk = chunks[i];
        const int gap = top - chunk.top;
        nonzeros += chunk.nonzeros;
        sum += shifted_up(u64(chunk.sum) << SUM_FRACTION, gap);
        squares += shifted_up(u64(chunk.squares) << SQUARE_FRACTION, 2 * gap);
        clipped_sum += shifted_down(u64(chunk.clipped_sum) << SUM_FRACTION, gap);
        clipped_squares += shifted_up(u64(chunk.clipped_squares) << SQUARE_FRACTION, 2 * gap);
    }
    constexpr double SUM_UNIT = 1.0 / (1ull << (MAGNITUDE_BITS + SUM_FRACTION));
    constexpr double SQUARE_UNIT = 1.0 / (1ull << (2 * MAGNITUDE_BITS + SQUARE_FRACTION));
    const double total = sum_across<32>(sum) * SUM_UNIT;
    const double mean = sum_across<32>(clipped_sum) * SUM_UNIT / sqrt(double(columns));
    const double variance = sum_across<32>(clipped_squares) * SQUARE_UNIT * (1 + MARGIN) - mean * mean;
    const int mean_exponent = (__double2hiint(total / double(sum_across<32>(nonzeros))) >> 20) - 1023;
    return Row{top,
               lowest,
               float(sqrt(sum_across<32>(squares) * SQUARE_UNIT) * (1 + MARGIN)),
               float(total * (1 + MARGIN)),
               float(mean * (1 - MARGIN)),
               float(sqrt(variance)),
               top + mean_exponent - 2,
               0};
}

constexpr int MERGED_ROWS = 16;

// A warp for each row. The summary gains the maxima of their figures.
extern "C" __global__ __launch_bounds__(32 * MERGED_ROWS) void measure_rows(const __grid_constant__ Measure measure) {
    const Measured& side = measure.of(blockIdx.x);
    const View& view = side.panel.view;
    __shared__ Row block_rows[MERGED_ROWS];
    const u32 warp = threadIdx.x / 32, index = measure.within(blockIdx.x) * MERGED_ROWS + warp;
    const u32 matrix = index / u32(view.rows), count = ceil_div(view.columns, CHUNK);
    const bool inside = matrix < view.matrices;
    const Row own = inside ? merged(side.chunks + i64(index) * count, count, view.columns_of(matrix)) : Row{};
    if (threadIdx.x % 32 == 0) {
        block_rows[warp] = own;
        if (inside) side.panel.rows.at(matrix, index % u32(view.rows)) = own;
    }
    __syncthreads();
    if (threadIdx.x >= FIGURES * MERGED_ROWS + 16) return;  // whole warps go on to the shuffles

    const Row row = block_rows[threadIdx.x % MERGED_ROWS];
    const int figure = threadIdx.x / MERGED_ROWS, width = row.top - row.lowest + 1;
    const double norm = row.norm, total = row.total, mean = row.mean;
    const double span = times_power_of_two(norm, min(width - 1, 1000));
    const double over[FIGURES] = {1, double(width), span, norm, 1, 1, 1, total, norm, total, row.deviation};
    const double under[FIGURES] = {1, 1, 1, 1, norm, total, mean, norm, mean, mean, mean};
    double numerator = 0, denominator = 1;
#pragma unroll
    for (int i = 1; i < FIGURES; ++i)
        if (i == figure && norm > 0) numerator = over[i], denominator = under[i];
    const double own_figure = figure == 0 ? row.nonfinite : numerator / denominator;
    const double largest = across<MERGED_ROWS>(own_figure, [](double a, double b) { return fmax(a, b); });
    // Doubles that are not negative are ordered as their bit patterns are.
    if (threadIdx.x % MERGED_ROWS == 0 && figure < FIGURES)
        atomicMax(side.summary + figure, u64(__double_as_longlong(largest)));
}
