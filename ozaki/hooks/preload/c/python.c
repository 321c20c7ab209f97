#include "python.h"

#include "driver.h"
#include "interpreter.h"
#include "scratch.h"
#include "signals.h"
#include "warnings.h"

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LEAST_STACK = 512 << 10, MOST_GPUS = 64 };

// In a Python that lacks ozaki, the path of the one that launched the program is tried last.
static const char IMPORT[] =
    "import ctypes, importlib.util, os, sys\n"
    "path = sys.path[:]\n"
    "try:\n"
    "    if not importlib.util.find_spec('ozaki'):\n"
    "        sys.path += [x for x in os.environ['OZAKI_PYTHON_PATH'].split(os.pathsep) if x not in path]\n"
    "    from ozaki.hooks.preload.device_calls import take\n"
    "except Exception as error:\n"
    "    sys.path[:] = path\n"
    "    why = ('%s cannot import ozaki: %r' % (sys.executable, error)).encode(errors='replace')\n"
    "    take = lambda call: why\n";

static int restore_exception(void *exception) {
    void **parts = exception;
    PyErr_Restore(parts[0], parts[1], parts[2]);
    return -1;
}

// The program gets the exception at its next line, as it would have after any BLAS call.
static void raise_later(void *const exception[3], bool on_main_thread) {
    static void *kept[3];
    if (!on_main_thread) {
        PyThreadState_SetAsyncExc((unsigned long)pthread_self(), exception[0]);
        return;
    }
    for (int part = 0; part < 3; part++) kept[part] = exception[part];
    Py_AddPendingCall(restore_exception, kept);
}

// The caller holds the GIL. A signal's handler that raised in mid-call would leave the result half written, so the
// handlers wait until the end.
static void call_python(struct call *call, bool hosted) {
    static void *take;
    const bool handles_signals = hosted && syscall(SYS_gettid) == getpid();
    void *pending[3], *interruption[3] = {NULL};
    PyErr_Fetch(&pending[0], &pending[1], &pending[2]);
    if (handles_signals) hold_signals();
    if (handles_signals && PyErr_CheckSignals()) PyErr_Fetch(&interruption[0], &interruption[1], &interruption[2]);
    if (!take) {
        void *names = PyDict_New();
        Py_DecRef(PyRun_StringFlags(IMPORT, FILE_INPUT, names, names, NULL));
        take = PyDict_GetItemString(names, "take");
        Py_AtExit(lose_python);
    }
    call->outcome = FAILED;
    void *failure = take ? PyObject_CallFunction(take, "n", (word)call) : NULL;
    if (!failure) PyErr_Fetch(&interruption[0], &interruption[1], &interruption[2]);
    else if (*PyBytes_AsString(failure)) warn_once(call, PyBytes_AsString(failure));
    Py_DecRef(failure);
    if (interruption[0] && hosted) raise_later(interruption, handles_signals);
    if (handles_signals) release_signals();
    restore_exception(pending);
}

// Returns whether this is the thread's own stack, and not a fiber's, and whether enough of it is left for Python.
static bool has_stack(void) {
    static _Thread_local uintptr_t bottom;
    static _Thread_local size_t size;
    pthread_attr_t attributes;
    if (!bottom && !pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, (void **)&bottom, &size);
        pthread_attr_destroy(&attributes);
    }
    const uintptr_t left = (uintptr_t)__builtin_frame_address(0) - bottom;
    return left >= LEAST_STACK && left <= size;
}

// These are loaded only now, so that a program that never gets this far needs nothing but libc.
static int (*_Atomic get_float_state)(fenv_t *), (*_Atomic set_float_state)(const fenv_t *);
static atomic_int probes;

static void *use_loader(void *unused) {
    void *libm = dlopen("libm.so.6", RTLD_LAZY);
    get_float_state = dlsym(libm, "fegetenv");
    set_float_state = dlsym(libm, "fesetenv");
    probes--;
    return unused;
}

// Python loads libraries when it meets a new kind of call. Whoever holds the loader's lock, such as a library's
// constructor, may be waiting for this thread. So a spare thread first tries for the lock.
static bool is_loader_free(void) {
    static atomic_bool was_held;
    pthread_t thread;
    struct timespec deadline;
    if (was_held && probes) return false;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 2;
    probes++;
    if (pthread_create(&thread, NULL, use_loader, NULL)) {
        probes--;
        return false;
    }
    const bool is_free = !pthread_timedjoin_np(thread, NULL, &deadline);
    if (!is_free) pthread_detach(thread);
    was_held = !is_free;
    return is_free && set_float_state;
}

// Returns whether the thread is in the primary context in which Python has its kernels and its memory, if it has any.
static bool is_in_our_context(struct context context) {
    static _Atomic uint64_t numbers[MOST_GPUS];
    uint64_t first = 0;
    if (!context.number || context.device >= MOST_GPUS) return false;
    return atomic_compare_exchange_strong(&numbers[context.device], &first, context.number) || first == context.number;
}

static const char *run(struct call *call, struct context context) {
    bool hosted;
    struct thread_state cuda_state;
    const char *obstacle = find_python(&hosted);
    if (obstacle) return obstacle;
    // An extension may keep the GIL while it waits for a thread of its own.
    if (hosted && !PyGILState_GetThisThreadState()) return "it was called on a thread that Python does not know";
    if (!enter_context(context, &cuda_state)) return "the program has reset the GPU";
    const int gil = PyGILState_Ensure();
    call_python(call, hosted);
    PyGILState_Release(gil);
    if (call->pool) note_scratch(call);
    leave_context(&cuda_state);
    return NULL;
}

const char *offer_to_python(struct call *call) {
    const struct context context = current_context();
    if (!is_in_our_context(context)) return "the program has reset the GPU, or is not in its primary context";
    if (!has_stack()) return "it was called on a fiber, or with under 512 KiB of stack left";
    sigset_t callers_mask;
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    block_most_signals(&callers_mask);
    const char *obstacle = "it was called while a library was being loaded or unloaded";
    if ((!call->is_new_shape && set_float_state) || is_loader_free()) {
        fenv_t callers_state;
        get_float_state(&callers_state);
        set_float_state(FE_DFL_ENV);
        obstacle = run(call, context);
        set_float_state(&callers_state);
    }
    pthread_sigmask(SIG_SETMASK, &callers_mask, NULL);
    pthread_setcancelstate(cancellation, NULL);
    return obstacle;
}
