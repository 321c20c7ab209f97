#include "interpreter.h"

#include "link_map.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#define DEFINE(result, name, ...) result (*_Atomic name)(__VA_ARGS__);
PYTHON(DEFINE)

// The first import of _signal takes SIGINT, so it comes before that is given back.
static const char START[] = "import _signal, os, sys; sys.path[:] = os.environ['OZAKI_PYTHON_PATH'].split(os.pathsep)";

static _Atomic enum { UNTRIED, HOSTED, EMBEDDED } mode;
static const char *_Atomic broken;  // This says why Python cannot be used from now on.
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;

void lose_python(void) { broken = "the program's Python has been finalized"; }

// Binds the functions of the first Python that is loaded. Returns false if there is none.
static bool bind_python(void) {
    struct object python;
    if (!any_symbol("Py_IsInitialized", &python)) return false;
#define LOAD(result, name, ...) && (name = symbol_in(&python, #name))
    if (!(symbol_in(&python, "Py_Version") PYTHON(LOAD))) broken = "the program's Python is older than 3.11";
    return true;
}

static const char *embed(void) {
    const char *executable = variable("OZAKI_PYTHON"), *path = variable("OZAKI_LIBPYTHON");
    if (any_symbol("__lsan_do_leak_check", &(struct object){0})) return "a leak checker would report Python's memory";
    if (!*executable || !*path || !dlopen(path, RTLD_NOW | RTLD_GLOBAL) || !bind_python() || broken) {
        dlerror();  // Our failure is not the program's.
        return "there is no shared libpython to start; install one (Debian's libpython3), or a Python built with "
               "--enable-shared";
    }

    word configuration[32];  // Being isolated, it leaves the locale alone and reads no PYTHON* variable.
    struct sigaction on_interrupt;
    sigaction(SIGINT, NULL, &on_interrupt);
    PyPreConfig_InitIsolatedConfig(configuration);
    Py_PreInitialize(configuration);
    Py_SetProgramName(Py_DecodeLocale(executable, NULL));  // By this it finds its virtual environment.
    Py_InitializeEx(0);
    void *names = PyDict_New();
    Py_DecRef(PyRun_StringFlags(START, FILE_INPUT, names, names, NULL));
    sigaction(SIGINT, &on_interrupt, NULL);
    PyEval_SaveThread();
    mode = EMBEDDED;
    return NULL;
}

// A Python that the program has loaded but not started is left for the program to start.
const char *find_python(bool *is_hosted) {
    if (!mode && !broken) {
        pthread_mutex_lock(&starting);
        if (!mode && !broken && bind_python()) mode = HOSTED;
        if (!mode && !broken) broken = embed();
        pthread_mutex_unlock(&starting);
    }
    *is_hosted = mode == HOSTED;
    return broken ? broken : Py_IsInitialized() ? NULL : "the program's Python is not running";
}
