#include "arguments.h"

#include "handles.h"

enum { CBLAS_ROW_MAJOR = 101, CBLAS_COLUMN_MAJOR };

// Returns the one type that a generic routine's arguments name, if they name only one.
static enum type stated_type(const struct call *call) {
    const enum type type = cuda_type(call->operands[0].type);
    const bool is_mixed = call->routine == GEMM && (cuda_type(call->operands[GEMM_B].type) != type ||
                                                    cuda_type(call->operands[GEMM_C].type) != type);
    return is_mixed ? TYPE_UNKNOWN : type;
}

// A call is NOT_OURS, and is not counted, if it has a type that ozaki lacks or only asks about its workspace.
enum reading read_arguments(struct call *call) {
    const struct symbol *symbol = call->symbol;
    call->routine = (int8_t)symbol->routine;
    call->type = (int8_t)symbol->type;
    call->listed = symbol->listed;
    call->has_no_status = symbol->convention <= LEGACY_CUBLAS;
    call->has_no_original = !call->origin->original && symbol->convention != OFFER;
    call->width = (int8_t)call->origin->width;
    call->device = symbol->convention >= LEGACY_CUBLAS ? 0 : -1;
    if (!call->width) return ILLEGAL;

    call->batch = symbol->batched ? integer_value(call, call->batch) : 1;
    bool agrees = true;
    if (symbol->convention == CUBLAS_LT) agrees = read_descriptors(call);
    else if (symbol->type == TYPE_UNKNOWN) call->type = (int8_t)stated_type(call);
    if (call->type == TYPE_UNKNOWN) return NOT_OURS;
    if (symbol->convention == CBLAS) {
        const int32_t order = (int32_t)call->order;
        agrees = order == CBLAS_ROW_MAJOR || order == CBLAS_COLUMN_MAJOR;
        for (int index = 0; index < MOST_OPERANDS; index++) call->operands[index].row_major = order == CBLAS_ROW_MAJOR;
    }
    return agrees && call->batch >= 0 ? symbol->read(call) : ILLEGAL;
}
