// Finds the program's own Python. If it has none, starts the launcher's, which is never finalized.
// The signatures here have held since Python 3.11, and objects are opaque.
#pragma once
#include "call.h"

#define PYTHON(X)                                                           \
    X(int, Py_IsInitialized, void)                                          \
    X(void, PyPreConfig_InitIsolatedConfig, void *)                         \
    X(struct status, Py_PreInitialize, void *)                              \
    X(void *, Py_DecodeLocale, const char *, size_t *)                      \
    X(void, Py_SetProgramName, void *)                                      \
    X(void, Py_InitializeEx, int)                                           \
    X(int, Py_AddPendingCall, int (*)(void *), void *)                      \
    X(int, Py_AtExit, void (*)(void))                                       \
    X(void, Py_DecRef, void *)                                              \
    X(void *, PyGILState_GetThisThreadState, void)                          \
    X(int, PyGILState_Ensure, void)                                         \
    X(void, PyGILState_Release, int)                                        \
    X(void *, PyEval_SaveThread, void)                                      \
    X(int, PyThreadState_SetAsyncExc, unsigned long, void *)                \
    X(int, PyErr_CheckSignals, void)                                        \
    X(void, PyErr_Fetch, void **, void **, void **)                         \
    X(void, PyErr_Restore, void *, void *, void *)                          \
    X(const char *, PyBytes_AsString, void *)                               \
    X(void *, PyDict_New, void)                                             \
    X(void *, PyDict_GetItemString, void *, const char *)                   \
    X(void *, PyRun_StringFlags, const char *, int, void *, void *, void *) \
    X(void *, PyObject_CallFunction, void *, const char *, ...)
struct status { int kind; const char *function, *message; int exit_code; };
#define DECLARE_PYTHON(result, name, ...) extern result (*_Atomic name)(__VA_ARGS__);
PYTHON(DECLARE_PYTHON)
enum { FILE_INPUT = 257 };

// Returns why there is no Python to use, or NULL. `is_hosted` says whether it is the program's own.
const char *find_python(bool *is_hosted);

// Notes that the Python has been finalized. Even if it is started again, ozaki's modules cannot be.
void lose_python(void);
