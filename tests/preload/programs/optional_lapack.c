// Uses LAPACK only if there is one, and is linked to none.
#include <stdio.h>
#include <stdlib.h>

#pragma weak dsyevd_
void dsyevd_(char *, char *, int *, double *, int *, double *, double *, int *, int *, int *, int *);

int main(void) {
    double a[] = {2, 1, 0, 1, 2, 0, 0, 0, 5}, w[3], length;
    int n = 3, query = -1, liwork, info = 1;
    if (!dsyevd_) return 1;
    dsyevd_("V", "L", &n, NULL, &n, NULL, &length, &query, &liwork, &query, &info);
    if (info) return 2;
    int lwork = (int)length, iwork[liwork];
    double work[lwork];
    dsyevd_("V", "L", &n, a, &n, w, work, &lwork, iwork, &liwork, &info);
    printf("%d %d\n%.3f %.3f %.3f\n", lwork, liwork, w[0], w[1], w[2]);
    return info;
}
