// Reads a call's arguments, by whichever convention they came, and checks them as the reference BLAS does.
// The inline functions are the steps of the readers that generator.py writes. None touches a floating-point flag.
#pragma once
#include "call.h"

#include <string.h>

typedef unsigned __int128 wide;

enum flag_in_cuda { INDEX, REVERSED_INDEX, LETTER };

enum reading read_arguments(struct call *call);

// Returns whether these are the first and the last of some eigenvalues, counted from 1.
static inline bool is_index_range(word first, word last, word n) {
    return 1 <= first && first <= larger(n, 1) && smaller(n, first) <= last && last <= n;
}

static inline word integer_value(const struct call *call, word given) {
    if (call->symbol->convention != FORTRAN) return call->width == 8 ? given : (int32_t)given;
    return !given ? -1 : call->width == 8 ? *(const int64_t *)given : *(const int32_t *)given;
}

// Returns the index of a flag's letter, or a negative number if it has none.
static inline word flag_value(const struct call *call, word given, const char *letters, int first_in_cblas,
                              enum flag_in_cuda in_cuda) {
    const enum convention convention = call->symbol->convention;
    const word choices = (word)strlen(letters);
    if (convention == FORTRAN || convention == OFFER || convention == LEGACY_CUBLAS || in_cuda == LETTER) {
        const int case_bit = convention == CUSOLVER ? 0 : 0x20;
        const int letter = (convention == FORTRAN ? *(const char *)given : (char)given) & ~case_bit;
        word value = choices - 1;
        while (value >= 0 && letters[value] != letter) value--;
        return value;
    }
    const word value = (word)(int32_t)given - (convention == CBLAS ? first_in_cblas : 0);
    if (value < 0 || value >= choices) return -1;
    return convention != CBLAS && in_cuda == REVERSED_INDEX ? choices - 1 - value : value;
}

static inline uint8_t scalar_bytes(const struct call *call, bool is_real) {
    return (uint8_t)(real_bytes(call) * (call->type >= TYPE_C && !is_real ? 2 : 1));
}

// Returns false only for a scalar on the host that is zero.
static inline bool may_be_nonzero(const struct call *call, word address, size_t size) {
    if (call->device >= 0) return true;
    for (size_t offset = 0; offset < size; offset += real_bytes(call)) {
        uint64_t of_double = 0;
        uint32_t of_single = 0;
        if (real_bytes(call) == 8) memcpy(&of_double, (const char *)address + offset, 8);
        else memcpy(&of_single, (const char *)address + offset, 4);
        if (of_double << 1 || of_single << 1) return true;
    }
    return false;
}

// Gives an operand the shape that it has before its transposition, and returns whether it can have that.
static inline bool describe_operand(struct call *call, int index, word rows, word columns, bool transposed,
                                    bool has_leading, enum part part, enum element element, bool is_read,
                                    bool is_written) {
    struct operand *operand = &call->operands[index];
    if (!operand->is_given) return true;
    operand->rows = transposed ? columns : rows;
    operand->columns = transposed ? rows : columns;
    operand->part = (int8_t)part, operand->element = (int8_t)element;
    operand->is_read = is_read, operand->is_written = is_written;
    const word run = operand->row_major ? operand->columns : operand->rows, least = run > 1 ? run : 1;
    operand->leading = has_leading ? integer_value(call, operand->leading) : least;
    return operand->leading >= least && (operand->address || !rows || !columns);
}

// Drops an operand that this call does not touch, and returns whether its leading dimension is legal.
static inline bool leave_out_operand(struct call *call, int index, bool has_leading) {
    const word leading = call->operands[index].leading;
    call->operands[index] = (struct operand){0};
    return !has_leading || integer_value(call, leading) >= 1;
}

// Returns false if the sizes are so large that the work is taken as unlimited.
static inline bool set_sizes(struct call *call, word m, word n, word k) {
    call->m = m, call->n = n, call->k = k;
    if (!((m | n | k | call->batch) >> 40)) return true;
    call->work = m && n && k && call->batch ? UINT64_MAX - 1 : 0;
    return false;
}

static inline void set_work(struct call *call, wide multiply_adds) {
    if (!(multiply_adds >> 64)) multiply_adds *= (wide)call->batch * (call->type >= TYPE_C ? 4 : 1);
    call->work = multiply_adds >= UINT64_MAX ? UINT64_MAX - 1 : (uint64_t)multiply_adds;
}
