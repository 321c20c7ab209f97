// Looks up symbols in the loaded libraries, without the dynamic loader's locks.
//
// dlsym and dl_iterate_phdr take those locks, and whoever holds one may be waiting for the thread that called us.
// So this file reads the loader's list and the libraries' symbol tables itself.
#pragma once
#include "call.h"

// Describes a loaded program or library. Its number is its place in the order of loading.
struct object {
    uintptr_t map, base, dynamic, next;  // `map` is the address of the loader's record, and `next` of the next one.
    int number;
};

// Steps to the next object, or from a zeroed one to the first. Returns false after the last.
bool next_object(struct object *object);

// Finds the object that holds an address, and the bounds of the segment that it is in.
bool object_at(const void *address, struct object *found, uintptr_t *start, uintptr_t *end);

// Returns a symbol that this very object defines. A copy of our own library defines none.
void *symbol_in(const struct object *object, const char *name);

// Returns the definition that comes after ours in the global scope, as dlsym(RTLD_NEXT) would.
void *global_symbol(const char *name, struct object *definer);

// Returns the first definition among the libraries that were opened together with the caller.
void *local_symbol(const struct object *caller, const char *name, struct object *definer);

// Returns the first definition in any object at all.
void *any_symbol(const char *name, struct object *definer);

// Returns whether a handle from dlopen still names a loaded object.
bool is_loaded(void *handle);

bool was_loaded_at_start(const struct object *object);
