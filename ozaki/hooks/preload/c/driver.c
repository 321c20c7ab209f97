#include "driver.h"

#include "link_map.h"

#include <pthread.h>

#define DEFINE(name, ...) int (*_Atomic name)(__VA_ARGS__);
DRIVER(DEFINE)

static atomic_bool is_found, is_inherited;

// A forked child cannot use its parent's CUDA.
static void after_fork(void) { is_inherited = is_found; }

__attribute__((constructor)) static void load(void) { pthread_atfork(NULL, NULL, after_fork); }

// A search takes milliseconds, so one that fails is repeated only after more libraries have been loaded.
bool has_driver(void) {
    static _Atomic uintptr_t searched;
    if (is_found) return !is_inherited;
    struct object last = {0}, driver = {0};
    uintptr_t state = 0;
    while (next_object(&last)) state = last.map + (uintptr_t)last.number;
    if (state == searched) return false;
    while (!is_found && next_object(&driver)) {
#define LOAD(name, ...) && (name = symbol_in(&driver, #name))
        if (symbol_in(&driver, "cuGetExportTable") DRIVER(LOAD)) is_found = true;
    }
    searched = state;
    return is_found;
}

int current_gpu(void) {
    int device;
    return has_driver() && !cuCtxGetDevice(&device) ? device : -1;
}

// Returns the GPU's primary context and its number, unless it is not in use.
static void *primary_context(int device, uint64_t *number) {
    void *context = NULL;
    int active = 0;
    if (cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active) || !active) return NULL;
    if (cuDevicePrimaryCtxRetain(&context, device)) return NULL;
    const int error = cuCtxGetId(context, number);
    cuDevicePrimaryCtxRelease_v2(device);
    return error ? NULL : context;
}

struct context current_context(void) {
    struct context found = {current_gpu(), 0};
    void *current = NULL;
    if (found.device < 0 || cuCtxGetCurrent(&current) || current != primary_context(found.device, &found.number))
        found.number = 0;
    return found;
}

bool enter_context(struct context context, struct thread_state *before) {
    uint64_t number = 0;
    void *primary = has_driver() ? primary_context(context.device, &number) : NULL;
    if (!primary || number != context.number) return false;
    *before = (struct thread_state){NULL, RELAXED_CAPTURE};
    cuCtxGetCurrent(&before->context);
    cuCtxSetCurrent(primary);
    cuThreadExchangeStreamCaptureMode(&before->capture_mode);
    return true;
}

void leave_context(struct thread_state *before) {
    cuThreadExchangeStreamCaptureMode(&before->capture_mode);
    cuCtxSetCurrent(before->context);
}

bool is_captured(word stream) {
    int capturing = 0;
    const int error = has_driver() ? cuStreamIsCapturing(stream, &capturing) : 0;
    return capturing || (error && error != NO_CONTEXT);
}

bool is_busy(word stream) {
    struct thread_state before;
    if (!enter_context(current_context(), &before)) return false;
    const bool has_work = cuStreamQuery(stream) == NOT_READY;
    leave_context(&before);
    return has_work;
}

void *recorded_event(word stream, unsigned flags) {
    void *event = NULL;
    if (cuEventCreate(&event, flags)) return NULL;
    if (!cuEventRecord(event, stream)) return event;
    cuEventDestroy_v2(event);
    return NULL;
}
