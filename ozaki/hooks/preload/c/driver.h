// Gives access to the CUDA driver's functions, if the program has loaded it. The numbers are those of cuda.h.
//
// CUDA leaves any use of a destroyed context undefined. So our events live only in the GPUs' primary contexts, about
// which one may always ask, and are touched only while such a context is known to be the one that they were made in.
#pragma once
#include "call.h"

enum { RELAXED_CAPTURE = 2, NO_TIMING = 2, NO_CONTEXT = 201, NOT_READY = 600 };

// This is CUDA_MEMCPY2D.
struct copy_2d {
    struct {
        size_t x, y;
        int kind;
        const void *host, *device, *array;
        size_t pitch;
    } from, to;
    size_t width, height;
};

#define DRIVER(X)                                         \
    X(cuCtxGetCurrent, void **)                           \
    X(cuCtxSetCurrent, void *)                            \
    X(cuCtxGetDevice, int *)                              \
    X(cuCtxGetId, void *, uint64_t *)                     \
    X(cuDevicePrimaryCtxGetState, int, unsigned *, int *) \
    X(cuDevicePrimaryCtxRetain, void **, int)             \
    X(cuDevicePrimaryCtxRelease_v2, int)                  \
    X(cuStreamIsCapturing, word, int *)                   \
    X(cuStreamQuery, word)                                \
    X(cuThreadExchangeStreamCaptureMode, int *)           \
    X(cuEventCreate, void **, unsigned)                   \
    X(cuEventRecord, void *, word)                        \
    X(cuEventQuery, void *)                               \
    X(cuEventSynchronize, void *)                         \
    X(cuEventElapsedTime, float *, void *, void *)        \
    X(cuEventDestroy_v2, void *)                          \
    X(cuMemHostRegister_v2, void *, size_t, unsigned)     \
    X(cuMemcpy2DAsync_v2, const struct copy_2d *, word)   \
    X(cuMemPoolTrimTo, word, size_t)
#define DECLARE(name, ...) extern int (*_Atomic name)(__VA_ARGS__);
DRIVER(DECLARE)

// Names one life of a GPU's primary context. A reset ends it, and the next life has another number.
struct context { int device; uint64_t number; };

// This is what `enter_context` has changed on a thread.
struct thread_state { void *context; int capture_mode; };

bool has_driver(void);

// Returns the GPU that this thread is using, or -1.
int current_gpu(void);

// Returns this thread's context. Its number is 0 if there is none, or if it is one of the program's own.
struct context current_context(void);

// Makes a context current, in a mode that spoils no capture on another stream. Returns false if it is gone.
bool enter_context(struct context context, struct thread_state *before);
void leave_context(struct thread_state *before);

bool is_captured(word stream);

// Returns whether a stream of the current context, which is not being captured, still has work to do.
bool is_busy(word stream);

// Returns a new event in the current context, recorded on a stream, or NULL.
void *recorded_event(word stream, unsigned flags);
