#include "samples.h"

#include "driver.h"
#include "handles.h"

#include <string.h>

#define LEAST_SAMPLED_WORK (UINT64_C(1) << 26)

// A stream's queue is finite, and a program that has blocked its stream must not find that filled by us.
enum { MOST_IN_FLIGHT = 8 };

// Describes a part of an operand as a factor, whose columns run along the inner axis of the product.
struct factor {
    const char *start;
    word rows, columns, row_bytes, column_bytes;
};

static word entry_bytes(const struct call *call) { return (word)real_bytes(call) * (call->type >= TYPE_C ? 2 : 1); }

static struct factor factor_of(const struct call *call, int index, bool transposed, word member) {
    const struct operand *operand = &call->operands[index];
    const word entry = entry_bytes(call), leading = operand->leading * entry;
    const bool lies_by_rows = (bool)operand->row_major != transposed;
    if (!operand->is_read) return (struct factor){0};
    return (struct factor){(const char *)operand->address + member * operand->stride * entry,
                           transposed ? operand->columns : operand->rows, transposed ? operand->rows : operand->columns,
                           lies_by_rows ? leading : entry, lies_by_rows ? entry : leading};
}

static struct factor columns_of(struct factor factor, word first, word count) {
    if (factor.start) factor.start += first * factor.column_bytes;
    factor.columns = count;
    return factor;
}

// Returns the block below the first `half` of the diagonal, or else the one above the rest.
static struct factor off_diagonal(struct factor factor, word half, bool is_below) {
    if (factor.start && is_below) factor.start += half * factor.row_bytes;
    factor.rows = is_below ? factor.rows - half : half;
    return is_below ? columns_of(factor, 0, half) : columns_of(factor, half, factor.columns - half);
}

// Finds the factors of the call's product, or of a solver's largest update. Only stored triangles are used.
// Returns false for a routine whose speed does not depend on its data in that way.
static bool find_factors(const struct call *call, word member, struct factor factors[2]) {
    const word half = call->k / 2;
    switch (call->has_factors ? GEMM : call->routine) {
    case GEMM:
        factors[0] = factor_of(call, GEMM_A, call->trans_a, member);
        factors[1] = factor_of(call, GEMM_B, !call->trans_b, member);
        break;
    case SYRK: case HERK:
        factors[0] = factors[1] = factor_of(call, SYRK_A, call->trans, member);
        break;
    case SYR2K: case HER2K:
        factors[0] = factor_of(call, SYR2K_A, call->trans, member);
        factors[1] = factor_of(call, SYR2K_B, call->trans, member);
        break;
    case SYMM: case HEMM: case TRMM: case TRSM: {  // Each has its square operand first, and the other second.
        const bool transposed = !call->trans != !call->side, is_below = (bool)call->lower != transposed;
        factors[0] = off_diagonal(factor_of(call, TRSM_A, transposed, member), half, is_below);
        factors[1] = columns_of(factor_of(call, TRSM_B, !call->side, member), is_below ? 0 : half, factors[0].columns);
        break;
    }
    case GETRF: case GETRI: case GESV:
        factors[0] = off_diagonal(factor_of(call, GETRF_A, false, member), half, true);
        factors[1] = off_diagonal(factor_of(call, GETRF_A, true, member), half, true);
        break;
    default:
        return false;
    }
    return factors[0].start && factors[1].start && factors[0].columns;
}

// Copies evenly spaced entries. Returns whether that was done or queued.
static bool gather(const struct call *call, char *to, const char *from, word count, word pitch) {
    enum { HOST_MEMORY = 1, ANY_MEMORY = 4 };
    const size_t entry = (size_t)entry_bytes(call);
    if (call->device < 0) {
        for (word index = 0; index < count; index++) memcpy(to + (size_t)index * entry, from + index * pitch, entry);
        return true;
    }
    const struct copy_2d copy = {{.kind = ANY_MEMORY, .device = from, .pitch = (size_t)pitch},
                                 {.kind = HOST_MEMORY, .host = to, .pitch = entry}, entry, (size_t)count};
    return !cuMemcpy2DAsync_v2(&copy, call->stream);
}

// Returns the row that has this place in a factor's sample. Each pair of rows comes from one band of the factor, and
// shares a slab, so that it shows whether zeros line up in blocks.
static word sampled_row(const struct call *call, word rows, word place) {
    if (call->has_factors) return place % SAMPLE_ROWS;
    const word pair = place / 2, pairs = SAMPLE_ROWS / 2;
    const word jitter = (word)(hashed((word[]){pair, call->m, call->n}, 3) % (uint64_t)rows);
    const word first = (pair % pairs * rows + jitter) / pairs, top = first - first % SAMPLED_SLAB;
    const word height = rows - top < SAMPLED_SLAB ? rows - top : SAMPLED_SLAB;
    return place % 2 ? top + (first - top + height * 3 / 8) % height : first;
}

// Long rows are thinned, by a step that is odd so as not to fall in with a structure of the matrix.
static void copy_rows(const struct call *call, const struct factor factors[2], word step, word columns, char *to) {
    for (word place = 0; place < 2 * SAMPLE_ROWS; place++, to += columns * entry_bytes(call)) {
        const struct factor *factor = &factors[place / SAMPLE_ROWS];
        const char *row = factor->start + sampled_row(call, factor->rows, place) * factor->row_bytes;
        if (!gather(call, to, row, columns, step * factor->column_bytes)) return;
    }
}

// Returns a place in which to note a sample that is on its way from the GPU, unless too many are.
static volatile uint32_t *_Atomic *place_in_flight(void) {
    static volatile uint32_t *_Atomic last_words[MOST_IN_FLIGHT];
    for (size_t index = 0; index < MOST_IN_FLIGHT; index++)
        if (!last_words[index] || *last_words[index] != NOT_ARRIVED) return &last_words[index];
    return NULL;
}

// A shape is sampled less and less often. As the ledger fills, it must also have a growing share of all the work.
static bool is_due(const struct call *call, struct ledger *ledger, struct row *row) {
    const word taken = ledger->samples_taken;
    const uint64_t all_work = ledger->sampled_work += call->work / LEAST_SAMPLED_WORK;
    const bool matters = row->work / LEAST_SAMPLED_WORK >= all_work * (uint64_t)taken / (64 * SAMPLES);
    return taken < SAMPLES && row->calls >= row->next_sample && (matters || row->work_carries);
}

static void take_sample(const struct call *call, struct ledger *ledger, struct row *row,
                        volatile uint32_t *_Atomic *in_flight) {
    struct factor factors[2];
    const word calls = row->calls;
    if (!find_factors(call, (word)(hashed(&calls, 1) % (uint64_t)call->batch), factors)) return;
    const word number = ledger->samples_taken++;
    if (number >= SAMPLES) return;
    row->next_sample = calls + 1 + calls * number * number * number / (SAMPLES * SAMPLES * SAMPLES);

    const word step = (factors[0].columns + SAMPLE_COLUMNS - 1) / SAMPLE_COLUMNS | 1;
    const word columns = (factors[0].columns + step - 1) / step, bytes = 2 * SAMPLE_ROWS * columns * entry_bytes(call);
    char *values = (char *)ledger + SAMPLES_START + number * SAMPLE_BYTES;
    volatile uint32_t *last_word = (uint32_t *)(values + bytes) - 1;
    *last_word = NOT_ARRIVED;
    ledger->samples[number].key = row->key;
    ledger->samples[number].call = calls;
    ledger->samples[number].columns = columns;
    if (in_flight) {
        // A copy to memory that is not pinned would wait for the stream.
        if (cuMemHostRegister_v2(values, (size_t)bytes, 0)) return;
        *in_flight = last_word;
    }
    copy_rows(call, factors, step, columns, values);
}

void sample(const struct call *call, struct ledger *ledger, struct row *row) {
    if (call->work < LEAST_SAMPLED_WORK || call->listed || !is_due(call, ledger, row)) return;
    if (call->device < 0) return take_sample(call, ledger, row, NULL);

    struct call on_stream = *call;
    struct thread_state before;
    const struct context context = current_context();
    if (!context.number || !read_stream(&on_stream) || is_captured(on_stream.stream)) return;
    volatile uint32_t *_Atomic *in_flight = place_in_flight();
    if (!in_flight || !enter_context(context, &before)) return;
    take_sample(&on_stream, ledger, row, in_flight);
    leave_context(&before);
}
