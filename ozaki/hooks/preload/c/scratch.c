#include "scratch.h"

#include "driver.h"
#include "signals.h"

#include <pthread.h>
#include <unistd.h>

// The driver releases freed memory only once the host has waited for an event that comes after the freeing. So there
// is one for each stream that has been used.
static struct use {
    struct context context;
    word stream, pool;
    void *event;
} uses[64];
static size_t use_count;
static word last_call;
static bool is_watched, is_exiting;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Returns false if the stream has not got that far yet.
static bool give_back(const struct use *use) {
    struct thread_state before;
    if (!enter_context(use->context, &before)) return true;
    const bool has_passed = cuEventQuery(use->event) != NOT_READY;
    if (has_passed) {
        cuEventSynchronize(use->event);
        cuEventDestroy_v2(use->event);
        cuMemPoolTrimTo(use->pool, 0);
    }
    leave_context(&before);
    return has_passed;
}

// This thread lives only while there is scratch to give back.
static void *watch(void *unused) {
    for (bool goes_on = true; goes_on;) {
        usleep(100000);
        pthread_mutex_lock(&lock);
        for (size_t index = use_count; !is_exiting && now() - last_call > SECOND && index--;)
            if (give_back(&uses[index])) uses[index] = uses[--use_count];
        goes_on = is_watched = use_count && !is_exiting;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

static void stop_watching(void) {
    if (!has_driver()) return;  // A forked child has no such thread, and its copy of the lock may be held.
    pthread_mutex_lock(&lock);
    is_exiting = true;
    pthread_mutex_unlock(&lock);
}

// Being registered after CUDA's own exit handler, ours runs before it.
static void stop_at_exit(void) { atexit(stop_watching); }

static void start_watching(void) {
    pthread_t thread;
    sigset_t before;
    block_signals(&before);
    is_watched = !pthread_create(&thread, NULL, watch, NULL);
    if (is_watched) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void note_scratch(const struct call *call) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct use use = {current_context(), call->stream, call->pool, recorded_event(call->stream, NO_TIMING)};
    if (!use.event) return;
    pthread_once(&once, stop_at_exit);
    pthread_mutex_lock(&lock);
    size_t index = 0;
    while (index < use_count && (uses[index].stream != use.stream || uses[index].context.number != use.context.number))
        index++;
    if (index == LENGTH(uses) && give_back(&uses[0])) uses[0] = uses[--use_count], index--;
    else if (index < use_count) cuEventDestroy_v2(uses[index].event);
    if (index < LENGTH(uses)) uses[index] = use, use_count += index == use_count;
    else cuEventDestroy_v2(use.event);
    last_call = now();
    if (!is_watched) start_watching();
    pthread_mutex_unlock(&lock);
}
