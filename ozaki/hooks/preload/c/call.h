// Describes a caught call. generator.py writes table.h, and an entry point for each symbol that does this:
//
//   (A tiny product on the host first tries a short cut, in catch.h, which only counts it.)
//   begin   finds the original routine (originals.c) and reads the arguments (arguments.c, handles.c). A large call
//           on host arrays goes to the helper process (helper.c), and one on device arrays to Python (python.c).
//   ...     Unless that did the work, the entry point calls the original with the arguments as they came.
//   end     counts the call (ledger.c, gpu_clock.c), and in a dry run may take a sample of its data (samples.c).
//
// Each file has a header of its own, and no two files depend on each other.
#pragma once
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define UNUSED __attribute__((unused))
#define CALLER __builtin_return_address(0)
#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define SECOND INT64_C(1000000000)

typedef int64_t word;
_Static_assert(sizeof(word) == sizeof(void *), "an argument must fill a register");
struct float_pair { float real, imag; };
struct double_pair { double real, imag; };

#include "table.h"

enum type { TYPE_S, TYPE_D, TYPE_C, TYPE_Z, TYPE_UNKNOWN };
enum part { WHOLE, LOWER, UPPER };
enum reading { LEGAL, ONLY_LISTED, ILLEGAL, NOT_OURS };

// An OFFER comes from the Python hook, and has no original. The conventions from LEGACY_CUBLAS on have device arrays.
enum convention { FORTRAN, CBLAS, OFFER, LEGACY_CUBLAS, CUBLAS, CUBLAS_LT, CUSOLVER };

struct call;

struct symbol {
    const char *name;
    enum reading (*read)(struct call *);
    enum routine routine;
    enum type type;
    enum convention convention;
    int width;  // This is the size of its integers in bytes, or 0 if only the library can tell.
    bool listed, batched, is_decomposition;
    struct origin *_Atomic origins;
};

// Says where a symbol's calls from one stretch of code would have gone without us.
struct origin {
    uintptr_t start, end;
    unsigned unloads;  // It holds until another library is unloaded.
    void *original;    // This is NULL if no library has the symbol.
    int width;         // This is 0 if it is unknown.
    bool is_cusolver;  // The calls come from inside cuSOLVER.
    void *queries[3];  // These are the same library's functions that tell of a handle or a descriptor.
    struct origin *next;
};

struct call {
    REQUEST_FIELDS  // structs.py describes these, which are all that Python sees.

    struct symbol *symbol;
    const struct origin *origin;
    word order, handle, descriptor, compute, parameters;
    uint64_t inner_work;  // This counts the multiply-adds that were emulated inside the original routine.
    word saving_in_passing;  // structs.py describes this, as a field of a row.
    uint8_t alpha_bytes, beta_bytes;
    bool counted, illegal, tiny;
    bool has_factors;  // In place of its operands it has the rows of a sample, as a product's two factors.
    bool encloses, is_enclosed;  // A decomposition that is passed on encloses the calls that its original makes.
    word began, weight, gpu_weight;  // So many calls' time is judged from this one's.
    void *start_event;
};
_Static_assert(offsetof(struct call, symbol) == REQUEST_BYTES, "C and Python must agree on the request");

static inline word now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

// Returns an environment variable, or "" if it is not set.
static inline const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static inline word smaller(word one, word other) { return one < other ? one : other; }
static inline word larger(word one, word other) { return one > other ? one : other; }

// Returns a hash that is never 0.
static inline uint64_t hashed(const word *words, size_t count) {
    uint64_t hash = 0;
    for (size_t index = 0; index < count; index++) {
        hash = (hash ^ (uint64_t)words[index]) * UINT64_C(0x9e3779b97f4a7c15);
        hash ^= hash >> 29;
    }
    return hash ? hash : 1;
}

// Returns the bytes in a real number of the call's precision.
static inline size_t real_bytes(const struct call *call) { return call->type & 1 ? 8 : 4; }
