#include "jacobi.h"

#include "originals.h"

enum { SUCCESS, NOT_INITIALIZED };

// A program that never destroys these objects fills the list, and then they are forgotten in turn.
static _Atomic word taken[256];
static atomic_size_t forgotten;

static _Atomic word *place_of(word parameters) {
    for (size_t index = 0; parameters && index < LENGTH(taken); index++)
        if (taken[index] == parameters) return &taken[index];
    return NULL;
}

void note_jacobi_call(word parameters, bool was_taken) {
    _Atomic word *place = place_of(parameters);
    if (place && !was_taken) *place = 0;
    if (place || !was_taken) return;
    for (size_t index = 0; index < LENGTH(taken); index++)
        if (atomic_compare_exchange_strong(&taken[index], &(word){0}, parameters)) return;
    taken[forgotten++ % LENGTH(taken)] = parameters;
}

static int ask_original(struct symbol *symbol, void *caller, word handle, word parameters, void *answer) {
    int (*original)(word, word, void *) = origin_of(symbol, caller)->original;
    return original ? original(handle, parameters, answer) : NOT_INITIALIZED;
}

EXPORTED int cusolverDnXgesvdjGetResidual(word handle, word parameters, double *residual) {
    static struct symbol symbol = {.name = "cusolverDnXgesvdjGetResidual", .convention = CUSOLVER, .width = 4};
    if (!residual || !place_of(parameters)) return ask_original(&symbol, CALLER, handle, parameters, residual);
    *residual = 0;
    return SUCCESS;
}

EXPORTED int cusolverDnXgesvdjGetSweeps(word handle, word parameters, int *sweeps) {
    static struct symbol symbol = {.name = "cusolverDnXgesvdjGetSweeps", .convention = CUSOLVER, .width = 4};
    if (!sweeps || !place_of(parameters)) return ask_original(&symbol, CALLER, handle, parameters, sweeps);
    *sweeps = 0;
    return SUCCESS;
}

EXPORTED int cusolverDnDestroyGesvdjInfo(word parameters) {
    static struct symbol symbol = {.name = "cusolverDnDestroyGesvdjInfo", .convention = CUSOLVER, .width = 4};
    int (*original)(word) = origin_of(&symbol, CALLER)->original;
    note_jacobi_call(parameters, false);
    return original ? original(parameters) : NOT_INITIALIZED;
}
