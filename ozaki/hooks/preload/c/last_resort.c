#include "last_resort.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

// The wheels of SciPy and NumPy put a prefix on every name. A name's ending says how large its integers are.
static void *routine_in(const char *path, const char *name) {
    char prefixed[64];
    snprintf(prefixed, sizeof prefixed, "scipy_%s", name);
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL), *routine = NULL;
    if (library) routine = dlsym(library, name);
    if (library && !routine) routine = dlsym(library, prefixed);
    dlerror();  // Our failure is not the program's.
    return routine;
}

void *last_resort(const struct symbol *symbol) {
    void *routine = NULL;
    for (const char *paths = variable("OZAKI_LAPACK"); *paths && !routine;) {
        char path[PATH_MAX];
        const size_t length = strcspn(paths, ":");
        snprintf(path, sizeof path, "%.*s", (int)length, paths);
        if (length) routine = routine_in(path, symbol->name);
        paths += length + (paths[length] == ':');
    }
    return routine;
}
