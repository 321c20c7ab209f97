// Screen estimates the precision that a sample of entries would need, and votes on each. It can only send a product
// to native and proves nothing, so nothing here need be a bound. The reference is cpu/screen.py.
//
// A block takes four adjacent rows of each factor, in pairs. Eight lanes share a pair, and the warps take
// turns at the chunks.
//
// The macros LEFT and RIGHT are the factors' types. FLAT says whether k is a single axis of both, and STRUCTURED
// whether either is read from one triangle.
#include "gate.cuh"
#include "rows.cuh"
#include "warp.cuh"

constexpr int WARPS = 16, PAIRS = 4, SHARERS = 32 / PAIRS, OWNED = CHUNK / SHARERS, FILLS = 5;

// Holds the most that an entry may need, by each way of proving it, for emulation to win. See planning/screening.py.
struct Reach {
    double moments, magnitudes, spans;
};

struct Screen {
    View left, right;
    Axes left_matrix, right_matrix;
    u32* votes;
    i64 matrices, chunk_step;
    double hard_from;
    Reach reaches[FILLS];  // These are for a product of which all, a half, a quarter ... is occupied.
};

// These index the sums along k: six for each row of a pair, and then the pair's own. Two maxima of each row follow,
// which are the most bits after a leading one, and minus the least exponent.
enum { TOTAL, SQUARES, CLIPPED, CLIPPED_SQUARES, OWN_CHUNKS, BLOCK_CHUNKS, PER_ROW };
enum { TERMS = 2 * PER_ROW, TERM_SQUARES, SHARED_CHUNKS, CHUNKS, COLUMNS, SUMS };
enum { DIGITS, SMALLNESS, MAXIMA };

// Holds one lane's part of a row. A chunk is summed in floats, in units of its largest entry's power of two.
template <class Element> struct Sampled {
    const View& view;
    u32 row;
    const char* start;
    int words[OWNED][Element::PARTS];  // These are the parts' high words, without their signs.
    float magnitudes[OWNED];
    double unit;
    u32 high_bits = 0, low_bits = 0, least_word = ~0u;

    // Reads this lane's columns of a chunk, starting with column `first`.
    __device__ __forceinline__ void read(u32 first) {
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const u32 column = first + i * SHARERS;
            const i64 offset = FLAT ? column * view.column_axes.stride[0] : view.column_axes.offset(column);
            const Element value = column >= u32(view.columns)    ? Element{}
                                  : STRUCTURED && view.structure ? view.entry<Element>(row, column)
                                                                 : *reinterpret_cast<const Element*>(start + offset);
#pragma unroll
            for (int part = 0; part < Element::PARTS; ++part) {
                words[i][part] = __double2hiint(value.part[part]) & 0x7fffffff;
                low_bits |= __double2loint(value.part[part]);
            }
        }
    }

    // Adds the chunk that was read to the row's sums. Returns whether any of the block's rows has a nonzero in it.
    __device__ __forceinline__ bool add_to(double* sums) {
        constexpr int ONE = 127 << 20;  // This is a float's exponent bias, in the place of a double's exponent.
        int top = ONE, nonzeros = 0;
#pragma unroll
        for (int i = 0; i < OWNED * Element::PARTS; ++i) {
            const int word = words[i / Element::PARTS][i % Element::PARTS];
            top = max(top, word), least_word = min(least_word, u32(word) - 1), high_bits |= word;
        }
        top = max_across<SHARERS>(top) & 0x7ff00000, unit = __hiloint2double(top, 0);
        const auto scaled = [&](int word) { return __int_as_float(max(word - top + ONE, 0) << 3); };

        float total = 0, squares = 0, clipped = 0, clipped_squares = 0;
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const int x = words[i][0], y = words[i][Element::PARTS - 1];
            magnitudes[i] = Element::PARTS == 1 ? scaled(x) : fmaf(scaled(min(x, y)), 0.4f, scaled(max(x, y)));
            total += magnitudes[i], squares = fmaf(magnitudes[i], magnitudes[i], squares), nonzeros += min(x | y, 1);
        }
        nonzeros = sum_across<SHARERS>(nonzeros);
        const float clip = __fdividef(1.625f * sum_across<SHARERS>(total), max(nonzeros, 1));
#pragma unroll
        for (const float x : magnitudes)
            clipped += fminf(x, clip), clipped_squares = fmaf(fminf(x, clip), fminf(x, clip), clipped_squares);
        sums[TOTAL] += total * unit, sums[SQUARES] += squares * unit * unit;
        sums[CLIPPED] += clipped * unit, sums[CLIPPED_SQUARES] += clipped_squares * unit * unit;
        const bool any = __any_sync(~0u, nonzeros);
        sums[OWN_CHUNKS] += nonzeros ? 1.0 / SHARERS : 0, sums[BLOCK_CHUNKS] += any ? 1.0 / SHARERS : 0;
        return any;
    }

    // Returns the maximum DIGITS or SMALLNESS over all that this lane has read.
    __device__ __forceinline__ int maximum(int which) const {
        if (which == SMALLNESS) return 1023 - int(min(least_word, 0x7ffffffeu) + 1 >> 20);
        return 53 - __ffsll(u64(high_bits | 1 << 20) << 32 | low_bits);
    }
};

// Returns a word with a one in the byte of each count that the pair belongs to. planning/screening.py explains them.
__device__ __forceinline__ u32 vote(const Screen& screen, const double* sums) {
    const double k = sums[COLUMNS], root = sqrt(k);
    double norm[2], weight[2], mean[2], deviation[2], span[2];
    bool blocked[2];  // A row is blocked if its neighbours have their zeros in the same chunks.
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const double* row = sums + side * PER_ROW;
        norm[side] = sqrt(row[SQUARES]), weight[side] = fmax(row[TOTAL] / root, norm[side] / 2);
        mean[side] = row[CLIPPED] / root;
        deviation[side] = sqrt(fmax(row[CLIPPED_SQUARES] - mean[side] * mean[side], 0.0));
        const double* maxima = sums + SUMS + side * MAXIMA;
        span[side] = ldexp(norm[side], int(maxima[DIGITS] + maxima[SMALLNESS]));
        blocked[side] = row[BLOCK_CHUNKS] <= 1.5 * row[OWN_CHUNKS];
    }
    const double occupied = blocked[0] ? sums[blocked[1] ? int(SHARED_CHUNKS) : int(BLOCK_CHUNKS)]
                                       : sums[blocked[1] ? PER_ROW + BLOCK_CHUNKS : int(CHUNKS)];
    int fill = 0;
    while (fill + 1 < FILLS && (occupied + 2) * (2 << fill) <= sums[CHUNKS]) ++fill;

    const Reach& reach = screen.reaches[fill];
    const double error = norm[0] * weight[1] + norm[1] * weight[0], terms = sums[TERMS];
    const bool expensive =
        isfinite(error) &&
        error > reach.moments * fmax(mean[0] * mean[1] - 1.1 * (deviation[0] * deviation[1]), 0.0) &&
        error > reach.magnitudes * terms && span[0] * span[1] > reach.spans;
    const bool hard = error > screen.hard_from * terms, graded = hard && 16 * terms * terms > k * sums[TERM_SQUARES];
    return expensive << 8 * EXPENSIVE | graded << 8 * GRADED | (hard || expensive) << 8 * HARD;
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void screen(const __grid_constant__ Screen screen) {
    constexpr int ALL = SUMS + 2 * MAXIMA;
    __shared__ double partial[PAIRS][ALL][WARPS + 1], merged[PAIRS][ALL];
    const u32 warp = threadIdx.x / 32, pair = threadIdx.x % 32 / SHARERS, sharer = threadIdx.x % SHARERS;

    // The places are evenly scattered. Every other block takes the mirror image, so transposing changes no vote.
    const u32 number = blockIdx.x / 2 + 1, first = number * 0xc13fa9a9u, second = number * 0x91e10da6u;
    const u32 matrix = __umulhi(number * 0x9e3779b9u, screen.matrices);
    const auto row = [&](const View& view, u32 place) {
        return min(__umulhi(place, view.rows) / PAIRS * PAIRS + pair, u32(view.rows) - 1);
    };
    const u32 of_a = row(screen.left, blockIdx.x % 2 ? second : first);
    const u32 of_b = row(screen.right, blockIdx.x % 2 ? first : second);
    Sampled<LEFT> a = {screen.left, of_a, screen.left.row_address(screen.left_matrix.offset(matrix), of_a)};
    Sampled<RIGHT> b = {screen.right, of_b, screen.right.row_address(screen.right_matrix.offset(matrix), of_b)};

    double sums[SUMS] = {};
    const i64 columns = screen.left.columns, step = screen.chunk_step * CHUNK;
    for (i64 column = warp * step; column < columns; column += WARPS * step) {
        a.read(column + sharer);
        const bool in_a = a.add_to(sums);
        b.read(column + sharer);
        const bool in_b = b.add_to(sums + PER_ROW);
        float terms = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const float term = a.magnitudes[i] * b.magnitudes[i];
            terms += term, squares = fmaf(term, term, squares);
        }
        const double unit = a.unit * b.unit;
        sums[TERMS] += terms * unit, sums[TERM_SQUARES] += squares * unit * unit;
        sums[SHARED_CHUNKS] += in_a && in_b ? 1.0 / SHARERS : 0, sums[CHUNKS] += 1.0 / SHARERS;
        sums[COLUMNS] += double(min(columns - column, i64(CHUNK))) / SHARERS;
    }

#pragma unroll
    for (int i = 0; i < ALL; ++i) {
        const int which = i - SUMS;
        const double value = i < SUMS
                                 ? sum_across<SHARERS>(sums[i % SUMS])
                                 : max_across<SHARERS>(which < MAXIMA ? a.maximum(which) : b.maximum(which - MAXIMA));
        if (sharer == 0) partial[pair][i][warp] = value;
    }
    __syncthreads();
    if (threadIdx.x < PAIRS * ALL) {
        const u32 own = threadIdx.x / ALL, i = threadIdx.x % ALL;
        double value = partial[own][i][0];
#pragma unroll
        for (int w = 1; w < WARPS; ++w) value = i < SUMS ? value + partial[own][i][w] : fmax(value, partial[own][i][w]);
        merged[own][i] = value;
    }
    __syncthreads();
    if (warp > 0) return;
    const u32 votes = sum_across<PAIRS>(vote(screen, merged[threadIdx.x % PAIRS])), hard = votes >> 8 * HARD;
    if (threadIdx.x == 0) screen.votes[blockIdx.x] = votes | hard % PAIRS << 8 * STRAY;
}
