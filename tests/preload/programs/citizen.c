// Each check is named by the first argument, and fails an assertion unless the program is left as it was.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cancel.h"

void cblas_dgemm(int, int, int, INTEGER, INTEGER, INTEGER, double, const double *, INTEGER, const double *, INTEGER,
                 double, double *, INTEGER);

static jmp_buf recovery;
static int complaints;

void xerbla_(const char *name, const INTEGER *argument) {
    assert(!strcmp(name, "DGEMM") && *argument == 3);
    complaints++;
    longjmp(recovery, 1);
}

static void illegal_arguments(void) {
    double x = 0;
    if (!setjmp(recovery)) cblas_dgemm(102, 111, 111, -1, 1, 1, 1, &x, 1, &x, 1, 0, &x, 1);
    assert(complaints == 1 && cancel() == 1);
}

static void state(void) {
    struct sigaction before[32] = {0}, after;
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &before[number]);
    feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
    feclearexcept(FE_ALL_EXCEPT);
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // subnormals count as zero
#endif
    fenv_t ours, theirs;
    fegetenv(&ours);
    errno = EDOM;
    const double sums[] = {sum_of_three(1, 0x1p-60, 0), sum_of_three(0x1p-1070, 0x1p-1070, 0)};
    fegetenv(&theirs);
    assert(errno == EDOM && !fetestexcept(FE_ALL_EXCEPT));
    assert(!memcmp(&ours, &theirs, sizeof ours));
    assert(!memcmp(sums, (double[]){1, 0x1p-1069}, sizeof sums));
    assert(!strcmp(setlocale(LC_ALL, NULL), "C"));
    for (int number = 1; number < 32; number++)
        assert(sigaction(number, NULL, &after) || after.sa_handler == before[number].sa_handler);
}

static void *exact_sums(void *count) {
    for (intptr_t call = 0; call < (intptr_t)count; call++) assert(cancel() == 1);
    return NULL;
}

static void threads_and_children(void) {
    pthread_t threads[4];
    for (int thread = 0; thread < 4; thread++) pthread_create(&threads[thread], NULL, exact_sums, (void *)5);
    for (int thread = 0; thread < 4; thread++) pthread_join(threads[thread], NULL);
    int status;
    if (!fork()) _exit(cancel() != 1);
    assert(wait(&status) > 0 && status == 0);
}

static void small_stack(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 17);
    pthread_create(&thread, &attributes, exact_sums, (void *)1);
    pthread_join(thread, NULL);
}

static void *sums_for_ever(void *unused) {
    for (; cancel() == 1; pthread_testcancel()) {}
    return unused;
}

static void cancelled_thread(void) {
    pthread_t thread;
    assert(cancel() == 1);
    pthread_create(&thread, NULL, sums_for_ever, NULL);
    usleep(20000);
    pthread_cancel(thread);
    pthread_join(thread, NULL);
    assert(cancel() == 1);
}

static void awaited_signal(void) {
    sigset_t awaited;
    int number;
    assert(cancel() == 1);
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &awaited, NULL);
    kill(getpid(), SIGUSR1);
    usleep(20000);
    assert(!sigwait(&awaited, &number));
}

static void *load_plugin(void *path) { return dlopen(path, RTLD_NOW); }

static void while_loading(void) {
    pthread_t thread;
    void *plugin;
    setenv("MULTIPLY_AT_LOAD", "1", 1);
    pthread_create(&thread, NULL, load_plugin, "./plugin.so");
    usleep(100000);
    assert(cancel() == 1);
    pthread_join(thread, &plugin);
    assert(plugin && *(double *)dlsym(plugin, "at_load") == 1);
}

static void print_sum(void) { printf("%g\n", cancel()); }

static void at_exit(void) {
    atexit(print_sum);
    exit(5);
}

static void many_shapes(void) {
    static double a[150 * 150], b[150 * 150], c[150 * 150];
    for (INTEGER call = 0; call < 50000; call++) cblas_dgemm(102, 111, 111, 2, 2, 2, 1, a, 2, b, 2, 0, c, 2);
    for (INTEGER m = 1; m <= 150; m++)
        for (INTEGER n = 1; n <= 100; n++) cblas_dgemm(102, 111, 111, m, n, 0, 1, a, 150, b, 150, 0, c, 150);
}

// Its result is large enough for several threads to copy it.
static void wide_copy(void) {
    enum { SIDE = 1100 };
    static double a[SIDE], c[SIDE * SIDE];
    for (int i = 0; i < SIDE; i++) a[i] = i;
    cblas_dgemm(102, 111, 111, SIDE, SIDE, 1, 1, a, SIDE, a, 1, 0, c, SIDE);
    for (int i = 0; i < SIDE * SIDE; i++) assert(c[i] == i / SIDE * (i % SIDE));
}

int main(int count, char **arguments) {
    const struct { const char *name; void (*run)(void); } checks[] = {
#define CHECK(name) {#name, name}
        CHECK(illegal_arguments), CHECK(state),     CHECK(threads_and_children), CHECK(small_stack),
        CHECK(while_loading),     CHECK(print_sum), CHECK(at_exit),              CHECK(many_shapes),
        CHECK(cancelled_thread),  CHECK(awaited_signal), CHECK(wide_copy),
    };
    for (int given = 1; given < count; given++) {
        size_t check = 0;
        while (strcmp(checks[check].name, arguments[given])) check++;
        checks[check].run();
    }
}
