// LU with partial pivoting of a strip of a panel's columns. Its reference is LAPACK.
//
// `factor` keeps the strip in registers throughout, and a thread holds one row. No row moves: each only keeps track of
// the position that the swaps would give it. `finish` then moves the rows of the whole panel, and solves for U's.
//
// All blocks of `factor` run at once. At each column every block offers its best row, and waits for the others' offers:
//   if the blocks form one cluster, each writes its offer into the shared memory of all;
//   otherwise each posts it in global memory, and its first warp waits for all the bids, then for the winner's row.
//   Each word posted carries its column's tag, so no fence is needed.
// Odd and even columns use different memory. A block makes its next offer only after all its threads have read the
// last winner's, so nobody gets two columns ahead. Both ways give the same bits.
//
// Macros: THREADS, the most in a block; WIDTH, the most columns; MOST_BLOCKS, at most 256; CLUSTER, the most blocks in
// a cluster on Hopper, or 0 for none.
#include "scalars.cuh"

#define HAS_CLUSTERS (CLUSTER && __CUDA_ARCH__ == 900)
#if HAS_CLUSTERS
#include "hopper.cuh"
#endif

constexpr int WARPS = THREADS / 32, FEWEST_WARPS = 4, FINISHING_WARPS = 8;
// A thread has the registers to read so many of a row's entries at once, or so many posted pairs of words.
constexpr int RUN = THREADS < 1024 ? 8 : 4, PEEKS = THREADS < 1024 ? 8 : 2;
constexpr u32 TAG_BITS = 19, LAST = (1 << TAG_BITS) - 1;  // LAST is above every position and column.

// A row's bid to be the pivot. The greatest magnitude wins, and then the earliest position. Zeros stand for no row.
struct alignas(16) Bid {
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

    // Returns the lane that has the best bid, or the first lane if none has a row. The high words nearly always decide.
    __device__ __forceinline__ int best_lane() const {
        u32 leaders = __ballot_sync(~0u, high == __reduce_max_sync(~0u, high));
        if (leaders & (leaders - 1)) leaders = __ballot_sync(~0u, rank == best_in_warp().rank);
        return __ffs(leaders) - 1;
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

// A row's entries from the current column on, and the first of them as a divisor.
struct alignas(16) Row {
    Divisor divisor;
    alignas(16) ELEMENT entries[WIDTH];
};
constexpr int PAIRS = sizeof(Row) / sizeof(uint2);

struct Offer {
    Bid bid;
    union {
        Row row;
        uint2 pairs[PAIRS];
    };
};

struct Box {
    ulonglong2 bids[MOST_BLOCKS], rows[MOST_BLOCKS][PAIRS];
};

// `factor` leaves this for `finish`. Rows count from the strip's first.
struct Outcome {
    int sources[WIDTH];  // Row i is to get what this row holds.
    int targets[WIDTH];  // What row i holds is to go to this row below the triangles, or else this is -1.
    alignas(16) ELEMENT triangles[WIDTH][WIDTH];  // These are the strip's columns of L and U, down to its last pivot.
};

struct Scratch {
    Box boxes[2];  // They must be zero before the first strip.
    Outcome outcome;
};

struct Strip {
    Matrix panel;            // It starts at its diagonal.
    i64 first;               // This is the panel's first row and column in the whole matrix.
    i64 start, width;        // These say which of the panel's columns the strip has. Only the last may be narrow.
    int *pivots, *failures;  // Each has an entry for every column of the whole matrix.
    Scratch* scratch;

    __device__ __forceinline__ ELEMENT& operator()(int row, int column) const {
        return panel(int(start) + row, int(start) + column);
    }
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

// A warp waits for `count` pairs of words, which is at most MOST. Each lane reads every 32nd again and again, and calls
// `take` with the index and the words whenever it finds the tag.
template <int MOST, class Take>
__device__ __forceinline__ void collect(const ulonglong2* source, u32 count, u32 tag, Take take) {
    for (bool complete = false; !__all_sync(~0u, complete);) {
        complete = true;
#pragma unroll
        for (u32 turn = 0; turn < MOST; turn += 32 * PEEKS) {
            ulonglong2 found[PEEKS];
#pragma unroll
            for (u32 i = 0, at = turn + threadIdx.x; i < PEEKS && turn + 32 * i < MOST; ++i, at += 32)
                found[i] = at < count ? peek(source + at) : ulonglong2{};
#pragma unroll
            for (u32 i = 0, at = turn + threadIdx.x; i < PEEKS && turn + 32 * i < MOST; ++i, at += 32) {
                if (has_tag(found[i], tag))
                    take(at, found[i]);
                else
                    complete &= at >= count;
            }
        }
    }
}

// The whole block calls this with its offer, whose bid has been posted already, and gets the winning one.
__device__ __forceinline__ const Offer& auction_in_memory(const Offer& offer, Box& box, u32 tag) {
    __shared__ Offer winner;
    if (const u32 at = blockDim.x - 1 - threadIdx.x; at < PAIRS) {
        const uint2 pair = offer.pairs[at];
        post(box.rows[blockIdx.x] + at, {u64(pair.x) << 32 | tag, u64(pair.y) << 32 | tag});
    }
    if (threadIdx.x < 32) {
        ulonglong2 best = {};
        collect<MOST_BLOCKS>(box.bids, gridDim.x, tag, [&](u32, ulonglong2 bid) {
            if (bid.x > best.x || (bid.x == best.x && bid.y > best.y)) best = bid;
        });
        const Bid bid = Bid::unpacked(best).best_in_warp();
        if (!threadIdx.x) winner.bid = bid;
        collect<PAIRS>(box.rows[bid.block()], PAIRS, tag,
                       [&](u32 at, ulonglong2 pair) { winner.pairs[at] = {u32(pair.x >> 32), u32(pair.y >> 32)}; });
    }
    __syncthreads();
    return winner;
}

#if HAS_CLUSTERS
// The offers of a cluster's blocks, with a barrier that counts their bytes as they arrive.
struct Inbox {
    Offer offers[CLUSTER];
    u64 barrier;
};

// The whole block calls this with its offer, of which the last `unused` entries are not sent, and gets the winning one.
__device__ __forceinline__ const Offer& auction_in_cluster(const Offer& offer, u32 unused, Inbox& inbox, u32 phase) {
    const u32 lane = threadIdx.x % 32, pieces = ceil_div(sizeof(Offer) - unused * sizeof(ELEMENT), 16);
    const u32 barrier = __cvta_generic_to_shared(&inbox.barrier);
    const u32 own = __cvta_generic_to_shared(inbox.offers + blockIdx.x);
#pragma unroll
    for (u32 turn = 0; turn < sizeof(Offer) / 16; turn += 32) {
        if (turn >= pieces) break;
        const uint4 piece = reinterpret_cast<const uint4*>(&offer)[min(turn + lane, pieces - 1)];
#pragma unroll
        for (u32 i = 0, block = threadIdx.x / 32; i * FEWEST_WARPS < CLUSTER; ++i, block += blockDim.x / 32)
            if (turn + lane < pieces && block < gridDim.x) store_at(own + 16 * (turn + lane), piece, barrier, block);
    }
    if (!threadIdx.x) barrier_arrive_expecting(barrier, 16 * pieces * gridDim.x);
    barrier_wait_for_cluster(barrier, phase % 2);
    return inbox.offers[(lane < gridDim.x ? inbox.offers[lane].bid : Bid{}).best_lane()];
}
#endif

extern "C" __global__ __launch_bounds__(THREADS, 1) void factor(const __grid_constant__ Strip strip) {
    __shared__ Bid warp_bids[WARPS];
    __shared__ ELEMENT warp_pivots[WARPS];
    __shared__ Offer offer;
    Outcome& outcome = strip.scratch->outcome;
    const int width = strip.width, first = strip.first + strip.start;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row = blockIdx.x * blockDim.x + threadIdx.x;
    int position = row < strip.panel.rows - strip.start ? row : -1;  // The row is in play until the columns pass this.
    ELEMENT x[WIDTH];  // These are the row's entries from the current column on.
#if HAS_CLUSTERS
    __shared__ Inbox inboxes[2];
    const bool is_cluster = cluster_size() > 1;
    if (is_cluster) {
        if (threadIdx.x < 2) barrier_init(__cvta_generic_to_shared(&inboxes[threadIdx.x].barrier), 1);
        announce_barriers();
    }
#else
    constexpr bool is_cluster = false;
#endif
    const bool uses_box = !is_cluster && gridDim.x > 1;
    char* entry = reinterpret_cast<char*>(&strip(row, 0));
#pragma unroll
    for (int j = 0; j < WIDTH; ++j)
        x[j] = position >= 0 && j < width ? *reinterpret_cast<ELEMENT*>(entry + j * strip.panel.across) : number(0);
#if HAS_CLUSTERS
    if (is_cluster) await_barriers();
#endif

#pragma unroll 1
    for (int column = 0; column < width; ++column, entry += strip.panel.across) {
        const Bid own = position >= column ? Bid::of(magnitude(x[0]), position) : Bid{};
        const bool leads_warp = lane == own.best_lane();
        if (leads_warp) warp_bids[warp] = own, warp_pivots[warp] = x[0];
        __syncthreads();

        const u32 tag = first + column + 1;
        const int best_warp = (lane < blockDim.x / 32 ? warp_bids[lane] : Bid{}).best_lane();
        if (warp == best_warp && leads_warp) {
            if (uses_box) post(strip.scratch->boxes[tag % 2].bids + blockIdx.x, own.packed(tag));
            offer.bid = own;
#pragma unroll
            for (int j = 0; j < WIDTH; ++j) {
                if (j % RUN == 0 && column + j >= width) break;
                offer.row.entries[j] = x[j];
            }
        }
        // Another warp makes the divisor meanwhile.
        if (warp == !best_warp && !lane) offer.row.divisor = Divisor::of(warp_pivots[best_warp]);
        __syncthreads();

        const Offer* winner = &offer;
#if HAS_CLUSTERS
        if (is_cluster) winner = &auction_in_cluster(offer, WIDTH - width + column, inboxes[column % 2], column / 2);
#endif
        if (uses_box) winner = &auction_in_memory(offer, strip.scratch->boxes[tag % 2], tag);

        const Bid best = winner->bid;
        const ELEMENT* const pivot = winner->row.entries;
        const bool singular = !(best.high | best.low);
        const ELEMENT quotient = winner->row.divisor.divide(x[0]), multiplier = singular ? x[0] : quotient;
        position = position == best.position() ? column : position == column ? best.position() : position;
        if (position > column) *reinterpret_cast<ELEMENT*>(entry) = multiplier;
        if (row < width - column) outcome.triangles[column + row][column] = pivot[row];
        if (row == WIDTH) strip.pivots[tag - 1] = first + best.position() + 1, strip.failures[tag - 1] = singular;
#pragma unroll
        for (int j = 1; j < WIDTH; ++j) {
            if (j % RUN == 0 && column + j >= width) break;
            x[j - 1] = less_product(x[j], multiplier, pivot[j]);
        }
    }

    // A pivot's row has left its part of L where it lay, which `finish` overwrites while it still needs L.
    if (row < width) outcome.targets[row] = position < width ? -1 : position;
    if (0 <= position && position < width) {
        outcome.sources[position] = row;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) x[j] = j < position ? strip(row, j) : number(0);
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
            if (j < position) outcome.triangles[j][position] = x[j];
    }
}

// A warp takes a column of the panel. It moves the column's rows, and to the right of the strip it solves with L.
extern "C" __global__ __launch_bounds__(32 * FINISHING_WARPS) void finish(const __grid_constant__ Strip strip) {
    constexpr u32 SLOTS = (WIDTH + 31) / 32, PIECES = sizeof(Outcome::triangles) / 16;
    __shared__ __align__(16) ELEMENT lower[WIDTH][WIDTH];
    const Outcome& outcome = strip.scratch->outcome;
    const int width = strip.width, lane = threadIdx.x % 32;
    const int leftmost = blockIdx.x * FINISHING_WARPS - strip.start, column = leftmost + threadIdx.x / 32;
    const bool exists = strip.start + column < strip.panel.columns, is_in_strip = 0 <= column && column < width;

    int targets[SLOTS];
    ELEMENT x[SLOTS], displaced[SLOTS];
#pragma unroll
    for (int slot = 0, row = lane; slot < SLOTS; ++slot, row += 32) {
        const bool moves = exists && row < width;
        targets[slot] = moves ? outcome.targets[row] : -1;
        displaced[slot] = moves ? strip(row, column) : number(0);
        x[slot] = number(0);
        if (moves) x[slot] = is_in_strip ? outcome.triangles[column][row] : strip(outcome.sources[row], column);
    }
    if (leftmost + FINISHING_WARPS > width) {
#pragma unroll
        for (u32 turn = 0; turn < PIECES; turn += 32 * FINISHING_WARPS)
            if (const u32 at = turn + threadIdx.x; at < PIECES)
                reinterpret_cast<uint4*>(lower)[at] = reinterpret_cast<const uint4*>(outcome.triangles)[at];
    }
    __syncthreads();

    if (exists && column >= width) {
        const Divisor one = Divisor::of(number(1));  // Dividing by it gives zeros the signs that substitute.cu gives.
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
#pragma unroll 8
            for (int j = 32 * slot; j < min(WIDTH, 32 * slot + 32); ++j) {
                ELEMENT solved = one.divide(x[slot]);
#pragma unroll
                for (Real& part : solved.part) part = __shfl_sync(~0u, part, j);
#pragma unroll
                for (int later = slot, row = 32 * slot + lane; later < SLOTS; ++later, row += 32) {
                    const ELEMENT updated = less_product(x[later], lower[j][row % WIDTH], solved);
                    x[later] = row > j ? updated : row == j ? solved : x[later];
                }
            }
        }
    }
#pragma unroll
    for (int slot = 0, row = lane; slot < SLOTS; ++slot, row += 32) {
        if (exists && row < width) strip(row, column) = x[slot];
        if (targets[slot] >= 0) strip(targets[slot], column) = displaced[slot];
    }
}
