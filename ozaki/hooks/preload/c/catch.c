#include "catch.h"

#include "arguments.h"
#include "driver.h"
#include "handles.h"
#include "helper.h"
#include "jacobi.h"
#include "last_resort.h"
#include "ledger.h"
#include "operands.h"
#include "originals.h"
#include "python.h"
#include "queries.h"
#include "warnings.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

// No card gains below so many real multiply-adds. Host operands must also cross to it, and beat every core.
#define LEAST_DEVICE_WORK (UINT64_C(1) << 24)
#define LEAST_HOST_WORK_PER_CORE (UINT64_C(1) << 25)
#define LEAST_XLA_WORK (UINT64_C(1) << 27)  // A call from XLA must also pay for its callback.

_Thread_local bool inside;
// An illegal call is counted at once and leaves `inside` alone, since an error handler may never return.
static _Thread_local bool refusing;

// While the original of a decomposition runs, this sums up the calls inside it that were emulated. It is not kept in
// that call's own frame, out of which a signal's handler may jump.
static _Thread_local struct enclosure {
    bool is_open, ran_on_gpu;
    int8_t outcome;
    uint64_t work;
    word native_entries, compile_nanoseconds, start_nanoseconds, saving;
} enclosure;

static struct {
    bool dry, forced[2];      // The second is for single and for double precision.
    const char *obstacle[2];  // These are for host and for device operands.
    uint64_t least_host_work;
} options;
static atomic_bool has_options, helper_has_no_gpu, has_jax_on_gpu;
static _Atomic uint64_t declined_shapes[4096], taken_shapes[4096];

static void read_options(void) {
    const char *method = variable("OZAKI_METHOD"), *accuracy = variable("OZAKI_ACCURACY");
    const bool named = strstr(method, "ozaki") || strstr(accuracy, "exact");
    options.dry = *variable("OZAKI_DRY_RUN");
    options.forced[0] = !options.dry && (named || atoi(accuracy) > 24);
    options.forced[1] = !options.dry && (named || atoi(accuracy) > 53);

    cpu_set_t cores;
    const int count = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    const bool has_gpu = !access("/dev/nvidiactl", F_OK) || !access("/dev/dxg", F_OK);
    options.least_host_work = LEAST_HOST_WORK_PER_CORE * (uint64_t)count;
    if (!has_gpu) options.obstacle[0] = "there is no GPU";
    if (strstr(variable("OZAKI_DEVICE"), "cpu")) options.obstacle[0] = "device=\"cpu\"";
    if (strstr(method, "native")) options.obstacle[0] = options.obstacle[1] = "method=\"native\"";
    has_options = true;
}

static void have_options(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!has_options) pthread_once(&once, read_options);
}

// Interval arithmetic sets the rounding, and relies on the BLAS to follow it.
static bool rounds_to_nearest(void) {
#if defined(__x86_64__)
    return !(__builtin_ia32_stmxcsr() & 0x6000);
#elif defined(__aarch64__)
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    return !(control & 0xc00000);
#else
    volatile double one = 1, tiny = 0x1p-60;
    return one + tiny == one && one - tiny == one;
#endif
}

// Returns a hash of all that the choice between ozaki and the original follows from.
static uint64_t shape_key(const struct call *call) {
    const word words[] = {call->routine + 1, call->type,   call->m,    call->n, call->k,
                          call->batch,       call->device, call->side, call->operands[0].row_major};
    return hashed(words, LENGTH(words));
}

static void pass_on(struct call *call, enum outcome outcome, const char *why) {
    call->outcome = (int8_t)outcome;
    strncpy(call->why, why, sizeof call->why - 1);
    if (call->forced) warn_once(call, why);
}

static void offer_host_call(struct call *call) {
    if (!call->has_no_original && !rounds_to_nearest())
        return pass_on(call, UNSAFE, "the program has set a directed rounding");
    if (helper_has_no_gpu && !call->forced && !call->has_no_original)
        return pass_on(call, DECLINED, "no GPU can be used");
    call->current_gpu = (int8_t)(call->forced && options.obstacle[0] ? -1 : current_gpu());
    const unsigned exceptions = offer_to_helper(call);
    if (call->refused == EVERY_CALL) helper_has_no_gpu = true;
    inside = false;  // A trap's handler may never return.
    raise_exceptions(exceptions);
    inside = true;
}

static void offer_device_call(struct call *call, uint64_t key) {
    if (is_captured(call->stream)) return pass_on(call, UNSAFE, "its stream is being captured");
    _Atomic uint64_t *taken = &taken_shapes[key % LENGTH(taken_shapes)];
    call->is_new_shape = *taken != key;
    const char *obstacle = offer_to_python(call);
    if (obstacle) pass_on(call, UNSAFE, obstacle);
    else if (call->outcome >= NATIVE) *taken = key;
}

static __attribute__((noinline)) void offer_large_call(struct call *call) {
    if (call->device >= 0) {
        if (!read_stream(call) || !read_modes(call))
            return pass_on(call, NOT_UNDERSTOOD,
                           "it asks for a lower precision, or for more than a product and a bias");
        const int device = current_gpu();
        call->device = (int8_t)(device > 0 ? device : 0);
    }
    const uint64_t key = shape_key(call);
    _Atomic uint64_t *declined = &declined_shapes[key % LENGTH(declined_shapes)];
    if (*declined == key && !call->has_no_original) {
        call->outcome = DECLINED;
        return;
    }
    const word began = now();
    if (call->device >= 0) offer_device_call(call, key);
    else offer_host_call(call);
    if (call->refused == THIS_SHAPE) *declined = key;
    call->start_nanoseconds = call->ready_at ? call->ready_at - began : 0;
    // Examining a call has cost nothing if the GPU had earlier work to do all the while.
    if (call->outcome < NATIVE && !(call->outcome == DECLINED && call->device >= 0 && is_busy(call->stream)))
        call->saving_in_passing = began + call->start_nanoseconds + call->compile_nanoseconds - now();
}

static void offer(struct call *call, bool is_takeable) {
    const bool on_gpu = call->device >= 0;
    // A program that has no original looked for an optional BLAS, and found us.
    if (call->has_no_original && !on_gpu && is_takeable) offer_large_call(call);
    else if (!call->work) call->outcome = EMPTY;
    else if (options.dry) call->outcome = DRY_RUN;
    else if (!call->forced && call->work < (on_gpu ? LEAST_DEVICE_WORK : options.least_host_work))
        call->outcome = SMALL;
    else if (!call->forced && options.obstacle[on_gpu]) pass_on(call, DECLINED, options.obstacle[on_gpu]);
    else if (!is_takeable) pass_on(call, DECLINED, "ozaki does not have this form of the routine");
    else offer_large_call(call);
}

// Nothing inside a small call, or in a dry run, would be taken.
static void open_enclosure(struct call *call) {
    call->encloses = call->outcome == DECLINED || call->outcome == UNSAFE || call->outcome == FAILED;
    if (call->encloses) enclosure = (struct enclosure){.is_open = true};
}

static void close_enclosure(struct call *call) {
    enclosure.is_open = false;
    call->compile_nanoseconds += enclosure.compile_nanoseconds, call->start_nanoseconds += enclosure.start_nanoseconds;
    call->saving_in_passing += enclosure.saving;
    if (!enclosure.work) return;
    call->outcome = enclosure.outcome, call->ran_on_gpu = enclosure.ran_on_gpu;
    call->inner_work = enclosure.work, call->native_entries = enclosure.native_entries;
}

// A call inside an enclosure has no events of its own, so on a GPU only the cost model can tell what it has saved.
static word enclosed_saving(const struct call *call, word nanoseconds) {
    if (call->outcome < NATIVE) return call->saving_in_passing;
    if (call->device >= 0) return call->modelled_saving;
    return call->native_nanoseconds - (nanoseconds - call->compile_nanoseconds - call->start_nanoseconds);
}

// A call inside an enclosure is offered like any other, but is not counted. Another decomposition is left alone, since
// the outer one may have been passed on for its accuracy, but the products inside that are offered in their turn.
static void take_up_enclosed(struct call *call) {
    if (call->symbol->is_decomposition || read_arguments(call) != LEGAL) return;
    call->is_enclosed = true, enclosure.is_open = false;
    call->forced = options.forced[call->type & 1];
    const word began = now();
    offer(call, true);
    enclosure.compile_nanoseconds += call->compile_nanoseconds, enclosure.start_nanoseconds += call->start_nanoseconds;
    enclosure.saving += enclosed_saving(call, now() - began);
    if (call->outcome <= NATIVE) return;
    enclosure.outcome = call->outcome, enclosure.ran_on_gpu = call->ran_on_gpu;
    enclosure.work += call->work, enclosure.native_entries += call->native_entries;
}

static void take_up(struct call *call) {
    have_options();
    const enum reading reading = read_arguments(call);
    call->illegal = reading == ILLEGAL;
    call->counted = reading != NOT_OURS && !(call->illegal && refusing);
    if (!call->counted) return;
    call->forced = options.forced[call->type & 1];
    refusing = call->illegal;
    start_counting(call);
    if (!call->illegal) {
        offer(call, reading == LEGAL);
        if (call->symbol->is_decomposition) open_enclosure(call);
        return;
    }
    if (!call->width) pass_on(call, NOT_UNDERSTOOD, "the size of its integers is unknown");
    call->outcome = NOT_UNDERSTOOD;
    call->m = call->n = call->k = call->batch = 0;
    count(call, false);
}

void *begin(struct call *call, void *caller) {
    enum { NOT_INITIALIZED = 1 };
    const int callers_errno = errno;
    call->origin = origin_of(call->symbol, caller);
    if (!call->origin->original && call->symbol->convention == FORTRAN && answer_query(call)) {
        errno = callers_errno;
        return NULL;
    }
    // JAX's solvers are taken or listed whole as JAX lowers them, so the products inside them are left alone.
    if (!inside && !(has_jax_on_gpu && call->origin->is_cusolver)) {
        inside = true;
        take_up(call);
        inside = call->counted && !call->illegal;
    } else if (enclosure.is_open) {
        take_up_enclosed(call);
    }
    if (call->parameters) note_jacobi_call(call->parameters, call->outcome >= NATIVE);
    errno = callers_errno;
    if (call->outcome >= NATIVE) return NULL;
    if (!call->origin->original && call->symbol->convention <= CBLAS) {
        void *routine = last_resort(call->symbol);
        errno = callers_errno;
        if (routine) return routine;
        say("symbol lookup error: undefined symbol: ", call->symbol->name, NULL);
        _exit(127);  // The loader would have done the same.
    }
    call->status = NOT_INITIALIZED;  // An offer, or a call to a CUDA library that is not loaded, returns this.
    return call->origin->original;
}

int end(struct call *call, int status) {
    if (call->is_enclosed) enclosure.is_open = true;
    if (call->encloses) close_enclosure(call);
    if (call->counted) {
        const int callers_errno = errno;
        // An offer that is refused comes back as an ordinary call, and is counted then.
        if (!call->illegal && (call->symbol->convention != OFFER || call->outcome >= NATIVE))
            count(call, call->has_no_status || !status);
        inside = refusing = false;
        errno = callers_errno;
    }
    return status;
}

// ozaki's own functions use this, since their native products come back through our symbols.
EXPORTED bool ozaki_set_inside(bool now_inside) {
    const bool before = inside;
    inside = now_inside;
    return before;
}

// Returns the least work of a double-precision host call that could be taken, so that the Python hook offers no other.
EXPORTED uint64_t ozaki_least_host_work(void) {
    have_options();
    if (options.forced[1]) return 1;
    return options.dry || options.obstacle[0] || helper_has_no_gpu ? UINT64_MAX : options.least_host_work;
}

// Returns the least work of a call of JAX's for which the Python hook should import ozaki. On a CPU that is only worth
// doing in a dry run whose forecast is for another machine's card.
EXPORTED uint64_t ozaki_least_xla_work(bool is_double, bool on_gpu) {
    have_options();
    if (options.forced[is_double]) return 1;
    if (!is_double || options.obstacle[1]) return UINT64_MAX;
    if (on_gpu) return LEAST_XLA_WORK;
    return options.dry && (options.obstacle[0] || *variable("OZAKI_PROFILE")) ? LEAST_DEVICE_WORK : UINT64_MAX;
}

// The Python hook calls this once JAX has compiled for a GPU.
EXPORTED void ozaki_note_jax_on_gpu(void) { has_jax_on_gpu = true; }
