// Each situation is named by an argument, and prints what it finds. That must not depend on ozaki.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fenv.h>
#include <link.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "cancel.h"

static void print_sum(void) { printf("%g\n", sum_of_three(1, 2, 3)); }

static void *in_thread(void *function) {
    ((void (*)(void))function)();
    return NULL;
}

static pthread_t started(void (*function)(void)) {
    pthread_t thread;
    pthread_create(&thread, NULL, in_thread, function);
    return thread;
}

static void directed_rounding(void) {
    const int modes[] = {FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO, FE_TONEAREST};
    for (int mode = 0; mode < 4; mode++) {
        fesetround(modes[mode]);
        printf("%a %a\n", sum_of_three(1, 0x1p-60, 0), sum_of_three(1, -0x1p-60, 0));
    }
}

static void flags(void) {
    const double cases[][3] = {{1, 2, 3}, {1e308, 1e308, 0}, {INFINITY, -INFINITY, 0}, {INFINITY, 1, 0}, {NAN, 1, 0}};
    for (int index = 0; index < 5; index++) {
        feclearexcept(FE_ALL_EXCEPT);
        const double sum = sum_of_three(cases[index][0], cases[index][1], cases[index][2]);
        printf("%g %d %d\n", fabs(sum), !!fetestexcept(FE_OVERFLOW), !!fetestexcept(FE_INVALID));
    }
}

static void trap(void) {
    feenableexcept(FE_OVERFLOW);
    print_sum();
    printf("%g\n", sum_of_three(1e308, 1e308, 0));
}

static void fiber(void) {
    static ucontext_t own, other;
    getcontext(&other);
    other.uc_stack = (stack_t){.ss_sp = malloc(32768), .ss_size = 32768};
    other.uc_link = &own;
    makecontext(&other, print_sum, 0);
    swapcontext(&own, &other);
}

static void outliving_thread(void) {
    usleep(50000);
    print_sum();
}

static void late_thread(void) {
    started(outliving_thread);
    pthread_exit(NULL);
}

static void waiting_constructor(void) {
    setenv("WAIT_AT_LOAD", "1", 1);
    printf("%g\n", *(double *)dlsym(dlopen("./plugin.so", RTLD_NOW), "at_load"));
}

static int wait_in_callback(struct dl_phdr_info *info, size_t size, void *data) {
    (void)info, (void)size, (void)data;
    pthread_join(started(print_sum), NULL);
    return 1;
}

static void listing_libraries(void) { dl_iterate_phdr(wait_in_callback, NULL); }

static void load_and_unload(void) {
    for (int turn = 0; turn < 2000; turn++) dlclose(dlopen("./other.so", RTLD_NOW));
}

static void unloading_meanwhile(void) {
    const pthread_t thread = started(load_and_unload);
    do assert(sum_of_three(1, 2, 3) == 6);
    while (pthread_tryjoin_np(thread, NULL));
    print_sum();
}

static void own_python(void) {
    print_sum();
    void *python = dlopen(getenv("LIBPYTHON"), RTLD_NOW | RTLD_GLOBAL);
    ((void (*)(void))dlsym(python, "Py_Initialize"))();
    ((int (*)(const char *))dlsym(python, "PyRun_SimpleString"))("print(6 * 7, flush=True)");
    print_sum();
}

static void note_child(int number) { printf("signal %d\n", number); }

static void children(void) {
    signal(SIGCHLD, note_child);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    print_sum();
    printf("%d\n", wait(NULL));
    for (int number = 3; number < 1000; number++)
        close(number);  // This ends the helper, and the next call starts another.
    usleep(200000);
    print_sum();
    printf("%d\n", wait(NULL));
}

static void descriptors(void) {
    int ends[2];
    char byte;
    assert(!pipe(ends));
    print_sum();
    close(ends[1]);
    printf("%zd %d\n", read(ends[0], &byte, 1), open("/dev/null", O_RDONLY));
    const int file = open("data", O_RDWR | O_CREAT | O_TRUNC, 0600);
    for (int number = 2; number < 1000; number++) dup2(file, number);
    print_sum();
    setenv("OZAKI_PYTHON", "/absent", 1);  // The next helper fails, and the warning must not land in the file.
    for (int number = 2; number < 1010; number++) dup2(file, number);
    print_sum();
    printf("%ld\n", (long)lseek(file, 0, SEEK_END));
}

static void limits(void) {
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1024, 1024});
    print_sum();
}

static sigjmp_buf escape;
static void jump_away(int number) { siglongjmp(escape, number); }

static void jumping_handler(void) {
    signal(SIGALRM, jump_away);
    if (!sigsetjmp(escape, 1)) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
        for (;;) sum_of_three(1, 2, 3);
    }
    print_sum();
}

static void small_calls(void) {
    for (int call = 0; call < 600; call++) sum_of_three(1, 2, 3);
    print_sum();
}

int main(int count, char **arguments) {
    const struct { const char *name; void (*run)(void); } situations[] = {
#define CASE(name) {#name, name}
        CASE(directed_rounding), CASE(flags),      CASE(trap),     CASE(fiber),       CASE(late_thread),
        CASE(listing_libraries), CASE(own_python), CASE(children), CASE(descriptors), CASE(waiting_constructor),
        CASE(jumping_handler),   CASE(limits),     CASE(print_sum), CASE(small_calls), CASE(unloading_meanwhile),
    };
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int given = 1; given < count; given++) {
        size_t index = 0;
        while (strcmp(situations[index].name, arguments[given])) index++;
        situations[index].run();
    }
}
