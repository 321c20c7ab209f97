// Uses LAPACK only if there is one, and is linked to none. ozaki passes on each of these calls.
#include <stdint.h>
#include <stdio.h>

#pragma weak dgeqp3_
#pragma weak dgeqp3_64_
#pragma weak dsyevx_
#pragma weak dsygv_
void dgeqp3_(int *, int *, double *, int *, int *, double *, double *, int *, int *);
void dgeqp3_64_(int64_t *, int64_t *, double *, int64_t *, int64_t *, double *, double *, int64_t *, int64_t *);
void dsyevx_(char *, char *, char *, int *, double *, int *, double *, double *, int *, int *, double *, int *,
             double *, double *, int *, double *, int *, int *, int *, int *);
void dsygv_(int *, char *, char *, int *, double *, int *, double *, int *, double *, double *, int *, int *);

static int n = 2, one = 1, length = 100, info;
static double work[100], tau[2], w[2];

static void pivoted_qr(void) {
    double a[] = {1, 0, 3, 4};
    int pivots[2] = {0}, query = -1;
    dgeqp3_(&n, &n, a, &n, pivots, tau, work, &query, &info);
    dgeqp3_(&n, &n, a, &n, pivots, tau, work, &(int){(int)work[0]}, &info);
    printf("%d: %d %.3f\n", info, pivots[0], a[0]);
}

static void pivoted_qr_with_long_integers(void) {
    double a[] = {1, 0, 3, 4};
    int64_t order = 2, pivots[2] = {0}, status = -1;
    dgeqp3_64_(&order, &order, a, &order, pivots, tau, work, &(int64_t){100}, &status);
    printf("%ld: %ld %.3f\n", (long)status, (long)pivots[0], a[0]);
}

static void eigenvalues_in_a_range(void) {
    double a[] = {2, 1, 1, 2}, z[4], low = 2, high = 4, tolerance = 0;
    int found, integers[10], failures[2];
    dsyevx_("N", "V", "L", &n, a, &n, &low, &high, &one, &one, &tolerance, &found, w, z, &n, work, &length, integers,
            failures, &info);
    printf("%d: %d %.3f\n", info, found, w[0]);
}

static void indefinite_metric(void) {
    double a[] = {2, 1, 1, 2}, b[] = {1, 0, 0, -1};
    dsygv_(&one, "N", "L", &n, a, &n, b, &n, w, work, &length, &info);
    printf("%d\n", info);
}

int main(int count, char **arguments) {
    (void)arguments;
    if (!dgeqp3_) return 0;
    pivoted_qr();
    eigenvalues_in_a_range();
    indefinite_metric();
    if (count > 1) pivoted_qr_with_long_integers();
    return 0;
}
