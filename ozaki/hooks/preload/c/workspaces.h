// Gives the least workspaces that the reference LAPACK accepts. A call with less is illegal, and is passed on.
// For the SVDs its documentation asks for more than its own query may answer, so these follow its checks instead.
#pragma once
#include "call.h"

static inline word least_length(word n, word length) { return n > 1 ? length : 1; }

static inline bool suffices_for_syevd(bool is_complex, bool vectors, word n, word lwork, word lrwork, word liwork) {
    if (liwork < least_length(n, vectors ? 3 + 5 * n : 1)) return false;
    if (!is_complex) return lwork >= least_length(n, vectors ? 1 + 6 * n + 2 * n * n : 2 * n + 1);
    return lwork >= least_length(n, vectors ? 2 * n + n * n : n + 1) &&
           lrwork >= least_length(n, vectors ? 1 + 5 * n + 2 * n * n : n);
}

static inline bool suffices_for_syevr(bool is_complex, word n, word lwork, word lrwork, word liwork) {
    return lwork >= least_length(n, is_complex ? 2 * n : 26 * n) && liwork >= least_length(n, 10 * n) &&
           (!is_complex || lrwork >= least_length(n, 24 * n));
}

// A matrix that is long enough is first reduced by QR, which changes what the routine needs.
static inline word least_for_gesdd(bool is_complex, word job, word m, word n) {
    const word k = smaller(m, n), length = larger(m, n), square = k * k;
    if (!k) return 1;
    const bool is_long = length >= (is_complex ? k * 17 / 9 : k * 11 / 6);
    const word bidiagonal = is_complex ? 0 : job == NO_VECTORS ? 7 * k : 3 * square + 4 * k;
    const word overwriting = job == OVERWRITES ? square : 0;
    if (!is_long) return is_complex ? 2 * k + length + overwriting : 3 * k + larger(length, overwriting + bidiagonal);
    if (job == NO_VECTORS) return is_complex ? 3 * k : bidiagonal + k;
    return square + larger(3 * k + bidiagonal + overwriting, job == ALL ? k + length : 0);
}

static inline word least_for_gesvd(bool is_complex, word job_u, word job_v, word m, word n) {
    const word k = smaller(m, n), length = larger(m, n);
    if (!k) return 1;
    const bool needs_only_triangle = length >= k * 8 / 5 && (m >= n ? job_u : job_v) == NO_VECTORS;
    if (is_complex) return needs_only_triangle ? 3 * k : 2 * k + length;
    return needs_only_triangle ? 5 * k : larger(3 * k + length, 5 * k);
}
