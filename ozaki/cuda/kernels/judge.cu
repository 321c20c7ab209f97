// Judge: the first level of a ladder of budgets that two summaries prove. Twin: planning/verdict.py.
// One warp runs it, a lane to a level.
#include "rows.cuh"

enum Accuracy { ENTRYWISE, NORMWISE, BITS };
constexpr int RUNGS = 8;
constexpr double NORM_EXCESS = 1.0625;

struct Rung {
    double left, right, least_span;
};

struct Verdict {
    i64 level;
    double used, summaries[2][FIGURES];
};

struct Judge {
    const Summary *left, *right;
    i64* verdict;
    Verdict* mailbox;  // in the host's memory
    i64 accuracy, count;
    double margins[2];
    Rung rungs[RUNGS];
};

// The largest size and weight of a row.
__device__ __forceinline__ double2 figures(i64 accuracy, const Summary& side, double margin) {
    if (accuracy == BITS) return make_double2(side.norm + margin, side.norm + margin);
    if (accuracy == NORMWISE) return make_double2(NORM_EXCESS, fmax(NORM_EXCESS * side.total_per_norm, margin * NORM_EXCESS));
    return make_double2(side.norm_per_mean, fmax(side.total_per_mean, margin * side.norm_per_mean));
}

extern "C" __global__ __launch_bounds__(32) void judge(const __grid_constant__ Judge judge) {
    const int lane = threadIdx.x;
    const Summary left = *judge.left, right = *judge.right;
    if (lane < 2 * FIGURES) {
        const double* source = reinterpret_cast<const double*>(lane < FIGURES ? judge.left : judge.right);
        judge.mailbox->summaries[lane / FIGURES][lane % FIGURES] = source[lane % FIGURES];
    }

    const double2 a = figures(judge.accuracy, left, judge.margins[0]), b = figures(judge.accuracy, right, judge.margins[1]);
    const double kept = judge.accuracy == ENTRYWISE ? 1 - left.deviation_per_mean * right.deviation_per_mean : 1;
    const Rung& rung = judge.rungs[lane % RUNGS];
    const double used = (rung.left * a.x * b.y + rung.right * b.x * a.y) / kept;
    const bool usable = kept > 1.0 / (1 << 20) && !left.nonfinite && !right.nonfinite;
    const u32 proved = __ballot_sync(~0u, usable && lane < judge.count && used <= 1);
    if (lane != (proved ? __ffs(proved) - 1 : 0)) return;
    const bool settled = proved && fmin(left.span, right.span) > rung.least_span;
    *judge.verdict = judge.mailbox->level = settled ? lane : -1;
    judge.mailbox->used = settled ? used : 0;
}
