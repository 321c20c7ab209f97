// Screen estimates the precision that a sample of entries would need, and votes on each. It can only send a product
// to native and proves nothing, so nothing here need be a bound. The reference is cpu/screen.py.
//
// A block takes four adjacent rows of each factor, in pairs. Eight lanes share a pair, and the warps take
// turns at the chunks. A hopeless product waits for this kernel, so it is written for latency: both factors' loads
// are in flight together, and each lane keeps only one of a row's sums.
//
// The macros LEFT and RIGHT are the factors' types. FLAT says whether k is a single axis of both, and STRUCTURED
// whether either is read from one triangle.
#include "gate.cuh"
#include "rows.cuh"
#include "warp.cuh"

constexpr int PAIRS = VOTERS, SHARERS = 32 / PAIRS, OWNED = CHUNK / SHARERS;
// Complex loads need so many registers that only half as many warps fit.
constexpr int WARPS = LEFT::PARTS + RIGHT::PARTS > 2 ? 8 : 16;

// Holds the most that an entry may need, by each way of proving it, for emulation to win. See planning/screening.py.
struct Reach {
    double moments, magnitudes, spans;
};

struct Screen {
    View left, right;
    Axes left_matrix, right_matrix;
    Vote* votes;
    i64 matrices, chunk_step;
    double hard_from;
    Reach reaches[FILLS];
};

// These index what is found along k for each row. The last two are maxima: the most bits after a leading one, and
// minus the least exponent.
enum { TOTAL, SQUARES, CLIPPED, CLIPPED_SQUARES, OWN_CHUNKS, BLOCK_CHUNKS, DIGITS, SMALLNESS };
// These index the sums that belong to a pair of rows.
enum { TERMS, TERM_SQUARES, SHARED_CHUNKS, CHUNKS, COLUMNS };

// Holds the figures of a pair. Each of its lanes gathers those whose index is the lane's number among them.
struct Findings {
    double rows[2][SHARERS], pair[SHARERS];
};

// Returns the value whose place in the list is the lane's number among those that share its pair, or else 0.
template <class... Values> __device__ __forceinline__ float own_of(Values... values) {
    float own = 0;
    u32 place = 0;
    ((own = threadIdx.x % SHARERS == place++ ? float(values) : own), ...);
    return own;
}

// Holds one lane's part of a row. A chunk is summed in floats, in units of its largest entry's power of two.
template <class Element> struct Sampled {
    const View& view;
    u32 row;
    const char* start;
    Element values[OWNED];
    float magnitudes[OWNED];
    double unit, sum = 0;
    u32 high_bits = 0, low_bits = 0, least_word = ~0u;

    // Reads this lane's columns of a chunk, starting with column `first`.
    __device__ __forceinline__ void read(u32 first) {
        const i64 stride = view.column_axes.stride[0];
        const int remaining = int(view.columns) - int(first);
        const char* flat = start + first * stride;
#pragma unroll
        for (int i = 0; i < OWNED; ++i, flat += SHARERS * stride) {
            const u32 column = first + i * SHARERS;
            const char* address = FLAT ? flat : start + view.column_axes.offset(column);
            values[i] = i * SHARERS >= remaining       ? Element{}
                        : STRUCTURED && view.structure ? view.entry<Element>(row, column)
                                                       : *reinterpret_cast<const Element*>(address);
        }
    }

    // Adds the chunk that was read to the lane's sum. Returns whether any of the block's rows has a nonzero in it.
    __device__ __forceinline__ bool add_chunk() {
        constexpr int ONE = 127 << 20;  // This is a float's exponent bias, in the place of a double's exponent.
        int words[OWNED][Element::PARTS];  // These are the parts' high words, without their signs.
        int top = ONE, nonzeros = 0;
#pragma unroll
        for (int i = 0; i < OWNED * Element::PARTS; ++i) {
            const double part = values[i / Element::PARTS].part[i % Element::PARTS];
            const int word = words[i / Element::PARTS][i % Element::PARTS] = __double2hiint(part) & 0x7fffffff;
            top = max(top, word), least_word = min(least_word, u32(word) - 1);
            high_bits |= word, low_bits |= __double2loint(part);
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
        nonzeros = sum_across<SHARERS>(nonzeros), total = sum_across<SHARERS>(total);
        const float clip = __fdividef(1.625f * total, max(nonzeros, 1));
#pragma unroll
        for (const float x : magnitudes)
            clipped += fminf(x, clip), clipped_squares = fmaf(fminf(x, clip), fminf(x, clip), clipped_squares);
        const bool any = __any_sync(~0u, nonzeros);
        const float own = own_of(total, sum_across<SHARERS>(squares), sum_across<SHARERS>(clipped),
                                 sum_across<SHARERS>(clipped_squares), nonzeros > 0, any);
        const u32 index = threadIdx.x % SHARERS;
        sum += own * (index < OWN_CHUNKS ? unit : 1) * (index == SQUARES || index == CLIPPED_SQUARES ? unit : 1);
        return any;
    }

    // Returns the lane's figure of the row, over all the chunks that its warp has read.
    __device__ __forceinline__ double figure() const {
        const int digits = max_across<SHARERS>(53 - __ffsll(u64(high_bits | 1 << 20) << 32 | low_bits));
        const int smallness = max_across<SHARERS>(1023 - int(min(least_word, 0x7ffffffeu) + 1 >> 20));
        const u32 index = threadIdx.x % SHARERS;
        return index == DIGITS ? digits : index == SMALLNESS ? smallness : sum;
    }
};

// Returns the block's vote. One warp calls it, with a lane for each pair and fill.
__device__ __forceinline__ Vote vote(const Screen& screen, const Findings& found, int fill) {
    const double k = found.pair[COLUMNS], inverse_root = rsqrt(k);
    double norm[2], weight[2], mean[2], deviation[2], span[2];
    bool blocked[2];  // A row is blocked if its neighbours have their zeros in the same chunks.
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        const double* row = found.rows[side];
        norm[side] = sqrt(row[SQUARES]), weight[side] = fmax(row[TOTAL] * inverse_root, norm[side] / 2);
        mean[side] = row[CLIPPED] * inverse_root;
        deviation[side] = sqrt(fmax(row[CLIPPED_SQUARES] - mean[side] * mean[side], 0.0));
        span[side] = ldexp(norm[side], int(row[DIGITS] + row[SMALLNESS]));
        blocked[side] = row[BLOCK_CHUNKS] <= 1.5 * row[OWN_CHUNKS];
    }
    const u32 chunks = found.pair[CHUNKS];
    const u32 shared = blocked[0] ? (blocked[1] ? found.pair[SHARED_CHUNKS] : found.rows[0][BLOCK_CHUNKS])
                                  : (blocked[1] ? found.rows[1][BLOCK_CHUNKS] : chunks);
    const u32 occupied = shared ? OCCUPIED_STEPS * min(shared + 2, chunks) / chunks : 0;
    int own_fill = 0;
#pragma unroll
    for (int i = 1; i < FILLS; ++i) own_fill += 16 * (shared + 2) <= SIXTEENTHS[i] * chunks;

    const Reach& reach = screen.reaches[max(fill, own_fill)];
    const double error = norm[0] * weight[1] + norm[1] * weight[0], terms = found.pair[TERMS];
    const bool expensive =
        isfinite(error) &&
        error > reach.moments * fmax(mean[0] * mean[1] - 1.1 * (deviation[0] * deviation[1]), 0.0) &&
        error > reach.magnitudes * terms && span[0] * span[1] > reach.spans;
    const bool needs_much = error > screen.hard_from * terms;
    const bool graded = needs_much && 16 * terms * terms > k * found.pair[TERM_SQUARES];
    const u32 own = graded << 8 * GRADED | (needs_much || expensive) << 8 * HARD | occupied << 8 * OCCUPIED;
    const u32 counts = warp_sum(fill == 0 ? own : 0), hard = counts >> 8 * HARD & 255;
    return {counts | hard % PAIRS << 8 * STRAY, warp_sum(u32(expensive) << 4 * fill)};
}

extern "C" __global__ __launch_bounds__(32 * WARPS, 1) void screen(const __grid_constant__ Screen screen) {
    admit_next_kernel();  // Measuring starts beside the sample, so data that passes hardly waits for it.
    __shared__ double partial[WARPS][3][32];
    __shared__ Findings findings[PAIRS];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, pair = lane / SHARERS, sharer = lane % SHARERS;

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

    double sum = 0;
    const i64 columns = screen.left.columns, step = screen.chunk_step * CHUNK;
#pragma unroll 1
    for (i64 column = warp * step; column < columns; column += WARPS * step) {
        a.read(column + sharer), b.read(column + sharer);
        const bool in_a = a.add_chunk(), in_b = b.add_chunk();
        float terms = 0, squares = 0;
#pragma unroll
        for (int i = 0; i < OWNED; ++i) {
            const float term = a.magnitudes[i] * b.magnitudes[i];
            terms += term, squares = fmaf(term, term, squares);
        }
        const float own = own_of(sum_across<SHARERS>(terms), sum_across<SHARERS>(squares), in_a && in_b, 1,
                                 int(min(columns - column, i64(CHUNK))));
        const double unit = a.unit * b.unit;
        sum += own * (sharer <= TERM_SQUARES ? unit : 1) * (sharer == TERM_SQUARES ? unit : 1);
    }
    partial[warp][0][lane] = a.figure(), partial[warp][1][lane] = b.figure(), partial[warp][2][lane] = sum;
    __syncthreads();

    // The first two warps merge the rows' figures, and the third the pairs'.
    if (warp < 3) {
        double total = 0, largest = partial[0][warp][lane];
#pragma unroll
        for (const auto& each : partial) total += each[warp][lane], largest = fmax(largest, each[warp][lane]);
        if (warp < 2) findings[pair].rows[warp][sharer] = sharer < DIGITS ? total : largest;
        else findings[pair].pair[sharer] = total;
    }
    __syncthreads();
    if (warp > 0) return;
    const Vote own = vote(screen, findings[lane % PAIRS], lane / PAIRS);
    if (lane == 0) screen.votes[blockIdx.x] = own;
}
