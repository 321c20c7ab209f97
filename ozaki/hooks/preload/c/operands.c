#include "operands.h"

#include "signals.h"

#include <float.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>

enum { SCALAR_BYTES = 16, ALIGNMENT = 4096, PIECE = 1 << 21, CACHED = 1 << 17, MOST_THREADS = 16, POPULATE_WRITE = 23 };
enum special { HAS_INF = 1, HAS_NAN = 2 };
enum pass { COPY_IN, COPY_OUT, SCAN, POPULATE };

static size_t entry_bytes(const struct call *call, const struct operand *operand) {
    if (operand->element >= INTEGER) return (size_t)call->width;
    return real_bytes(call) * (operand->element == SCALAR && call->type >= TYPE_C ? 2 : 1);
}

static size_t operand_bytes(const struct call *call, const struct operand *operand) {
    return operand->is_given ? (size_t)operand->rows * (size_t)operand->columns * entry_bytes(call, operand) : 0;
}

// Returns an earlier operand that is the very same input, as in a product of a matrix with itself, or else -1.
static int earlier_same_input(const struct call *call, int index) {
    const struct operand *own = &call->operands[index];
    for (int other = 0; other < index && !own->is_written; other++) {
        const struct operand *earlier = &call->operands[other];
        if (earlier->address == own->address && earlier->leading == own->leading && earlier->rows == own->rows &&
            earlier->columns == own->columns && earlier->row_major == own->row_major && earlier->part == own->part &&
            !earlier->is_written)
            return other;
    }
    return -1;
}

void pack_operands(const struct call *call, struct call *packed) {
    size_t end = ALIGNMENT;  // The first page holds alpha and beta.
    packed->alpha = 0, packed->beta = SCALAR_BYTES;
    for (int index = 0; index < MOST_OPERANDS; index++) {
        struct operand *operand = &packed->operands[index];
        const word run = operand->row_major ? operand->columns : operand->rows;
        const int same = earlier_same_input(call, index);
        operand->leading = run > 1 ? run : 1;
        operand->address = same < 0 ? (word)end : packed->operands[same].address;
        if (same < 0) end += (operand_bytes(call, operand) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    packed->bytes = (word)end;
}

// Finds Infs and NaNs by their bits, so that no flag is raised. The first loop is the one that must be quick.
#define DEFINE_SCAN(name, bits, SIGN, INFINITE, LEAST_NORMAL)                                    \
    static unsigned name(const char *bytes, size_t size) {                                       \
        typedef bits __attribute__((may_alias, aligned(1))) loose;                               \
        const loose *numbers = (const loose *)bytes;                                             \
        bits carries = 0;                                                                        \
        unsigned found = 0;                                                                      \
        for (size_t index = 0; index < size / sizeof(bits); index++)                             \
            carries |= (numbers[index] & INFINITE) + LEAST_NORMAL;                               \
        for (size_t index = 0; carries & SIGN && index < size / sizeof(bits); index++) {         \
            const bits magnitude = numbers[index] & ~SIGN;                                       \
            found |= magnitude == INFINITE ? HAS_INF : magnitude > INFINITE ? HAS_NAN : 0;       \
        }                                                                                        \
        return found;                                                                            \
    }
DEFINE_SCAN(scan_doubles, uint64_t, (UINT64_C(1) << 63), (UINT64_C(0x7ff) << 52), (UINT64_C(1) << 52))
DEFINE_SCAN(scan_singles, uint32_t, (UINT32_C(1) << 31), (UINT32_C(0xff) << 23), (UINT32_C(1) << 23))

static unsigned specials_in(const struct call *call, const char *bytes, size_t size) {
    return real_bytes(call) == 8 ? scan_doubles(bytes, size) : scan_singles(bytes, size);
}

// Describes one pass over one operand, whose pieces the threads share among themselves.
struct job {
    const struct call *call;
    const struct operand *operand;
    char *shared;
    enum pass pass;
    _Atomic size_t next;
    atomic_uint seen;
};

static unsigned visit_bytes(const struct job *job, char *own, char *shared, size_t size) {
    if (job->pass == POPULATE) {
        const size_t skipped = -(uintptr_t)own % ALIGNMENT;
        if (size >= skipped + ALIGNMENT)
            madvise(own + skipped, (size - skipped) / ALIGNMENT * ALIGNMENT, POPULATE_WRITE);
        return 0;
    }
    // An input that stays as it is need be scanned only if the result turns out to hold a special value.
    const bool scans = job->operand->element < INTEGER && (job->pass != COPY_IN || job->operand->is_written);
    unsigned seen = 0;
    for (size_t done = 0, step = scans ? CACHED : size; done < size; done += step) {
        const size_t length = size - done < step ? size - done : step;
        if (job->pass == COPY_IN) memcpy(shared + done, own + done, length);
        if (job->pass == COPY_OUT) memcpy(own + done, shared + done, length);
        if (scans) seen |= specials_in(job->call, (job->pass == COPY_OUT ? shared : own) + done, length);
    }
    return seen;
}

// Takes pieces of the packed operand until none is left. A line is a column, or a row if the operand lies by rows.
static void *work(void *argument) {
    struct job *job = argument;
    const struct operand *operand = job->operand;
    const size_t entry = entry_bytes(job->call, operand), total = operand_bytes(job->call, operand);
    const size_t run = (size_t)(operand->row_major ? operand->columns : operand->rows) * entry;
    const size_t pitch = (size_t)operand->leading * entry,
                 line_bytes = operand->part == WHOLE && pitch == run ? total : run;
    const bool starts_at_diagonal = operand->part == (operand->row_major ? UPPER : LOWER);
    for (size_t start; (start = atomic_fetch_add(&job->next, PIECE)) < total;) {
        const size_t stop = start + PIECE < total ? start + PIECE : total;
        for (size_t line = start / line_bytes; line * line_bytes < stop; line++) {
            const size_t base = line * line_bytes;
            size_t first = base + (starts_at_diagonal ? line * entry : 0);
            size_t last = base + (operand->part == WHOLE || starts_at_diagonal ? line_bytes : (line + 1) * entry);
            first = first > start ? first : start, last = last < stop ? last : stop;
            char *own = (char *)operand->address + line * pitch + (first - base);
            const unsigned seen = first < last ? visit_bytes(job, own, job->shared + first, last - first) : 0;
            if (seen) job->seen |= seen;
        }
    }
    return NULL;
}

// One thread would copy at a fraction of the memory's speed. No thread of ours outlasts the pass.
static unsigned run_pass(enum pass pass, const struct call *call, int index, char *shared) {
    struct job job = {call, &call->operands[index], shared, pass, 0, 0};
    pthread_t threads[MOST_THREADS];
    size_t started = 0, wanted = operand_bytes(call, job.operand) / PIECE / 2;
    cpu_set_t cores;
    if (wanted > 1 && !sched_getaffinity(0, sizeof cores, &cores) && (size_t)CPU_COUNT(&cores) < wanted)
        wanted = (size_t)CPU_COUNT(&cores);
    while (started + 1 < wanted && started + 1 < MOST_THREADS && !pthread_create(&threads[started], NULL, work, &job))
        started++;
    work(&job);
    while (started) pthread_join(threads[--started], NULL);
    return job.seen;
}

static unsigned run_passes(enum pass pass, const struct call *call, const struct call *packed, char *shared) {
    sigset_t before;
    unsigned seen = 0;
    block_signals(&before);  // A handler that jumped away would leave the threads at work.
    for (int index = 0; index < MOST_OPERANDS; index++) {
        const struct operand *operand = &call->operands[index];
        const bool is_wanted[] = {[COPY_IN] = operand->is_read, [COPY_OUT] = operand->is_written,
                                  [SCAN] = operand->is_read && !operand->is_written,
                                  [POPULATE] = operand->is_written && !operand->is_read};
        if (is_wanted[pass] && operand_bytes(call, operand) && earlier_same_input(call, index) < 0)
            seen |= run_pass(pass, call, index, shared + packed->operands[index].address);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return seen;
}

unsigned copy_in(const struct call *call, const struct call *packed, char *shared) {
    memset(shared, 0, 2 * SCALAR_BYTES);
    if (call->alpha_bytes) memcpy(shared + packed->alpha, (const void *)call->alpha, call->alpha_bytes);
    if (call->beta_bytes) memcpy(shared + packed->beta, (const void *)call->beta, call->beta_bytes);
    return specials_in(call, shared, 2 * SCALAR_BYTES) | run_passes(COPY_IN, call, packed, shared);
}

void prepare_results(const struct call *call, const struct call *packed, char *shared) {
    if (packed->bytes > PIECE) run_passes(POPULATE, call, packed, shared);
}

unsigned copy_out(const struct call *call, const struct call *packed, char *shared, unsigned seen) {
    const unsigned new = run_passes(COPY_OUT, call, packed, shared) & ~seen;
    // After a failed factorization, the rest of the matrix holds nothing that the original would have computed.
    for (int index = 0; index < MOST_OPERANDS; index++)
        if (call->operands[index].element == STATUS && *(const int32_t *)(shared + packed->operands[index].address))
            return 0;
    return new ? new & ~run_passes(SCAN, call, packed, shared) : 0;
}

// Real operations raise them, so that any trap which the program has enabled is taken too.
void raise_exceptions(unsigned exceptions) {
    volatile double huge = DBL_MAX, infinite = __builtin_inf(), zero = 0;
    if (exceptions & HAS_INF) huge = huge * huge;
    if (exceptions & HAS_NAN) zero = zero * infinite;
}
