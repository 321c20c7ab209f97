// Decides what becomes of each call: most go straight on, and the large ones are offered to ozaki.
#pragma once
#include "ledger.h"
#include "originals.h"

// While a thread is in the original or in ozaki, the calls that it makes are part of that one, and are not counted.
extern _Thread_local bool inside HIDDEN;

// Returns the original routine, unless the work is done or there is none.
void *begin(struct call *call, void *caller);

// Counts the call, and returns its status.
int end(struct call *call, int status);

static inline word size_of(const struct origin *origin, bool by_reference, word given) {
    if (!by_reference) return origin->width == 8 ? given : (int32_t)given;
    return origin->width == 8 ? *(const int64_t *)given : *(const int32_t *)given;
}

// A tiny product on the host may take less time than `begin` and `end` would. So if it is one, this counts it and
// returns the original, after which the caller must clear `inside`.
static inline __attribute__((always_inline)) void *short_cut(const struct symbol *symbol, enum type type,
                                                             bool by_reference, void *caller, word m, word n, word k) {
    if (inside || tiny_calls.until_sample <= 0 || !tiny_calls.products[type]) return NULL;
    const struct origin *origin = known_origin(symbol, caller);
    if (!origin || !origin->width || !origin->original) return NULL;
    m = size_of(origin, by_reference, m), n = size_of(origin, by_reference, n), k = size_of(origin, by_reference, k);
    const uint64_t work = (uint64_t)m * (uint64_t)n * (uint64_t)k * (type >= TYPE_C ? 4 : 1);
    if ((uint64_t)(m | n | k) >= TINY_WORK || !work || work >= TINY_WORK) return NULL;
    atomic_fetch_add_explicit(tiny_calls.products[type], 1, memory_order_relaxed);
    tiny_calls.until_sample--, tiny_calls.work += work;
    inside = true;
    return origin->original;
}
