#include "originals.h"

#include "link_map.h"
#include "warnings.h"

#include <string.h>
#include <sys/mman.h>

static const char *const CUDA_QUERIES[][3] = {
    [CUBLAS] = {"cublasGetStream_v2", "cublasGetPointerMode_v2", "cublasGetMathMode"},
    [CUBLAS_LT] = {"cublasLtMatmulDescGetAttribute", "cublasLtMatrixLayoutGetAttribute"},
    [CUSOLVER] = {"cusolverDnGetStream"},
};

atomic_uint unloads;

// Has dcopy fetch a second entry with a step of 2^32 + 1, which is 1 to a library with 32-bit integers. There is a
// page at either place, so the call is a legal one for both kinds. Returns the width, or 0 if it cannot tell.
static int width_of_copy(void *by_reference, void *by_value) {
    enum { PAGE = 4096, FLAGS = MAP_PRIVATE | MAP_ANONYMOUS };
    void (*fortran_copy)(const void *, void *, const void *, void *, const void *) = by_reference;
    void (*c_copy)(word, void *, word, void *, word) = by_value;
    int64_t *first = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, FLAGS, -1, 0), copied[2] = {0};
    for (int64_t turn = 2; first != MAP_FAILED && turn < 128 && !copied[1]; turn++) {
        const int64_t distance = turn / 2 << 32, length = 2, step = distance + 1, one = 1;
        void *wanted = (void *)((uintptr_t)first + (uintptr_t)(turn % 2 ? 8 * distance : -8 * distance));
        int64_t *second = mmap(wanted, PAGE, PROT_READ | PROT_WRITE, FLAGS, -1, 0);
        if (second == wanted) {
            int64_t *low = turn % 2 ? first : second, *high = turn % 2 ? second : first;
            const int64_t one_point_zero = INT64_C(0x3ff) << 52;
            low[1] = one_point_zero + 4, high[1] = one_point_zero + 8;
            if (c_copy) c_copy(length, low, step, copied, one);
            else fortran_copy(&length, low, &step, copied, &one);
        }
        if (second != MAP_FAILED) munmap(second, PAGE);
    }
    if (first != MAP_FAILED) munmap(first, PAGE);
    return copied[1] & 12;
}

// Returns the bytes in a BLAS's or a LAPACK's integers, or 0 if it cannot tell.
static int integer_width(const struct object *library) {
    void *by_reference = symbol_in(library, "dcopy_"),
         *by_value = by_reference ? NULL : symbol_in(library, "cblas_dcopy");
    if (by_reference || by_value) return width_of_copy(by_reference, by_value);
    void (*get_version)(int64_t *, int64_t *, int64_t *) = symbol_in(library, "ilaver_");
    int64_t version[] = {-1, -1, -1};
    if (get_version) get_version(&version[0], &version[1], &version[2]);
    return !get_version ? 0 : version[0] < 0 ? 4 : 8;
}

// With no `caller`, or if the caller's own libraries lack the symbol, any library that has it must do.
static void *look_up(const struct symbol *symbol, const char *name, const struct object *caller, struct object *definer,
                     bool *is_guessed) {
    struct object own_definer;
    void *global = global_symbol(name, definer), *own = caller ? local_symbol(caller, name, &own_definer) : NULL;
    // The loader prefers a global one that was there already, but CUDA's symbols also name their release.
    const bool was_there = global && own && (was_loaded_at_start(definer) || definer->number < caller->number);
    if (own && (!was_there || symbol->convention >= LEGACY_CUBLAS)) {
        *definer = own_definer;
        return own;
    }
    *is_guessed = !global;
    return global ? global : any_symbol(name, definer);
}

// Another thread may be loading or unloading a library meanwhile, so an answer counts only when it comes twice.
static void *settled_look_up(const struct symbol *symbol, const char *name, const struct object *caller,
                             struct object *definer, bool *is_guessed) {
    void *found = look_up(symbol, name, caller, definer, is_guessed), *before = NULL;
    for (int turn = 0; turn < 8 && (!turn || found != before); turn++) {
        before = found;
        *is_guessed = false;
        found = look_up(symbol, name, caller, definer, is_guessed);
    }
    return found;
}

// A guess does no harm if every library that has the symbol reads integers alike.
static bool has_rival(const struct symbol *symbol, const struct object *chosen, int width) {
    for (struct object other = *chosen; next_object(&other);)
        if (symbol_in(&other, symbol->name) && (!width || width != integer_width(&other))) return true;
    return false;
}

static void find_origin(const struct symbol *symbol, void *caller, struct origin *origin) {
    *origin = (struct origin){(uintptr_t)caller, (uintptr_t)caller + 1, unloads, .width = symbol->width};
    if (symbol->convention == OFFER) return;
    struct object calling, library, other;
    bool is_in_a_file = false, is_guessed = false;
    for (int turn = 0; turn < 3 && !is_in_a_file; turn++)
        is_in_a_file = object_at(caller, &calling, &origin->start, &origin->end);
    origin->is_cusolver = is_in_a_file && symbol->convention >= CUBLAS && symbol_in(&calling, "cusolverDnCreate");
    origin->original = settled_look_up(symbol, symbol->name, is_in_a_file ? &calling : NULL, &library, &is_guessed);
    if (!symbol->width) origin->width = origin->original ? integer_width(&library) : 4;
    if (!origin->original) return;
    if (is_guessed && !symbol->width && has_rival(symbol, &library, origin->width)) {
        say("ozaki: warning: two libraries have ", symbol->name, ", and a caller's own is unknown: it gets the first",
            NULL);
        origin->width = 0;
    }
    for (size_t index = 0; index < LENGTH(origin->queries); index++) {
        const char *query = CUDA_QUERIES[symbol->convention][index];
        if (query) origin->queries[index] = symbol_in(&library, query);
        if (query && !origin->queries[index])
            origin->queries[index] = settled_look_up(symbol, query, &library, &other, &is_guessed);
    }
}

static __attribute__((noinline)) const struct origin *new_origin(struct symbol *symbol, void *caller) {
    static _Thread_local struct origin unkept;
    struct origin *origin = malloc(sizeof *origin);
    find_origin(symbol, caller, origin ? origin : &unkept);
    if (!origin) return &unkept;
    origin->next = symbol->origins;
    while (!atomic_compare_exchange_weak(&symbol->origins, &origin->next, origin)) {}
    return origin;
}

const struct origin *origin_of(struct symbol *symbol, void *caller) {
    const struct origin *origin = known_origin(symbol, caller);
    return origin ? origin : new_origin(symbol, caller);
}

// Another library may take the place of one that is unloaded, so every origin is then looked up again.
EXPORTED int dlclose(void *library) {
    static const struct symbol symbol = {.name = "dlclose"};
    static int (*_Atomic original)(void *);
    if (!original) original = settled_look_up(&symbol, symbol.name, NULL, &(struct object){0}, &(bool){false});
    const int failed = original(library);
    if (!is_loaded(library)) unloads++;
    return failed;
}
