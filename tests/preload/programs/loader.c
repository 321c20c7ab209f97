// Has no BLAS of its own. Loads each plug-in that is named, and prints its sum; "-" unloads the last.
// A name after "+" is only loaded, into the global scope.
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **arguments) {
    void *plugin = NULL;
    for (int given = 1; given < count; given++) {
        if (arguments[given][0] == '-') {
            dlclose(plugin);
            continue;
        }
        if (arguments[given][0] == '+') {
            assert(dlopen(arguments[given] + 1, RTLD_NOW | RTLD_GLOBAL));
            continue;
        }
        assert((plugin = dlopen(arguments[given], RTLD_NOW)));
        printf("%g ", ((double (*)(void))dlsym(plugin, "once"))());
        assert(!dlerror());
    }
}
