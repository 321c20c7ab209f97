#include "gpu_clock.h"

#include "driver.h"
#include "handles.h"

#include <pthread.h>

// A pair of events costs 3 µs. So no call is timed below the first of these, and only a sample below the second.
#define LEAST_SAMPLED_WORK (UINT64_C(1) << 24)
#define LEAST_TIMED_WORK (UINT64_C(1) << 32)

static struct timing {
    void *start, *stop;
    struct context context;
    _Atomic word *total;
    word added, weight;
} queue[1024];
static size_t first, last;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Returns false if the call is not over yet.
static bool settle(const struct timing *timing) {
    struct thread_state before;
    float milliseconds;
    if (!enter_context(timing->context, &before)) return true;  // A reset has taken its events.
    const int error = cuEventElapsedTime(&milliseconds, timing->start, timing->stop);
    if (!error) *timing->total += ((word)(milliseconds * 1e6) - timing->added) * timing->weight;
    if (error != NOT_READY) cuEventDestroy_v2(timing->start), cuEventDestroy_v2(timing->stop);
    leave_context(&before);
    return error != NOT_READY;
}

static void collect(void) {
    if (!has_driver()) return;
    pthread_mutex_lock(&lock);
    while (first < last && settle(&queue[first % LENGTH(queue)])) first++;
    pthread_mutex_unlock(&lock);
}

// Being registered after CUDA's own exit handler, ours runs before it.
static void collect_at_exit(void) { atexit(collect); }

void start_gpu_clock(struct call *call) {
    static _Thread_local uint64_t sampled_calls;
    if (call->work < LEAST_SAMPLED_WORK) return;
    call->gpu_weight = call->work < LEAST_TIMED_WORK ? sample_weight(++sampled_calls) : 1;
    if (call->gpu_weight && current_context().number && read_stream(call) && !is_captured(call->stream))
        call->start_event = recorded_event(call->stream, 0);
}

void stop_gpu_clock(const struct call *call, _Atomic word *total, word added) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    void *stop = recorded_event(call->stream, 0);
    const struct timing timing = {call->start_event, stop, current_context(), total, added, call->gpu_weight};
    pthread_once(&once, collect_at_exit);
    collect();
    pthread_mutex_lock(&lock);
    const bool is_queued = stop && last - first < LENGTH(queue);
    if (is_queued) queue[last++ % LENGTH(queue)] = timing;
    pthread_mutex_unlock(&lock);
    if (!is_queued) cuEventDestroy_v2(timing.start);
    if (!is_queued && stop) cuEventDestroy_v2(stop);
}
