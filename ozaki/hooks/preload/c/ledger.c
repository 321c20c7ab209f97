#include "ledger.h"

#include "gpu_clock.h"
#include "samples.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PROBES = 32, TINY_SAMPLE_STEP = 101 };  // The step is a prime, so as not to fall in with a program's loop.

static struct ledger *ledger;
static bool has_samples;
static word process_start;
static atomic_bool signed_in;
_Thread_local struct tiny_calls tiny_calls;
static _Thread_local int lane;

static void start_process(void) {
    process_start = now();
    signed_in = false;
    tiny_calls.until_sample = 0;
}

__attribute__((constructor)) static void load(void) {
    start_process();
    pthread_atfork(NULL, NULL, start_process);
}

__attribute__((destructor)) static void sign_out(void) {
    if (!signed_in) return;
    ledger->lifetimes += now() / 1000;
    ledger->ended++;
}

// The variable holds the name of an anonymous file, and then its path among `ozaki run`'s descriptors. On another node,
// or after the run, that path leads nowhere or to something else.
static void open_ledger(void) {
    const char *name = variable("OZAKI_LEDGER"), *path = strchr(name, '/');
    char target[128] = "";
    if (!path || readlink(path, target, sizeof target - 1) < 0 ||
        !memmem(target, sizeof target, name, (size_t)(path - name)))
        return;
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return;
    const off_t size = lseek(file, 0, SEEK_END);
    has_samples = size == SAMPLES_START + SAMPLES * SAMPLE_BYTES;
    if (has_samples || size == sizeof *ledger) {
        void *mapped = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        ledger = mapped == MAP_FAILED ? NULL : mapped;
    }
    close(file);
}

// Returns whether there is a ledger, in which this process then counts as one that has made a call.
static bool sign_in(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (signed_in) return true;
    pthread_once(&once, open_ledger);
    if (ledger && !atomic_exchange(&signed_in, true)) {
        ledger->lifetimes -= (process_start ? process_start : now()) / 1000;
        ledger->started++;
    }
    return ledger;
}

static bool ran_on_gpu(const struct call *call) { return call->device >= 0 || call->ran_on_gpu; }

static void describe(struct row *row, const struct call *call) {
    static const char NAMES[][ROUTINES][sizeof row->name - 1] = {REAL_NAMES, COMPLEX_NAMES};
    row->name[0] = "sdcz"[call->type];
    memcpy(row->name + 1, NAMES[call->type >= TYPE_C][call->routine], sizeof **NAMES);
    row->routine = call->routine, row->type = call->type, row->outcome = call->outcome;
    row->on_host = call->device < 0, row->stays_on_host = call->stays_on_host, row->ran_on_gpu = ran_on_gpu(call);
}

static word to_three_bits(word size) {
    const int shift = size >> 3 ? 61 - __builtin_clzll((uint64_t)size) : 0;
    return (word)((((uint64_t)size + (UINT64_C(1) << shift >> 1)) >> shift) << shift);
}

// Once the table is half full, new shapes are rounded, so that like ones share a row. Empty calls have no shape.
static struct row *row_by_shape(const struct call *call, bool rounded) {
    word key[] = {call->m, call->n, call->k, call->batch, call->routine + 1, call->type, call->outcome,
                  call->device < 0, call->stays_on_host, ran_on_gpu(call), rounded, call->inner_work != 0};
    for (int axis = 0; axis < 4; axis++) key[axis] = !call->work ? 0 : rounded ? to_three_bits(key[axis]) : key[axis];
    const uint64_t hash = hashed(key, LENGTH(key));
    for (uint64_t probe = 0; probe < PROBES; probe++) {
        struct row *row = &ledger->by_shape[(hash + probe) % SHAPES];
        word owner = row->key;
        if (!owner && !rounded && call->work && ledger->shapes > SHAPES / 2) break;
        if (!owner && atomic_compare_exchange_strong(&row->key, &owner, (word)hash)) {
            describe(row, call);
            row->m = key[0];
            row->n = key[1];
            row->k = key[2];
            row->batch = key[3];
            row->rounded = rounded;
            memcpy(row->why, call->why, sizeof row->why);
            ledger->shapes++;
            return row;
        }
        if (owner == (word)hash) return row;
    }
    return rounded ? NULL : row_by_shape(call, true);
}

static struct row *row_of_any_shape(const struct call *call) {
    if (!lane) lane = (int)(hashed(&(word){syscall(SYS_gettid)}, 1) % LANES) + 1;
    const int kind = (call->routine * TYPE_UNKNOWN + call->type) * 2 + (call->outcome > NATIVE);
    struct row *row = &ledger->of_any_shape[(lane - 1) * ROUTINES * TYPE_UNKNOWN * 2 + kind];
    if (!row->key && !atomic_exchange(&row->key, 1)) describe(row, call);
    return row;
}

// Returns the call's row, and in `clock` the sum of times to which it was added.
static struct row *add(const struct call *call, word calls, word nanoseconds, _Atomic word **clock) {
    struct row *row = call->tiny ? NULL : row_by_shape(call, false);
    if (!row) row = row_of_any_shape(call);
    *clock = atomic_fetch_add(&row->calls, calls) ? &row->later_nanoseconds : &row->first_nanoseconds;
    if (nanoseconds) **clock += nanoseconds;
    if (!calls) return row;
    if (atomic_fetch_add(&row->work, call->work) + call->work < call->work) row->work_carries++;
    if (call->inner_work) row->inner_work += call->inner_work;
    if (call->compile_nanoseconds) row->compile_nanoseconds += call->compile_nanoseconds;
    if (call->start_nanoseconds) row->start_nanoseconds += call->start_nanoseconds;
    if (call->native_nanoseconds) row->native_nanoseconds += call->native_nanoseconds;
    if (call->saving_in_passing) row->saving_in_passing += call->saving_in_passing;
    if (call->native_entries) row->native_entries += call->native_entries;
    if (call->normwise_saving) row->normwise_saving += call->normwise_saving;
    return row;
}

void start_counting(struct call *call) {
    call->tiny = !call->forced && call->work && call->work < TINY_WORK && ++tiny_calls.seen > BEFORE_SAMPLING;
    call->weight = !call->tiny ? 1 : tiny_calls.until_sample-- > 0 ? 0 : TINY_SAMPLE_STEP;
    if (call->weight == TINY_SAMPLE_STEP) tiny_calls.until_sample = TINY_SAMPLE_STEP - 1;
    if (!sign_in()) return;
    if (call->device >= 0) start_gpu_clock(call);
    if (call->weight) call->began = now();
}

void count(const struct call *call, bool succeeded) {
    static _Thread_local struct row unread;  // A process with no ledger counts here.
    const word nanoseconds = signed_in && call->weight ? (now() - call->began) * call->weight : 0;
    _Atomic word *clock = &unread.first_nanoseconds;
    struct row *row = signed_in ? add(call, 1, nanoseconds, &clock) : &unread;
    if (call->start_event) stop_gpu_clock(call, clock, nanoseconds);
    if (call->outcome == DRY_RUN && succeeded && has_samples && row->m) sample(call, ledger, row);
    if (!call->tiny || call->routine != GEMM) return;
    tiny_calls.products[call->type] = &row->calls;
    if (tiny_calls.work) row->work += tiny_calls.work;
    tiny_calls.work = 0;
}

// Returns the call that Python has described. Like an offer, it has no library to ask for its stream.
static struct call call_from_python(const void *request) {
    static struct symbol symbol = {.convention = OFFER};
    static const struct origin origin;
    struct call call = {.symbol = &symbol, .origin = &origin, .has_factors = true};
    memcpy(&call, request, REQUEST_BYTES);
    return call;
}

// Counts a call whose time Python gives: one that a program makes to ozaki itself (meter.py), or one that JAX makes
// for itself (xla/counting.py). With no `calls`, only time is added.
EXPORTED void ozaki_count(const void *request, word calls, word nanoseconds) {
    const struct call call = call_from_python(request);
    if (!sign_in()) return;
    struct row *row = add(&call, calls, nanoseconds, &(_Atomic word *){NULL});
    if (call.outcome == DRY_RUN && calls && has_samples && row->m) sample(&call, ledger, row);
}

static _Thread_local struct call timed_call;

// These two time and count a call that ozaki takes from JAX. The second reads the request again, for its answer.
EXPORTED void ozaki_start_timing(const void *request) {
    timed_call = call_from_python(request);
    start_counting(&timed_call);
}

EXPORTED void ozaki_stop_timing(const void *request) {
    memcpy(&timed_call, request, REQUEST_BYTES);
    count(&timed_call, true);
}
