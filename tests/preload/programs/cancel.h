// 1e16 + 1 - 1e16 by the BLAS, which is 0 if the sums are rounded and 1 if they are exact.
#include <stdint.h>

#ifndef INTEGER
#define INTEGER int32_t
#endif

void dgemm_(const char *, const char *, const INTEGER *, const INTEGER *, const INTEGER *, const double *,
            const double *, const INTEGER *, const double *, const INTEGER *, const double *, double *,
            const INTEGER *);

static double sum_of_three(double first, double second, double third) {
    const double a[] = {first, second, third}, b[] = {1, 1, 1}, alpha = 1, beta = 0;
    const INTEGER one = 1, three = 3;
    double c;
    dgemm_("N", "N", &one, &one, &three, &alpha, a, &one, b, &three, &beta, &c, &one);
    return c;
}

static double cancel(void) { return sum_of_three(1e16, 1, -1e16); }
