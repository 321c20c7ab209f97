// A cuBLAS that checks what it is given, and computes nothing; with MAIN, a program that calls it.
#include <assert.h>
#include <stdint.h>
#include <string.h>

typedef struct { double real, imag; } complex_double;
struct descriptor { int64_t attributes[48]; };
#define ADDRESS(number) ((void *)(number * 4096))

#ifndef MAIN
int cublasGetStream_v2(int *handle, void **stream) { return *stream = 0, !handle; }
int cublasGetPointerMode_v2(int *handle, int *mode) { return *mode = 0, !handle; }
int cublasGetMathMode(int *handle, int *mode) { return *mode = *handle, 0; }

int cublasLtMatmulDescGetAttribute(struct descriptor *from, int name, void *to, size_t size, size_t *written) {
    memcpy(to, &from->attributes[name], *written = size);
    return 0;
}
int cublasLtMatrixLayoutGetAttribute(struct descriptor *from, int name, void *to, size_t size, size_t *written) {
    return cublasLtMatmulDescGetAttribute(from, name, to, size, written);
}
#endif

void cublasZgemm(char trans_a, char trans_b, int m, int n, int k, complex_double alpha, void *a, int lda, void *b,
                 int ldb, complex_double beta, void *c, int ldc)
#ifndef MAIN
{
    assert(trans_a == 'c' && trans_b == 'N' && m == 3 && n == 4 && k == 5 && lda == 6 && ldb == 7 && ldc == 8);
    assert(alpha.real == 1 && alpha.imag == 2 && beta.real == 3 && beta.imag == 4);
    assert(a == ADDRESS(1) && b == ADDRESS(2) && c == ADDRESS(3));
}
#endif
;

int cublasGemmStridedBatchedEx_64(int *handle, int trans_a, int trans_b, int64_t m, int64_t n, int64_t k, void *alpha,
                                  void *a, int type_a, int64_t lda, int64_t stride_a, void *b, int type_b, int64_t ldb,
                                  int64_t stride_b, void *beta, void *c, int type_c, int64_t ldc, int64_t stride_c,
                                  int64_t batch, int compute, int algorithm)
#ifndef MAIN
{
    assert(handle && !trans_a && trans_b == 1 && m == 600 && n == 700 && k == (INT64_C(1) << 32) + 5 && alpha && beta);
    assert(a && b && c && lda == 600 && ldb == 700 && ldc == 600 && stride_a == 1 && stride_b == 2 && stride_c == 3);
    assert(type_a == type_b && type_b == type_c && batch == 9 && algorithm == -1);
    return compute;
}
#endif
;

int cublasLtMatmul(void *handle, struct descriptor *product, void *alpha, void *a, struct descriptor *of_a, void *b,
                   struct descriptor *of_b, void *beta, void *c, struct descriptor *of_c, void *d,
                   struct descriptor *of_d, void *algorithm, void *workspace, size_t size, void *stream)
#ifndef MAIN
{
    assert(handle && product && alpha && a && of_a && b && of_b && beta && c && of_c && d && of_d);
    return !algorithm && !workspace && size == 77 && stream == ADDRESS(9) ? 42 : 0;
}
#endif
;

#ifdef MAIN
int main(void) {
    enum {
        SINGLE,
        DOUBLE,
        HALF,
        TF32_MATH = 3,
        COMPUTE_16F = 64,
        COMPUTE_32F = 68,
        COMPUTE_64F = 70,
        COMPUTE_TF32 = 77,
        RELU = 2
    };
    void *const x = ADDRESS(1);
    cublasZgemm('c', 'N', 3, 4, 5, (complex_double){1, 2}, x, 6, ADDRESS(2), 7, (complex_double){3, 4}, ADDRESS(3), 8);
    const int calls[][3] = {{0, SINGLE, COMPUTE_TF32}, {TF32_MATH, SINGLE, COMPUTE_32F}, {0, HALF, COMPUTE_16F}};
    for (int call = 0; call < 3; call++) {
        int math = calls[call][0], type = calls[call][1], compute = calls[call][2];
        assert(compute == cublasGemmStridedBatchedEx_64(&math, 0, 1, 600, 700, (INT64_C(1) << 32) + 5, x, x, type, 600,
                                                        1, x, type, 700, 2, x, x, type, 600, 3, 9, compute, -1));
    }
    struct descriptor product = {{COMPUTE_64F, DOUBLE, 0, 1, 0, 0, 2, RELU}}, a = {{DOUBLE, 0, 500, 300, 500, 1}},
                      b = {{DOUBLE, 0, 500, 400, 500, 1}}, c = {{DOUBLE, 0, 300, 400, 300, 1}};
    assert(cublasLtMatmul(x, &product, x, x, &a, x, &b, x, x, &c, x, &c, NULL, NULL, 77, ADDRESS(9)) == 42);
}
#endif
