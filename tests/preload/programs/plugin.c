// A library that a program loads, with a BLAS of its own.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "cancel.h"

double at_load = -1;

double once(void) { return cancel(); }

static void *sum_to(void *target) {
    *(double *)target = sum_of_three(1, 2, 3);
    return NULL;
}

// The caller keeps whatever locks it has while the thread works.
double on_a_thread(void) {
    pthread_t thread;
    double sum;
    pthread_create(&thread, NULL, sum_to, &sum);
    pthread_join(thread, NULL);
    return sum;
}

__attribute__((constructor)) static void load(void) {
    if (getenv("WAIT_AT_LOAD")) at_load = on_a_thread();
    if (!getenv("MULTIPLY_AT_LOAD")) return;
    usleep(300000);  // This is done with the loader's lock.
    at_load = cancel();
}

// Returns how many of the results were exact.
int in_parallel(int calls) {
    int exact = 0;
#pragma omp parallel for num_threads(4) reduction(+ : exact)
    for (int call = 0; call < calls; call++) exact += cancel() == 1;
    return exact;
}

// The calling thread only waits.
int on_other_threads(void) {
    int exact = 0;
#pragma omp parallel num_threads(4) reduction(+ : exact)
    {
        int is_caller = 0;
#pragma omp master
        is_caller = 1;
        exact += !is_caller && cancel() == 1;
    }
    return exact;
}

// This is slow enough for another thread to be waiting for the GIL by the time of its call.
double sum_here(void) {
    usleep(200000);
    return sum_of_three(1, 2, 3);
}
