// LU with partial pivoting of a tall panel, which stays in registers throughout. Its reference is LAPACK.
//
// A thread holds one row. No row moves: each only keeps track of the position that the swaps would give it, and
// swaps.cu moves them afterwards. The launch is cooperative, so all blocks run at once.
//
// Who waits for whom, at each column:
//   every block posts a bid, and the row that it is for;
//   the first warp of every block waits for all the bids, and then for the winner's row.
// Each word posted carries its column's tag, so no fence is needed. There are two boxes, for odd and even columns: a
// block bids for the next column only after it has read this one's, so nobody gets two columns ahead.
//
// Macros: THREADS in a block; WIDTH, the most columns; MOST_BLOCKS, at most 256.
#include "scalars.cuh"

constexpr int WARPS = THREADS / 32, WORDS = WIDTH * sizeof(ELEMENT) / 4, RUN = 8;
constexpr u32 TAG_BITS = 19, LAST = (1 << TAG_BITS) - 1;  // LAST is above every position and column.

// A row's bid to be the pivot. The greatest magnitude wins, and then the earliest position. Zeros stand for no row.
struct Bid {
    u32 high, low, rank;

    static __device__ __forceinline__ Bid of(double magnitude, u32 position) {
        return {u32(__double2hiint(magnitude)) & ~0u >> 1, u32(__double2loint(magnitude)),
                (LAST - position) << 8 | blockIdx.x};
    }
    __device__ __forceinline__ int position() const { return LAST - (rank >> 8); }
    __device__ __forceinline__ u32 block() const { return rank & 255; }

    __device__ __forceinline__ Bid best_in_warp() const {
        const u32 top = __reduce_max_sync(~0u, high), next = __reduce_max_sync(~0u, high == top ? low : 0);
        return {top, next, __reduce_max_sync(~0u, high == top && low == next ? rank : 0)};
    }

    // Returns the 90 bits in two tagged words, which compare as the bids do.
    __device__ __forceinline__ ulonglong2 packed(u32 tag) const {
        return {(u64(high) << 14 | low >> 18) << TAG_BITS | tag, (u64(low) << 27 | rank) << TAG_BITS | tag};
    }
    static __device__ __forceinline__ Bid unpacked(ulonglong2 words) {
        const u64 first = words.x >> TAG_BITS, second = words.y >> TAG_BITS;
        return {u32(first >> 14), u32(first << 18 | second >> 27), u32(second) & ((1 << 27) - 1)};
    }
};

struct Box {
    ulonglong2 bids[MOST_BLOCKS];
    u64 rows[MOST_BLOCKS][WORDS];
};

struct Panel {
    Matrix a;
    i64 first;  // This is the panel's first row and column in the whole matrix.
    int *pivots, *failures;  // Each has an entry for every column of the whole matrix.
    Box* boxes;  // They must be zero before the first panel.
};

__device__ __forceinline__ void post(ulonglong2* target, ulonglong2 words) {
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(target), "l"(words.x), "l"(words.y) : "memory");
}
__device__ __forceinline__ ulonglong2 peek(const ulonglong2* source) {
    ulonglong2 words;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(source)
                 : "memory");
    return words;
}
__device__ __forceinline__ bool has_tag(ulonglong2 words, u32 tag) {
    return (u32(words.x) & LAST) == tag && (u32(words.y) & LAST) == tag;
}

// A warp waits for `count` pairs of words, of which each lane gets every 32nd. Any others count as zero.
template <int EACH>
__device__ __forceinline__ void collect(ulonglong2 (&own)[EACH], const void* source, u32 count, u32 tag) {
    for (bool complete = false; !__all_sync(~0u, complete);) {
#pragma unroll
        for (u32 i = 0, at = threadIdx.x; i < EACH; ++i, at += 32)
            own[i] = at < count ? peek(static_cast<const ulonglong2*>(source) + at) : ulonglong2{tag, tag};
        complete = true;
#pragma unroll
        for (const ulonglong2& words : own) complete &= has_tag(words, tag);
    }
}

union Row {
    ELEMENT entries[WIDTH];
    uint2 pairs[WORDS / 2];
};

// The first warp calls this. It returns the winning bid, and leaves its row in `pivot`.
__device__ __forceinline__ Bid auction(const Box& box, u32 tag, Row& pivot) {
    ulonglong2 bids[(MOST_BLOCKS + 31) / 32], pairs[(WORDS + 63) / 64], best = {};
    collect(bids, box.bids, gridDim.x, tag);
#pragma unroll
    for (const ulonglong2& bid : bids)
        if (bid.x > best.x || (bid.x == best.x && bid.y > best.y)) best = bid;
    const Bid winner = Bid::unpacked(best).best_in_warp();
    collect(pairs, box.rows[winner.block()], WORDS / 2, tag);
#pragma unroll
    for (u32 i = 0, at = threadIdx.x; i < (WORDS + 63) / 64; ++i, at += 32)
        if (at < WORDS / 2) pivot.pairs[at] = {u32(pairs[i].x >> 32), u32(pairs[i].y >> 32)};
    return winner;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void factor(const __grid_constant__ Panel panel) {
    __shared__ Bid warp_bids[WARPS], winner;
    __shared__ __align__(16) Row offer, pivot;
    const Matrix& a = panel.a;
    const int width = a.columns, lane = threadIdx.x % 32, row = blockIdx.x * THREADS + threadIdx.x;
    int position = row < a.rows ? row : -1;  // It becomes -1 once the row has been a pivot.
    ELEMENT x[WIDTH];                        // These are the row's entries from the current column on.
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) x[j] = position >= 0 && j < width ? a(row, j) : number(0);

#pragma unroll 1
    for (int column = 0; column < width; ++column) {
        const u32 tag = panel.first + column + 1;
        Box& box = panel.boxes[tag % 2];
        const Bid own = position >= 0 ? Bid::of(magnitude(x[0]), position) : Bid{}, of_warp = own.best_in_warp();
        if (!lane) warp_bids[threadIdx.x / 32] = of_warp;
        __syncthreads();

        const Bid of_block = warp_bids[lane % WARPS].best_in_warp();
        if (!threadIdx.x) post(box.bids + blockIdx.x, of_block.packed(tag));
        if (of_warp.rank && of_warp.rank == of_block.rank) {
#pragma unroll
            for (int j = 0; j < WIDTH; ++j)
                if (own.rank == of_block.rank) offer.entries[j] = x[j];
            __syncwarp();
            for (int at = lane; at < WORDS / 2; at += 32) {
                const uint2 pair = offer.pairs[at];
                post(reinterpret_cast<ulonglong2*>(box.rows[blockIdx.x]) + at,
                     {u64(pair.x) << 32 | tag, u64(pair.y) << 32 | tag});
            }
        }
        if (threadIdx.x < 32) {
            const Bid best = auction(box, tag, pivot);
            if (!lane) winner = best;
        }
        __syncthreads();

        const Bid best = winner;
        const bool singular = !(best.high | best.low);
        if (const u32 holder = __ballot_sync(~0u, own.rank == best.rank)) {
            for (int j = lane; column + j < width; j += 32)
                a(row - lane + __ffs(holder) - 1, column + j) = pivot.entries[j];
            if (!lane) panel.pivots[tag - 1] = panel.first + best.position() + 1, panel.failures[tag - 1] = singular;
        }
        position = own.rank == best.rank ? -1 : position == column ? best.position() : position;
        const ELEMENT multiplier = singular ? x[0] : Divisor::of(pivot.entries[0]).divide(x[0]);
        if (position >= 0) a(row, column) = multiplier;
#pragma unroll
        for (int j = 1; j < WIDTH; ++j) {
            if (j % RUN == 0 && column + j >= width) break;
            x[j - 1] = less_product(x[j], multiplier, pivot.entries[j]);
        }
    }
}
