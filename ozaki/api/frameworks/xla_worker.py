"""Moves XLA's callbacks off the main thread, so that a signal's handler runs only once the program returns.

XLA turns any exception in a callback into an error of its own. Python runs handlers on the main thread alone,
between any two bytecodes, and even before a function's first line. So that thread must run no bytecode at all
in a callback. It hands the call to a worker and waits, using only callables that are written in C.

That is why this file chains properties and iterators where a function would be plainer. Reading a property
whose getter is written in C runs no bytecode, and `attrgetter` reads several properties in order.
"""

import ctypes
import os
import sys
import threading
from _queue import SimpleQueue  # Libraries of green threads replace the public name with Python code.
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from functools import cache, partial
from itertools import repeat
from operator import attrgetter, methodcaller
from typing import Any, NoReturn

from ozaki.report import overheard

DLPACK_CPU = 1
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _from_python(name: str, result: type | None, *arguments: type) -> Callable[..., Any]:
    """Returns a function of Python's stable C interface. Other threads may run while it is called."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# A wait for one of these locks runs no handlers, as a wait for a `threading.Lock` would.
_new_lock = _from_python("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _from_python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _from_python("PyThread_release_lock", None, ctypes.c_void_p)
# This starts a true thread even among green ones, and a program that joins all its threads does not find it.
_start_thread = _from_python("PyThread_start_new_thread", ctypes.c_long, _Work, ctypes.c_void_p)

# Each key holds a thread's native number and `sys.is_finalizing()`. No worker can run once that is true.
_callers: dict[tuple[int | None, bool], Callable[..., object]] = {}


def off_main_thread(callback: Callable[..., object]) -> Callable[..., object]:
    """Returns what XLA should call in place of a callback. Any other thread makes the call itself."""
    main_thread = os.getpid() if sys.platform == "linux" else threading.main_thread().native_id
    if (main_thread, False) not in _callers:
        _callers[main_thread, False] = _start_worker()
    return partial(_ByThread(), callback)


def _call_here(callback: Callable[..., object], *arguments: object) -> None:
    """Makes a call on the thread from which XLA has made it."""
    with overheard():
        callback(*arguments)


def _taking_next(values: Iterator[object]) -> Any:
    """Returns a property that gives the next of an endless iterator's values."""
    return property(partial(next, values))  # The instance becomes the default of `next`, which is never used.


class _ByThread:
    """Passes a callback and its arguments to the current thread's entry in `_callers`, or to `_call_here`."""

    _keys = zip(iter(threading.get_native_id, None), iter(sys.is_finalizing, None), strict=False)
    __call__: Callable[..., object] = _taking_next(map(_callers.get, _keys, repeat(_call_here)))


def _start_worker() -> Callable[..., object]:
    """Starts a worker, and returns what gives it a callback and its arguments, and waits until it is done."""
    inbox: SimpleQueue[Any] = SimpleQueue()
    is_done = _new_lock()
    _acquire(is_done, True)

    @_Work
    def serve(_unused: object) -> None:
        while True:
            _carry_out(inbox.get(), inbox.get())
            _release(is_done)

    class Call(partial[object]):
        """A call that is made as it is constructed. Its steps are properties, which `__init__` reads."""

        _worker = serve  # The thread's code must be kept alive.
        report: Callable[[], object] = tuple  # This does nothing, unless the worker has replaced it.

        _send_context = _taking_next(map(inbox.put, iter(copy_context, None)))
        _send = property(inbox.put)
        _wait = _taking_next(iter(partial(_acquire, is_done, True), None))
        _report = property(methodcaller("report"))
        _steps = property(attrgetter("_send_context", "_send", "_wait", "_report"))
        # The steps give a tuple, whose `__init__` takes any arguments and does nothing.
        __init__: Any = property(attrgetter("_steps.__init__"))

    return Call if _start_thread(serve, None) != -1 else _call_here


def _carry_out(context: Context, call: Any) -> None:
    """Makes a call as the main thread would have, and leaves any error for that thread to raise."""
    try:
        xla_context, *_, last_buffer = call.args
        if last_buffer.__dlpack_device__()[0] != DLPACK_CPU:
            _enter_cuda_context(xla_context.stream)
        context.run(call)
    except BaseException as error:
        call.report = partial(_raise, [error])


def _raise(errors: list[BaseException]) -> NoReturn:
    """Raises the error in a list. It is taken out, so that no cycle keeps the call's scratch alive."""
    raise errors.pop()


@cache
def _driver() -> ctypes.CDLL:
    """Returns CUDA's driver, which XLA has loaded already. A dry run must not import CuPy for it."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _enter_cuda_context(stream: int) -> None:
    """Makes a stream's CUDA context the current one of this thread, as XLA has done for its own."""
    context = ctypes.c_void_p()
    if not _driver().cuStreamGetCtx(ctypes.c_void_p(stream), ctypes.byref(context)):
        _driver().cuCtxSetCurrent(context)
