// Waits for the caller's stream before ozaki queues anything on it. caller.py calls this.
//
// cuBLAS never waits, so a program may queue a call behind something that it releases only afterwards. An emulated
// call must wait for the GPU, and would then do so for ever.
#include "driver.h"

#include <sched.h>

#define MOST_PATIENCE (5 * SECOND)
#define LEAST_PATIENCE (SECOND / 10000)

// Returns false if the stream stays blocked. A program that does that again and again soon loses no time by it.
EXPORTED bool ozaki_await_stream(word stream) {
    static _Atomic word patience = MOST_PATIENCE;
    void *event = recorded_event(stream, NO_TIMING);
    if (!event) return false;
    const word allowed = patience, deadline = now() + allowed;
    bool was_busy = false, is_blocked;
    for (; (is_blocked = cuEventQuery(event) == NOT_READY) && now() < deadline; was_busy = true) sched_yield();
    cuEventDestroy_v2(event);
    if (is_blocked) patience = allowed / 4 > LEAST_PATIENCE ? allowed / 4 : LEAST_PATIENCE;
    else if (was_busy) patience = allowed * 2 < MOST_PATIENCE ? allowed * 2 : MOST_PATIENCE;
    return !is_blocked;
}
