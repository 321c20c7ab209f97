// SelectPrecision finds the first level of a ladder of budgets that the two factors' summaries prove. It also gives
// the host what that needs to plan further if there is none. The reference is cpu/selection.py.
#pragma once
#include "gate.cuh"
#include "rows.cuh"
#include "warp.cuh"

enum Accuracy { ENTRYWISE, NORMWISE, BITS };
constexpr int RUNGS = 8;
// So many rows and slabs of each factor are sampled, with a thread for each row.
constexpr int SAMPLED_ROWS = 256, SAMPLED_SLABS = 16, SELECTING_THREADS = 2 * SAMPLED_ROWS;
constexpr i64 UNSETTLED = -1, HOPELESS = -2;
constexpr double NORM_EXCESS = 1.0625;

// Holds the coefficients with which one budget is tested. planning/selection.py has the test.
struct Rung {
    double left, right, least_span;
};

// This is what the host reads from the mailbox. planning/selection.py explains the fields. The host takes it as soon as
// every word has arrived, so each must be written exactly once.
struct Selection {
    i64 level;
    double used, summaries[2][FIGURES], fill, spreads[2];
    i64 graded;
};

// Says where the selection goes.
struct Outbox {
    i64* selection;
    Selection* mailbox;  // It lies in the host's memory, and is null if the host does not wait.

    // Stores the level for the gates of later kernels, and for the host.
    __device__ __forceinline__ void post(i64 level) const {
        *selection = level;
        if (mailbox) mailbox->level = level;
    }

    // Posts a whole selection, which says only that the product is hopeless. One warp calls it.
    __device__ __forceinline__ void give_up() const {
        if (threadIdx.x == 0) post(HOPELESS);
        else if (mailbox && threadIdx.x < sizeof(Selection) / 8) reinterpret_cast<i64*>(mailbox)[threadIdx.x] = 0;
        __threadfence_system();  // The host should not have to wait for the end of the kernel.
    }
};
static_assert(sizeof(Selection) <= 32 * 8);

// Locates one factor's summary and table.
struct MeasuredSide {
    const double* summary;
    Table rows;
    i64 matrices;

    // These return one of SAMPLED_ROWS evenly spaced rows, and the occupancy of one of SAMPLED_SLABS such slabs.
    __device__ __forceinline__ const Row& row(u32 index) const {
        return rows.first[(2 * index + 1) * matrices * rows.pitch / (2 * SAMPLED_ROWS)];
    }
    __device__ __forceinline__ u64 occupancy(u32 index) const {
        return __ldcg(rows.slabs + (2 * index + 1) * matrices * ceil_div(rows.pitch, SLAB) / (2 * SAMPLED_SLABS));
    }
};

struct SelectPrecision {
    MeasuredSide sides[2];
    Votes votes;
    Outbox outbox;
    i64 occupancy_bits, accuracy, count;
    double margins[2];
    Rung rungs[RUNGS];
};

// Returns the largest size and the largest weight of a factor's rows, as planning/proof.py defines them.
__device__ __forceinline__ double2 figures(i64 accuracy, const Summary& side, double margin) {
    if (accuracy == BITS) return make_double2(side.norm + margin, side.norm + margin);
    if (accuracy == NORMWISE)
        return make_double2(NORM_EXCESS, fmax(NORM_EXCESS * side.total_per_norm, margin * NORM_EXCESS));
    return make_double2(side.norm_per_mean, fmax(side.total_per_mean, margin * side.norm_per_mean));
}

// Tests every level of the ladder, and posts the first that is proved. One warp calls it, with a lane for each level.
__device__ __forceinline__ void climb(const SelectPrecision& selector, const Summary& left, const Summary& right) {
    const int lane = threadIdx.x;
    const double2 a = figures(selector.accuracy, left, selector.margins[0]),
                  b = figures(selector.accuracy, right, selector.margins[1]);
    const double kept = selector.accuracy == ENTRYWISE ? 1 - left.deviation_per_mean * right.deviation_per_mean : 1;
    const Rung& rung = selector.rungs[lane % RUNGS];
    const double used = (rung.left * a.x * b.y + rung.right * b.x * a.y) / kept;
    const bool usable = kept > 1.0 / (1 << 20) && !left.nonfinite && !right.nonfinite;
    const u32 proved = __ballot_sync(~0u, usable && lane < selector.count && used <= 1);
    if (lane != (proved ? __ffs(proved) - 1 : 0)) return;
    const bool settled = proved && fmin(left.span, right.span) > rung.least_span;
    selector.outbox.post(settled ? lane : UNSETTLED);
    if (selector.outbox.mailbox) selector.outbox.mailbox->used = settled ? used : 0;
}

// Makes the selection, and fills in any mailbox. The whole block calls it. Other blocks of its launch may have written
// what it reads, so its loads go past L1.
__device__ __forceinline__ void make_selection(const SelectPrecision& selector) {
    enum { BITS_SET, NONZERO_ROWS, SQUARES, COUNTS };
    __shared__ double summaries[2][FIGURES];
    __shared__ u32 partial[2][COUNTS][SAMPLED_ROWS / 32];
    const u32 side = threadIdx.x / SAMPLED_ROWS, own = threadIdx.x % SAMPLED_ROWS;
    const Row& row = selector.sides[side].row(own);
    const float mean = __ldcg(&row.mean), deviation = __ldcg(&row.deviation);
    const u64 bits =
        selector.sides[0].occupancy(own / SAMPLED_SLABS) & selector.sides[1].occupancy(own % SAMPLED_SLABS);
    if (own < FIGURES) summaries[side][own] = __ldcg(selector.sides[side].summary + own);
    const u32 ratio = mean > 0 ? u32(fminf(deviation / mean, 4) * 64) : 0;
    const u32 counts[COUNTS] = {warp_sum(__popcll(bits)), warp_sum(mean > 0), warp_sum(ratio * ratio)};
#pragma unroll
    for (int i = 0; i < COUNTS; ++i)
        if (own % 32 == 0) partial[side][i][own / 32] = counts[i];
    __syncthreads();

    if (threadIdx.x < 32)
        climb(selector, *reinterpret_cast<Summary*>(summaries[0]), *reinterpret_cast<Summary*>(summaries[1]));
    Selection* const mailbox = selector.outbox.mailbox;
    if (!mailbox || own / 32 != 1) return;
    if (own % 32 < FIGURES) mailbox->summaries[side][own % 32] = summaries[side][own % 32];
    const auto total = [&](int i) {
        return double(warp_sum(own % 32 < SAMPLED_ROWS / 32 ? partial[side][i][own % 32] : 0));
    };
    const double bits_set = total(BITS_SET), rows = total(NONZERO_ROWS), squares = total(SQUARES);
    const bool graded = selector.votes.graded();
    if (own % 32) return;
    mailbox->spreads[side] = sqrt(squares / fmax(rows, 1.0)) / 64;
    if (side == 0) mailbox->fill = bits_set / (SAMPLED_ROWS * selector.occupancy_bits), mailbox->graded = graded;
}
