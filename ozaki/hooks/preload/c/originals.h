// Finds the routine that the dynamic loader would have given a caller, had this library not come first.
#pragma once
#include "call.h"

extern atomic_uint unloads HIDDEN;

// Returns NULL if the origin has yet to be looked up.
static inline const struct origin *known_origin(const struct symbol *symbol, void *caller) {
    for (const struct origin *origin = symbol->origins; origin && origin->unloads == unloads; origin = origin->next)
        if (origin->start <= (uintptr_t)caller && (uintptr_t)caller < origin->end) return origin;
    return NULL;
}

const struct origin *origin_of(struct symbol *symbol, void *caller);
