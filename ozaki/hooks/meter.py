"""Under `ozaki run`: counts and times the products that Python code gives to ozaki, with no wait.

The native calls that those make come back through the preloaded library, which is told to let them by.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ozaki.core import observers
from ozaki.core.settings import Settings
from ozaki.core.site import Site
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import estimates, ledger
from ozaki.hooks.preload.ledger import OwnRows, Row
from ozaki.hooks.redirection import patch_lock
from ozaki.linalg.task import Task
from ozaki.report import Report, record

_MOST_IN_FLIGHT = 1024
_LETTERS = {dtype: letter for letter, dtype in estimates.TYPES.items()}

_thread = threading.local()
_in_flight: deque[tuple[Any, ...]] = deque()  # rows, the host's nanoseconds, and two CUDA events


def _set_inside_without_library(now: bool) -> bool:
    before, _thread.inside = vars(_thread).get("inside", False), now
    return before


_set_inside: Any = getattr(ctypes.PyDLL(None), "ozaki_set_inside", _set_inside_without_library)
_set_inside.restype = ctypes.c_bool
HAS_LIBRARY = _set_inside is not _set_inside_without_library


def install() -> None:
    """Makes the meter the observer of every product and solve."""
    observers.observer = _measured
    atexit.register(_collect)
    os.register_at_fork(after_in_child=_in_flight.clear)


@contextlib.contextmanager
def _measured(work: object, site: Site, settings: Settings) -> Iterator[None]:
    """Counts and times a product, a group of them or a solver's task, unless it is part of another."""
    was_inside = _set_inside(True)
    try:
        if was_inside or ledger.VARIABLE not in os.environ:
            yield
            return
        start = _event(site) if site.device is not None and not site.is_capturing() else None
        began = time.perf_counter_ns()
        with record(only_own=True) as reports:
            yield
        nanoseconds = time.perf_counter_ns() - began
    finally:
        _set_inside(was_inside)
    if isinstance(work, Task):
        rows = [_solver_row(work, reports, site, settings)]
    else:
        routine = _routine(work) if isinstance(work, Problem) else "gemm"
        rows = [_row(routine, report, site, settings) for report in reports]
    with patch_lock:
        _add(rows, nanoseconds)
        if start:
            _in_flight.append((rows, nanoseconds, start, _event(site)))
            _collect(leaving=_MOST_IN_FLIGHT)


def _event(site: Site) -> Any:
    cuda = sys.modules["cupy"].cuda
    cuda.runtime.eventRecord((event := cuda.Event()).ptr, site.stream())
    return event


def _routine(problem: Problem) -> str:
    job, hermitian = problem.job, problem.target.epilogue.hermitian
    if structure := job.left.stack.structure or job.right.stack.structure:
        return {"symmetric": "symm", "hermitian": "hemm"}.get(structure[0], "trmm")
    return (
        ("he" if hermitian else "sy") + ("r2k" if job.fold else "rk") if job.triangle or job.fold else "gemm"
    )


def _row(routine: str, report: Report, site: Site, settings: Settings) -> Row:
    work = -(-estimates.multiply_adds(report) // (2 if routine in estimates.HALF_PRODUCTS else 1))
    row = Row(calls=1, work=work, routine=(_LETTERS[report.dtype] + routine).encode(), batch=report.batch)
    row.m, row.n, row.k = report.shape
    estimates.note_outcome(row, [report], settings, site.device is not None)
    return row


def _solver_row(task: Task, reports: list[Report], site: Site, settings: Settings) -> Row:
    work = round(task.members * task.multiply_adds * (4 if task.dtype.kind == "c" else 1))
    row = Row(calls=1, work=work, routine=(_LETTERS[task.dtype] + task.name).encode(), batch=task.members)
    row.m, row.n, row.k = task.m, task.n, task.order
    estimates.note_outcome(row, reports, settings, site.device is not None)
    return row


@functools.lru_cache(1)
def _own_rows(process: int) -> OwnRows:
    return OwnRows(os.environ[ledger.VARIABLE])


def _add(rows: list[Row], nanoseconds: int, again: bool = False) -> None:
    """The rows of one call share its time in proportion to their arithmetic."""
    weight = sum(max(row.work, 1) for row in rows)
    for row in rows:
        share = Row.from_buffer_copy(row)
        share.nanoseconds = nanoseconds * max(row.work, 1) // weight
        if again:
            share.calls = share.work = share.native_entries = share.normwise_saving = 0
        _own_rows(os.getpid()).add(share)


def _collect(leaving: int = 0) -> None:
    """Adds the time by which the GPU outlasted the host."""
    with patch_lock:
        while len(_in_flight) > leaving:
            rows, nanoseconds, start, end = _in_flight.popleft()
            end.synchronize()  # in mid-run this call is a thousand back, and long over
            if (
                excess := round(1e6 * sys.modules["cupy"].cuda.get_elapsed_time(start, end)) - nanoseconds
            ) > 0:
                _add(rows, excess, again=True)
