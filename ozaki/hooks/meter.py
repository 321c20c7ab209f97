"""Under `ozaki run`, counts and times the work that Python code gives to ozaki itself, with no wait.

The native calls that this work makes come back through the preloaded library, which is told to let them by.
"""

import atexit
import contextlib
import ctypes
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ozaki.core import observers
from ozaki.core.context import Context
from ozaki.core.settings import Settings
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import estimates, ledger, notes
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Request
from ozaki.linalg.task import Task
from ozaki.report import Report, record

if TYPE_CHECKING:
    import cupy

_MOST_IN_FLIGHT = 1024
_library = ctypes.PyDLL(None)


class _InFlight(NamedTuple):
    """A call on a GPU, with the nanoseconds that the host took for it and the events on either side."""

    entries: list[Request]
    nanoseconds: int
    start: "cupy.cuda.Event"
    end: "cupy.cuda.Event"


_in_flight: deque[_InFlight] = deque()


def install() -> None:
    """Makes the meter the observer of every product and solve, if the library is there."""
    if hasattr(_library, "ozaki_count"):
        _library.ozaki_set_inside.restype = ctypes.c_bool
        _library.ozaki_count.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        observers.observer = _measured
        atexit.register(_collect)
        os.register_at_fork(after_in_child=_in_flight.clear)


@contextlib.contextmanager
def _measured(work: object, context: Context, settings: Settings) -> Iterator[None]:
    """Counts and times a product, a group of them or a solver's task, unless it is part of another."""
    was_inside = _library.ozaki_set_inside(True)
    try:
        if was_inside or ledger.VARIABLE not in os.environ:
            yield
            return
        start = _event(context) if context.device is not None and not context.is_capturing() else None
        began = time.perf_counter_ns()
        with record(only_own=True) as reports:
            yield
        nanoseconds = time.perf_counter_ns() - began
    finally:
        _library.ozaki_set_inside(was_inside)
    if isinstance(work, Task) and work.name in ROUTINES:
        entries = [_solver_entry(work, reports, context, settings)]
    else:
        routine = _routine(work) if isinstance(work, Problem) else "gemm"
        entries = [_product_entry(routine, report, context, settings) for report in reports]
    if entries:
        notes.note_compiling(entries[0])
    _add(entries, nanoseconds, calls=1)
    if start:
        _in_flight.append(_InFlight(entries, nanoseconds, start, _event(context)))
        _collect(leaving=_MOST_IN_FLIGHT)


def _event(context: Context) -> "cupy.cuda.Event":
    """Returns a new event, recorded on the context's stream."""
    cuda = sys.modules["cupy"].cuda
    cuda.runtime.eventRecord((event := cuda.Event()).ptr, context.stream())
    return event


def _routine(problem: Problem) -> str:
    """Returns the name of the BLAS routine that a product amounts to."""
    job, hermitian = problem.job, problem.target.epilogue.hermitian
    if structure := job.left.stack.structure or job.right.stack.structure:
        return {"symmetric": "symm", "hermitian": "hemm"}.get(structure.kind, "trmm")
    if job.triangle or job.fold:
        return ("he" if hermitian else "sy") + ("r2k" if job.fold else "rk")
    return "gemm"


def _entry(call: Call, reports: list[Report], context: Context, settings: Settings) -> Request:
    """Returns the answered request that this call would have been if it had been caught."""
    kind = {"routine": list(ROUTINES).index(call.routine), "type": "fdFD".index(call.dtype.char)}
    sizes = {"m": call.m, "n": call.n, "k": call.k, "batch": call.batch, "work": round(call.multiply_adds)}
    request = Request(**kind, **sizes, device=-1 if context.device is None else context.device)
    notes.note_outcome(request, reports, settings, context.device is not None)
    return request


def _product_entry(routine: str, report: Report, context: Context, settings: Settings) -> Request:
    """Returns the ledger's entry for a reported product."""
    work = notes.multiply_adds(report)
    work = (work + 1) // 2 if routine in estimates.HALF_PRODUCTS else work
    return _entry(Call(routine, report.dtype, *report.shape, report.batch, work), [report], context, settings)


def _solver_entry(task: Task, reports: list[Report], context: Context, settings: Settings) -> Request:
    """Returns the ledger's entry for a solver's task, given the reports of its updates."""
    work = task.members * task.multiply_adds * (4 if task.dtype.kind == "c" else 1)
    call = Call(task.name, task.dtype, task.m, task.n, task.order, task.members, work)
    return _entry(call, reports, context, settings)


def _add(entries: list[Request], nanoseconds: int, calls: int) -> None:
    """Adds one call's entries to the ledger. They share its time in proportion to their arithmetic."""
    total = sum(max(entry.work, 1) for entry in entries)
    compiling = calls * sum(entry.compile_nanoseconds for entry in entries)
    for entry in entries:
        share = max(nanoseconds - compiling, 0) * max(entry.work, 1) // total
        _library.ozaki_count(ctypes.addressof(entry), calls, share + calls * entry.compile_nanoseconds)


def _collect(leaving: int = 0) -> None:
    """Adds the time by which the GPU outlasted the host. In mid-run, each call read here is long over."""
    with contextlib.suppress(IndexError):  # Another thread may take the last one.
        while len(_in_flight) > leaving:
            call = _in_flight.popleft()
            call.end.synchronize()
            nanoseconds = round(1e6 * sys.modules["cupy"].cuda.get_elapsed_time(call.start, call.end))
            _add(call.entries, max(nanoseconds - call.nanoseconds, 0), calls=0)
