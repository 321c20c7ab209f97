// Screen: estimate what a sample of entries would need, and vote on each. Twin: cpu/screen.py.
// It only steers, so nothing here need be a bound.
//
// A block takes four adjacent rows of each factor, in pairs. Eight lanes share a pair, and the warps take
// turns at the chunks. Macros: LEFT and RIGHT, the factors' types.
#include "rows.cuh"
#include "warp.cuh"

constexpr int WARPS = 16, PAIRS = 4, SHARERS = 32 / PAIRS, OWNED = CHUNK / SHARERS, FILLS = 5;

// Mirrors planning/screening.py.
struct Reach {
    double moments, magnitudes, spans;
};

struct Screen {
    View left, right;
    Axes left_matrix, right_matrix;
    u8* votes;
    i64 matrices, chunk_step;
    double graded_from;
    Reach reaches[FILLS];  // for a product of which all, a half, a quarter ... is occupied
};

// Sums along k: six for each row of a pair, and then the pair's own.
enum { TOTAL, SQUARES, CLIPPED, CLIPPED_SQUARES, OWN_CHUNKS, BLOCK_CHUNKS, PER_ROW };
enum { TERMS = 2 * PER_ROW, TERM_SQUARES, SHARED_CHUNKS, CHUNKS, COLUMNS, SUMS };

template <class Element> struct Sampled {
    const View& view;
    const char* start;
    double magnitudes[OWNED], finest = __longlong_as_double(0x7ffull << 52);

    __device__ __forceinline__ void read(u32 first) {
        Element values[OWNED];
        if (view.column_axes.count == 1) {
#pragma unroll
            for (int i = 0; i < OWNED; ++i) values[i] = at(first + i * SHARERS, (first + i * SHARERS) * view.column_axes.stride[0]);
        } else {
#pragma unroll
            for (int i = 0; i < OWNED; ++i) values[i] = at(first + i * SHARERS, view.column_axes.offset(first + i * SHARERS));
        }
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const double x = fabs(values[i].part[0]), y = Element::PARTS == 2 ? fabs(values[i].part[Element::PARTS - 1]) : 0;
            magnitudes[i] = Element::PARTS == 2 ? fmax(x, y) + 0.4 * fmin(x, y) : x;
            note_lowest_bit(x), note_lowest_bit(y);
        }
    }

    __device__ __forceinline__ Element at(u32 column, i64 offset) const {
        return column < u32(view.columns) ? *reinterpret_cast<const Element*>(start + offset) : Element{};
    }

    __device__ __forceinline__ void note_lowest_bit(double x) {
        const i64 bits = __double_as_longlong(x);
        if (bits) finest = fmin(finest, x - __longlong_as_double(bits & (bits - 1)));
    }

    // Returns whether any of the block's rows has a nonzero in this chunk.
    __device__ __forceinline__ bool add_to(double* sums) const {
        double total = 0;
        int nonzeros = 0;
#pragma unroll
        for (const double x : magnitudes) total += x, nonzeros += x != 0, sums[SQUARES] += x * x;
        sums[TOTAL] += total, nonzeros = sum_across<SHARERS>(nonzeros);
        const double clip = sum_across<SHARERS>(total) * (1.625f / max(nonzeros, 1));
#pragma unroll
        for (const double x : magnitudes) sums[CLIPPED] += fmin(x, clip), sums[CLIPPED_SQUARES] += fmin(x, clip) * fmin(x, clip);
        const bool any = __any_sync(~0u, nonzeros);
        sums[OWN_CHUNKS] += nonzeros ? 1.0 / SHARERS : 0, sums[BLOCK_CHUNKS] += any ? 1.0 / SHARERS : 0;
        return any;
    }
};

// Whether a pair is too dear, and whether it looks graded along k.
__device__ __forceinline__ uint2 vote(const Screen& screen, const double* sums, const double* finest) {
    const double k = sums[COLUMNS], root = sqrt(k);
    double norm[2], weight[2], mean[2], deviation[2];
    bool blocked[2];  // its neighbours have their zeros in the same chunks
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const double* row = sums + side * PER_ROW;
        norm[side] = sqrt(row[SQUARES]), weight[side] = fmax(row[TOTAL] / root, norm[side] / 2);
        mean[side] = row[CLIPPED] / root, deviation[side] = sqrt(fmax(row[CLIPPED_SQUARES] - mean[side] * mean[side], 0.0));
        blocked[side] = row[BLOCK_CHUNKS] <= 1.5 * row[OWN_CHUNKS];
    }
    const double occupied = blocked[0] ? sums[blocked[1] ? int(SHARED_CHUNKS) : int(BLOCK_CHUNKS)]
                                       : sums[blocked[1] ? PER_ROW + BLOCK_CHUNKS : int(CHUNKS)];
    int fill = 0;
    while (fill + 1 < FILLS && (occupied + 2) * (2 << fill) <= sums[CHUNKS]) ++fill;

    const Reach& reach = screen.reaches[fill];
    const double error = norm[0] * weight[1] + norm[1] * weight[0], terms = sums[TERMS];
    const bool dear = error > reach.moments * fmax(mean[0] * mean[1] - 1.1 * (deviation[0] * deviation[1]), 0.0) &&
                      error > reach.magnitudes * terms && norm[0] / finest[0] * (norm[1] / finest[1]) > reach.spans;
    return make_uint2(dear, error > screen.graded_from * terms && 16 * terms * terms > k * sums[TERM_SQUARES]);
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void screen(const __grid_constant__ Screen screen) {
    __shared__ double partial[PAIRS][SUMS + 2][WARPS], merged[PAIRS][SUMS + 2];
    const u32 warp = threadIdx.x / 32, pair = threadIdx.x % 32 / SHARERS, sharer = threadIdx.x % SHARERS;

    // Evenly scattered places. Every other block takes the mirror image, so transposing changes no vote.
    const u32 number = blockIdx.x / 2 + 1, first = number * 0xc13fa9a9u, second = number * 0x91e10da6u;
    const u32 matrix = __umulhi(number * 0x9e3779b9u, screen.matrices);
    const auto start = [&](const View& view, const Axes& matrices, u32 place) {
        const u32 row = min(__umulhi(place, view.rows) / PAIRS * PAIRS + pair, u32(view.rows) - 1);
        return view.row_address(matrices.offset(matrix), row);
    };
    Sampled<LEFT> a = {screen.left, start(screen.left, screen.left_matrix, blockIdx.x % 2 ? second : first)};
    Sampled<RIGHT> b = {screen.right, start(screen.right, screen.right_matrix, blockIdx.x % 2 ? first : second)};

    double sums[SUMS] = {};
    const i64 columns = screen.left.columns, step = screen.chunk_step * CHUNK;
    for (i64 column = warp * step; column < columns; column += WARPS * step) {
        a.read(column + sharer), b.read(column + sharer);
        const bool in_a = a.add_to(sums), in_b = b.add_to(sums + PER_ROW);
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const double term = a.magnitudes[i] * b.magnitudes[i];
            sums[TERMS] += term, sums[TERM_SQUARES] += term * term;
        }
        sums[SHARED_CHUNKS] += in_a && in_b ? 1.0 / SHARERS : 0, sums[CHUNKS] += 1.0 / SHARERS;
        sums[COLUMNS] += double(min(columns - column, i64(CHUNK))) / SHARERS;
    }

    const auto least = [](double x, double y) { return fmin(x, y); };
#pragma unroll
    for (int i = 0; i < SUMS + 2; ++i) {
        const double value = i < SUMS ? sum_across<SHARERS>(sums[i % SUMS]) : across<SHARERS>(i == SUMS ? a.finest : b.finest, least);
        if (sharer == 0) partial[pair][i][warp] = value;
    }
    __syncthreads();
    if (threadIdx.x < PAIRS * (SUMS + 2)) {
        const u32 own = threadIdx.x / (SUMS + 2), i = threadIdx.x % (SUMS + 2);
        double value = partial[own][i][0];
#pragma unroll
        for (int w = 1; w < WARPS; ++w) value = i < SUMS ? value + partial[own][i][w] : fmin(value, partial[own][i][w]);
        merged[own][i] = value;
    }
    __syncthreads();
    if (warp > 0) return;
    const double* own = merged[threadIdx.x % PAIRS];
    const uint2 found = vote(screen, own, own + SUMS);
    const u32 votes = __ballot_sync(~0u, threadIdx.x < PAIRS ? found.x : found.y);
    if (threadIdx.x == 0) screen.votes[blockIdx.x] = votes;
}
