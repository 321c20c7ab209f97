// The numbers here are those of the libraries' headers.
#include "handles.h"

#include "originals.h"

// cuBLAS's first interface has one stream for the process, and no way to ask for it. These two change it.
static _Atomic word legacy_stream;

static int call_and_note_stream(struct symbol *symbol, void *caller, word stream) {
    enum { NOT_INITIALIZED = 1 };
    int (*original)(word) = origin_of(symbol, caller)->original;
    const int status = original ? original(stream) : NOT_INITIALIZED;
    if (!status) legacy_stream = stream;
    return status;
}

EXPORTED int cublasSetKernelStream(word stream) {
    static struct symbol symbol = {.name = "cublasSetKernelStream", .convention = LEGACY_CUBLAS, .width = 4};
    return call_and_note_stream(&symbol, CALLER, stream);
}

EXPORTED int cublasShutdown(void) {
    static struct symbol symbol = {.name = "cublasShutdown", .convention = LEGACY_CUBLAS, .width = 4};
    return call_and_note_stream(&symbol, CALLER, 0);
}

enum type cuda_type(word code) {
    switch ((int32_t)code) {
    case 0: return TYPE_S;
    case 1: return TYPE_D;
    case 4: return TYPE_C;
    case 5: return TYPE_Z;
    default: return TYPE_UNKNOWN;
    }
}

enum query { OF_PRODUCT, OF_LAYOUT };
enum {
    COMPUTE_TYPE,
    SCALE_TYPE,
    POINTER_MODE,
    TRANSA,
    TRANSB,
    TRANSC,
    FILL_MODE,
    EPILOGUE,
    BIAS,
    BIAS_STRIDE = 10,
    BIAS_TYPE = 26
};
enum { DATA_TYPE, ORDER, ROWS, COLUMNS, LEADING, BATCH_COUNT, BATCH_STRIDE, PLANE_OFFSET, BATCH_MODE };
enum { FULL_MATRIX = 2, NO_EPILOGUE = 1, BIAS_EPILOGUE = 4 };

// Returns an attribute of a descriptor, or 0 if this cuBLASLt does not have it yet.
static word attribute(const struct call *call, enum query query, word descriptor, int name, size_t size) {
    int (*get)(word, int, void *, size_t, size_t *) = call->origin->queries[query];
    int32_t narrow = 0;
    word wide = 0;
    get(descriptor, name, size == 4 ? (void *)&narrow : (void *)&wide, size, &(size_t){0});
    return size == 4 ? narrow : wide;
}

static word of_product(const struct call *call, int name, size_t size) {
    return attribute(call, OF_PRODUCT, call->descriptor, name, size);
}

static bool read_layout(const struct call *call, struct operand *matrix) {
    const word layout = matrix->type;
    matrix->rows = attribute(call, OF_LAYOUT, layout, ROWS, 8);
    matrix->columns = attribute(call, OF_LAYOUT, layout, COLUMNS, 8);
    matrix->leading = attribute(call, OF_LAYOUT, layout, LEADING, 8);
    const word order = attribute(call, OF_LAYOUT, layout, ORDER, 4);
    matrix->row_major = order == 1;
    matrix->stride = call->batch > 1 ? attribute(call, OF_LAYOUT, layout, BATCH_STRIDE, 8) : 0;
    return order <= 1 && attribute(call, OF_LAYOUT, layout, BATCH_COUNT, 4) == call->batch;
}

bool read_descriptors(struct call *call) {
    struct operand *const a = &call->operands[GEMM_A], *const b = &call->operands[GEMM_B];
    struct operand *const addend = &call->operands[GEMM_ADDEND], *const c = &call->operands[GEMM_C];
    struct operand *const matrices[] = {a, b, addend, c};
    if (!call->origin->queries[OF_PRODUCT] || !call->origin->queries[OF_LAYOUT] || !call->descriptor) return false;
    enum type type = TYPE_UNKNOWN;
    for (size_t index = 0; index < LENGTH(matrices); index++) {
        if (!matrices[index]->type) return false;
        const enum type own = cuda_type(attribute(call, OF_LAYOUT, matrices[index]->type, DATA_TYPE, 4));
        if (own == TYPE_UNKNOWN || (index && own != type)) return false;
        type = own;
    }
    call->type = (int8_t)type;
    call->batch = attribute(call, OF_LAYOUT, c->type, BATCH_COUNT, 4);
    for (size_t index = 0; index < LENGTH(matrices); index++)
        if (!read_layout(call, matrices[index])) return false;
    addend->is_given = addend->address;  // It may be left out if beta is zero.
    const word trans_a = call->trans_a = of_product(call, TRANSA, 4),
               trans_b = call->trans_b = of_product(call, TRANSB, 4);
    const word m = call->m = c->rows, n = call->n = c->columns, k = call->k = trans_a ? a->rows : a->columns;
    return (trans_a ? a->columns : a->rows) == m && (trans_b ? b->columns : b->rows) == k &&
           (trans_b ? b->rows : b->columns) == n && addend->rows == m && addend->columns == n;
}

// Returns whether cublasLtMatmul is asked for no more than a product and a bias.
static bool read_epilogue(struct call *call) {
    // These attributes are scale pointers, and strides of scalars.
    static const int MUST_BE_ZERO[] = {17, 18, 19, 20, 21, 39, 40};
    for (size_t index = 0; index < LENGTH(MUST_BE_ZERO); index++)
        if (of_product(call, MUST_BE_ZERO[index], 8)) return false;
    for (int index = GEMM_A; index <= GEMM_ADDEND; index++) {
        const word layout = call->operands[index].type;
        if (attribute(call, OF_LAYOUT, layout, PLANE_OFFSET, 8) || attribute(call, OF_LAYOUT, layout, BATCH_MODE, 4))
            return false;
    }
    const word epilogue = of_product(call, EPILOGUE, 4), bias_type = of_product(call, BIAS_TYPE, 4);
    if (epilogue == BIAS_EPILOGUE) {
        const word address = of_product(call, BIAS, 8), stride = of_product(call, BIAS_STRIDE, 8);
        if (!address || call->operands[GEMM_C].row_major) return false;
        if (bias_type != -1 && cuda_type(bias_type) != (enum type)call->type) return false;
        call->operands[GEMM_BIAS] = (struct operand){.address = address, .leading = call->m, .stride = stride,
                                                     .rows = call->m, .columns = 1, .is_given = true, .is_read = true};
    }
    const word pointer_mode = of_product(call, POINTER_MODE, 4);
    call->compute = of_product(call, COMPUTE_TYPE, 4);
    call->scalars_on_device = pointer_mode;
    return (epilogue == NO_EPILOGUE || epilogue == BIAS_EPILOGUE) && pointer_mode <= 1 &&
           cuda_type(of_product(call, SCALE_TYPE, 4)) == (enum type)call->type && !of_product(call, TRANSC, 4) &&
           of_product(call, FILL_MODE, 4) == FULL_MATRIX;
}

static bool computes_in_own_type(const struct call *call) {
    enum { COMPUTE_32F = 68, COMPUTE_64F = 70 };  // Each is followed by its pedantic form.
    const int32_t compute = (int32_t)call->compute;
    return cuda_type(compute) == (enum type)call->type ||
           (compute & ~1) == (call->type & 1 ? COMPUTE_64F : COMPUTE_32F);
}

// A generic routine of cuSOLVER is told the type of each of its arrays of numbers.
static bool has_uniform_types(const struct call *call) {
    for (int index = 0; index < MOST_OPERANDS; index++) {
        const struct operand *operand = &call->operands[index];
        const enum type wanted = (enum type)(operand->element == REAL ? call->type & 1 : call->type);
        if (operand->is_given && operand->element < INTEGER && cuda_type(operand->type) != wanted) return false;
    }
    return true;
}

bool read_stream(struct call *call) {
    int (*get_stream)(word, void *) = call->origin->queries[0];
    if (call->symbol->convention == LEGACY_CUBLAS) call->stream = legacy_stream;
    if (call->symbol->convention != CUBLAS && call->symbol->convention != CUSOLVER) return true;
    return get_stream && !get_stream(call->handle, &call->stream);
}

bool read_modes(struct call *call) {
    enum { TENSOR_OP_MATH = 1, TF32_MATH = 3 };
    if (call->symbol->convention == CUBLAS_LT && !read_epilogue(call)) return false;
    if (call->symbol->convention == CUBLAS) {
        int (*get_pointer_mode)(word, int *) = call->origin->queries[1];
        int (*get_math_mode)(word, int *) = call->origin->queries[2];
        int pointer_mode = 0, math_mode = 0;
        if (!get_pointer_mode || get_pointer_mode(call->handle, &pointer_mode)) return false;
        if (!get_math_mode || get_math_mode(call->handle, &math_mode)) return false;
        if (!(call->type & 1) && ((math_mode & 3) == TENSOR_OP_MATH || (math_mode & 3) == TF32_MATH)) return false;
        call->scalars_on_device = pointer_mode;
    }
    if (call->symbol->type != TYPE_UNKNOWN) return true;
    return computes_in_own_type(call) && (call->symbol->convention != CUSOLVER || has_uniform_types(call));
}
