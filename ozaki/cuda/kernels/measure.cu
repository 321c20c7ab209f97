// Measure finds each row's statistics, and their maxima, in one pass over an operand. measure_chunks takes each chunk
// of a row by itself, and measure_rows then merges them. The reference is cpu/measure.py.
//
// Magnitudes are quantised against the largest entry of their own 128-column chunk and summed as
// integers, so the result does not depend on layout or on the order of the sums.
#include "selection.cuh"
#include "strip.cuh"

// This many blocks must fit on a multiprocessor, which limits the registers.
constexpr int MEASURE_BLOCKS = BALANCED ? 1 : PARTS == 1 ? 5 : 3;
constexpr int NO_TOP = -(1 << 20), NO_LOWEST = 1 << 20;
constexpr int MAGNITUDE_BITS = 10;  // A chunk's largest part is scaled into [2^10, 2^11).
constexpr u32 CLIP_EIGHTHS = 13;    // Magnitudes are clipped at so many eighths of their chunk's mean nonzero one.
constexpr u32 SHORTFALL = PARTS == 1 ? 1 : 3;          // Quantising takes less than this from a magnitude.
constexpr int SUM_FRACTION = 18, SQUARE_FRACTION = 8;  // So many extra bits are kept when chunks are merged.
constexpr double MARGIN = 1.0 / 1024;                  // This covers every floating-point rounding of the proof.
constexpr double SUM_UNIT = 1.0 / (1ull << (MAGNITUDE_BITS + SUM_FRACTION));
constexpr double SQUARE_UNIT = 1.0 / (1ull << (2 * MAGNITUDE_BITS + SQUARE_FRACTION));
constexpr int LEAST_SHARE = 16, LEAST_RUN = 256;  // These mirror planning/rows.py.

// Holds the statistics of one chunk of a row. Its sums are of the quantised magnitudes.
struct alignas(16) Chunk {
    int top, lowest;
    u32 nonfinite, sum, squares, clipped_sum, clipped_squares;
};

// Says over which columns the moments are taken if a factor is triangular. core/steps.py explains it.
struct Support {
    i64 direction, own;
};

// Describes the window of one factor that is measured, and where the findings go.
struct MeasureInput {
    Panel panel;
    Chunk* chunks;
    u64* summary;
    i64 first;  // If this is set, the summary starts afresh.
    Support support;
};

struct Measure {
    Votes votes;
    Sides<MeasureInput> factors;
    u32* finished;  // This counts the finished blocks of measure_rows. It is null if they make no selection.
};

struct MeasureChunks {
    Measure measure;
    Outbox outbox;   // A hopeless product is reported here, unless its pointers are null.
    i64 head_start;  // So many blocks after the first do not wait for the screen, which is the previous kernel.
};

struct MeasureAndSelect {
    Measure measure;
    SelectPrecision selector;
};

// Returns the bits of |x|.
__device__ __forceinline__ u64 magnitude_bits(double x) {
    return u64(__double2hiint(x) & 0x7fffffff) << 32 | u32(__double2loint(x));
}

// Writes a Chunk for each chunk of each row. It also clears what measure_rows will accumulate into.
extern "C" __global__ __launch_bounds__(THREADS, MEASURE_BLOCKS) void measure_chunks(
    const __grid_constant__ MeasureChunks launch) {
    const Measure& measure = launch.measure;
    // The first block always waits, so that this kernel cannot end before the previous one.
    if (blockIdx.x == 0 || blockIdx.x > u32(launch.head_start)) {
        await_previous_kernel();
        if (measure.votes.hopeless()) {
            if (blockIdx.x == 0 && threadIdx.x < 32 && launch.outbox.selection) launch.outbox.give_up();
            return;
        }
    }
    const MeasureInput& side = measure.factors.of(blockIdx.x);
    const View& view = side.panel.view;
    const u32 block = measure.factors.within(blockIdx.x);
    if (block == 0 && side.first && threadIdx.x < FIGURES) side.summary[threadIdx.x] = 0;
    if (block == 0 && measure.finished) *measure.finished = 0;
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
                         sum + SHORTFALL * nonzeros,
                         sum_across<SHARERS>(squares) + SHORTFALL * (2 * sum + SHORTFALL * nonzeros),
                         sum_across<SHARERS>(clipped_sum),
                         sum_across<SHARERS>(clipped_squares)};
    if (strip.sharer || strip.row >= view.rows) return;
    side.chunks[(strip.matrix * view.rows + strip.row) * strip.chunks + strip.chunk] = chunk;
    const Table& table = side.panel.rows;
    if (strip.chunk == 0 && (u32(table.first_row) + strip.row) % SLAB == 0)
        table.occupancy(strip.matrix, strip.row) = 0;
}

// These return value / 2^bits, rounded down and rounded up.
__device__ __forceinline__ u64 shifted_down(u64 value, int bits) { return value >> min(bits, 62); }
__device__ __forceinline__ u64 shifted_up(u64 value, int bits) {
    return shifted_down(value + (1ull << min(bits, 62)) - 1, bits);
}

// Merges one row's chunks, and marks those that hold a nonzero. A whole warp calls it.
__device__ __forceinline__ Row merged(const Chunk* chunks, u32 count, int columns, u64* occupancy, int shift) {
    const u32 lane = threadIdx.x % 32;
    int top = NO_TOP, lowest = NO_LOWEST, nonfinite = 0;
    for (u32 i = lane; i < count; i += 32) {
        top = max(top, chunks[i].top);
        lowest = min(lowest, chunks[i].lowest);
        nonfinite |= chunks[i].nonfinite;
    }
    top = max_across<32>(top), lowest = -max_across<32>(-lowest), nonfinite = max_across<32>(nonfinite);
    if (nonfinite || top == NO_TOP) return Row{0, 0, 0, 0, 0, 0, nonfinite};

    u64 occupied = 0, sum = 0, squares = 0, clipped_sum = 0, clipped_squares = 0;
    for (u32 i = lane; i < count; i += 32) {
        const Chunk chunk = chunks[i];
        const int gap = top - chunk.top;
        occupied |= u64(chunk.top != NO_TOP) << (i >> shift);
        sum += shifted_up(u64(chunk.sum) << SUM_FRACTION, gap);
        squares += shifted_up(u64(chunk.squares) << SQUARE_FRACTION, 2 * gap);
        clipped_sum += shifted_down(u64(chunk.clipped_sum) << SUM_FRACTION, gap);
        clipped_squares += shifted_up(u64(chunk.clipped_squares) << SQUARE_FRACTION, 2 * gap);
    }
    occupied = across<32>(occupied, [](u64 a, u64 b) { return a | b; });
    if (lane == 0) atomicOr(occupancy, occupied);
    const double total = sum_across<32>(sum) * SUM_UNIT;
    const double mean = sum_across<32>(clipped_sum) * SUM_UNIT / sqrt(double(columns));
    const double variance = sum_across<32>(clipped_squares) * SQUARE_UNIT * (1 + MARGIN) - mean * mean;
    return Row{top,
               lowest,
               float(sqrt(sum_across<32>(squares) * SQUARE_UNIT) * (1 + MARGIN)),
               float(total * (1 + MARGIN)),
               float(mean * (1 - MARGIN)),
               float(sqrt(variance)),
               0};
}

// Replaces a row's moments by those over runs of columns, as a product with a triangular factor needs. Each lane of
// the warp takes one run. `number` is the row's number in its matrix.
__device__ __forceinline__ void take_runs(Row& row, const Chunk* chunks, int count, int k, Support support,
                                          int number) {
    const int lane = threadIdx.x % 32, each = ceil_div(count, 32), end = min((lane + 1) * each, count);
    const bool is_upper = support.direction > 0;
    u64 sum = 0, squares = 0;
    for (int i = lane * each; i < end; ++i) {
        const Chunk chunk = chunks[is_upper ? count - 1 - i : i];
        sum += shifted_down(u64(chunk.clipped_sum) << SUM_FRACTION, row.top - chunk.top);
        squares += shifted_up(u64(chunk.clipped_squares) << SQUARE_FRACTION, 2 * (row.top - chunk.top));
    }
    // A sum of 0 is taken as 1, which makes the ratio so large that the floor is negative.
    const double total = max(running_sum(sum), 1ull) * SUM_UNIT, root = sqrt(double(k));
    const int length = is_upper ? k - (count - end) * CHUNK : min(end * CHUNK, k);
    const int least = max(k / LEAST_SHARE, min(k, LEAST_RUN));
    double mean = support.own ? total / root : total * root / length;
    double ratio = sqrt(length * (max(running_sum(squares), 1ull) * SQUARE_UNIT) * (1 + MARGIN) / (total * total) - 1);
    const int needed = support.own ? max(is_upper ? k - number : number + 1, least) : least;
    const int first = __ffs(__ballot_sync(~0u, length >= needed)) - 1;
    const bool counts = support.own ? lane == first : lane >= first;
    mean = -max_across<32>(counts ? -mean : -1e300), ratio = max_across<32>(counts ? ratio : 0.0);
    row.mean = mean * (1 - MARGIN), row.deviation = mean * ratio;
}

constexpr int MERGED_ROWS = SELECTING_THREADS / 32;

// Writes the records of a block's rows, with a warp for each, and raises the summary to the maxima of their figures.
__device__ __forceinline__ void merge_rows(const MeasureInput& side, u32 block) {
    const View& view = side.panel.view;
    const Table& table = side.panel.rows;
    __shared__ Row block_rows[MERGED_ROWS];
    const u32 warp = threadIdx.x / 32, index = block * MERGED_ROWS + warp;
    const u32 matrix = index / u32(view.rows), within = index % u32(view.rows), count = ceil_div(view.columns, CHUNK);
    Row own = {};
    if (matrix < view.matrices) {
        const Chunk* chunks = side.chunks + i64(index) * count;
        own = merged(chunks, count, view.columns_of(matrix), &table.occupancy(matrix, within), table.shift);
        if (STRUCTURED && side.support.direction && own.norm > 0)
            take_runs(own, chunks, count, view.columns, side.support, table.first_row + within);
        if (threadIdx.x % 32 == 0) table.at(matrix, within) = own;
    }
    if (threadIdx.x % 32 == 0) block_rows[warp] = own;
    __syncthreads();
    if (threadIdx.x >= FIGURES * MERGED_ROWS + 16) return;  // Whole warps must go on to the shuffles.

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

// Merges each row's chunks into its record. The last block to finish makes the selection, which saves a launch.
extern "C" __global__ __launch_bounds__(SELECTING_THREADS, 3) void measure_rows(
    const __grid_constant__ MeasureAndSelect both) {
    const Measure& measure = both.measure;
    await_previous_kernel();
    if (measure.votes.hopeless()) return;
    merge_rows(measure.factors.of(blockIdx.x), measure.factors.within(blockIdx.x));
    if (!measure.finished) return;
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(measure.finished, 1) == gridDim.x - 1;
        __threadfence();
    }
    if (__syncthreads_or(is_last)) make_selection(both.selector);
}

// Makes the selection by itself, for factors that were both measured before.
extern "C" __global__ __launch_bounds__(SELECTING_THREADS) void select_precision(
    const __grid_constant__ SelectPrecision selector) {
    await_previous_kernel();
    if (!selector.votes.hopeless()) make_selection(selector);
    else if (threadIdx.x < 32) selector.outbox.give_up();
}
