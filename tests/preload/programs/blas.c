// A BLAS of two routines. It adds MARK to every result, so that a test can tell who did the work.
#include <stdint.h>

#ifndef INTEGER
#define INTEGER int32_t
#endif
#ifndef MARK
#define MARK 0
#endif

void xerbla_(const char *name, const INTEGER *argument) __attribute__((weak));

void dgemm_(const char *trans_a, const char *trans_b, const INTEGER *m, const INTEGER *n, const INTEGER *k,
            const double *alpha, const double *a, const INTEGER *lda, const double *b, const INTEGER *ldb,
            const double *beta, double *c, const INTEGER *ldc) {
    if (*m < 0 || *trans_a != 'N' || *trans_b != 'N') return xerbla_("DGEMM", &(INTEGER){*m < 0 ? 3 : 1});
    for (INTEGER j = 0; j < *n; j++)
        for (INTEGER i = 0; i < *m; i++) {
            double sum = MARK;
            for (INTEGER l = 0; l < *k; l++) sum += a[i + l * *lda] * b[l + j * *ldb];
            c[i + j * *ldc] = *alpha * sum + (*beta ? *beta * c[i + j * *ldc] : 0);
        }
}

void cblas_dgemm(int order, int trans_a, int trans_b, INTEGER m, INTEGER n, INTEGER k, double alpha, const double *a,
                 INTEGER lda, const double *b, INTEGER ldb, double beta, double *c, INTEGER ldc) {
    (void)order, (void)trans_a, (void)trans_b;
    dgemm_("N", "N", &m, &n, &k, &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
}

#ifndef WITHOUT_DCOPY
void dcopy_(const INTEGER *n, const double *x, const INTEGER *x_step, double *y, const INTEGER *y_step) {
    if (*n < 0 || *x_step < 1 || *y_step < 1) __builtin_trap();  // A strict BLAS ends the program.
    for (INTEGER i = 0; i < *n; i++) y[i * *y_step] = x[i * *x_step];
}
#endif
