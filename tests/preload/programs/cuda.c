// A CUDA driver and a cuBLAS that compute nothing, and stop the program at any use of something destroyed.
// With MAIN, it is a program that calls them in the situation that its argument names.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct thing { int is_alive; uint64_t number; struct thing *context; };

#ifndef MAIN
static struct thing primary = {1, 1, NULL};
static _Thread_local struct thing *current = &primary;
int events;

static int use(const struct thing *thing) {
    assert(!thing || (thing->is_alive &&
                      (!thing->context || (thing->context->is_alive && thing->context->number == thing->number))));
    return 0;
}

struct thing *new_thing(int is_context) {
    static struct thing things[64];
    static _Atomic int count;
    struct thing *thing = &things[count++];
    *thing = is_context ? (struct thing){1, 100 + count, NULL} : (struct thing){1, current->number, current};
    return thing;
}

void reset(void) { primary.number++; }
int cuGetExportTable(void) { return 0; }
int cuCtxGetCurrent(struct thing **context) { return *context = current, 0; }
int cuCtxSetCurrent(struct thing *context) { return use(current = context); }
int cuCtxGetDevice(int *device) { return *device = 0, current ? use(current) : 201; }
int cuCtxGetId(struct thing *context, uint64_t *number) { return *number = context->number, use(context); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, device; }
int cuDevicePrimaryCtxRetain(struct thing **context, int device) { return *context = &primary, device; }
int cuDevicePrimaryCtxRelease_v2(int device) { return device; }
int cuStreamIsCapturing(struct thing *stream, int *status) { return *status = 0, use(stream); }
int cuStreamQuery(struct thing *stream) { return use(stream); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return !mode; }
int cuEventCreate(struct thing **event) { return events++, use(*event = new_thing(0)); }
int cuEventRecord(struct thing *event, struct thing *stream) { return use(event) + use(stream); }
int cuEventQuery(struct thing *event) { return use(event); }
int cuEventSynchronize(struct thing *event) { return use(event); }
int cuEventElapsedTime(float *time, struct thing *start, struct thing *stop) {
    return *time = 1, use(start) + use(stop);
}
int cuEventDestroy_v2(struct thing *event) { return use(event), event->is_alive = 0; }
int cuMemHostRegister_v2(void) { return use(current); }
int cuMemcpy2DAsync_v2(void *copy, struct thing *stream) { return use(stream) + !copy; }
int cuMemPoolTrimTo(void) { return 0; }
int cublasSetKernelStream(void) { return 0; }
int cublasShutdown(void) { return 0; }
void cublasDgemm(void) { puts("cuBLAS"); }
#else
struct thing *new_thing(int);
void reset(void), cublasDgemm(char, char, int, int, int, double, void *, int, void *, int, double, void *, int);
int cuCtxGetCurrent(struct thing **), cuCtxSetCurrent(struct thing *), cublasSetKernelStream(struct thing *),
    cublasShutdown(void);
extern int events;

static void multiply(void) {
    enum { N = 4096 };
    cublasDgemm('N', 'N', N, N, N, 1, (void *)4096, N, (void *)8192, N, 1, (void *)12288, N);
}

static void *multiply_in_thread(void *unused) { return multiply(), unused; }

void on_a_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, multiply_in_thread, NULL);
    pthread_join(thread, NULL);
}

__attribute__((constructor)) static void load(void) {
    if (getenv("WAIT_AT_LOAD")) on_a_thread();
}

static void destroy_things(void) {
    struct thing *primary, *own = new_thing(1), *stream = new_thing(0);
    cuCtxGetCurrent(&primary);
    cublasSetKernelStream(stream);
    multiply();
    cublasShutdown();
    stream->is_alive = 0;
    cuCtxSetCurrent(own);
    multiply();
    cuCtxSetCurrent(primary);
    own->is_alive = 0;
    multiply();
    reset();
    multiply();
    fprintf(stderr, "%d events\n", events);
}

int main(int count, char **arguments) {
    static ucontext_t own, other;
    static char stack[32768];
    assert(count == 2);
    if (!strcmp(arguments[1], "destroyed")) destroy_things();
    if (!strcmp(arguments[1], "plain")) multiply();
    if (!strcmp(arguments[1], "constructor")) setenv("WAIT_AT_LOAD", "1", 1), dlopen("./caller.so", RTLD_NOW);
    if (strcmp(arguments[1], "fiber")) return 0;
    getcontext(&other);
    other.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    other.uc_link = &own;
    makecontext(&other, multiply, 0);
    swapcontext(&own, &other);
}
#endif
