"""Defines the report of how a product was computed, and sends it to the open records and the logger."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

logger = logging.getLogger("ozaki")


class FallbackError(ArithmeticError):
    """Some entries of an emulated product could not be proved, and `fallback` is "raise"."""


class FallbackWarning(RuntimeWarning):
    """Some entries of an emulated product were computed natively, and `fallback` is "warn"."""


@dataclass(frozen=True)
class Report:
    """Says how one matrix product, or one batch of them, was computed. It prints as one line.

    Attributes:
        method: The method that ran, which is "ozaki2", "ozaki1" or "native".
        device: The device that it ran on, which is "cuda" or "cpu".
        shape: The sizes (m, n, k).
        batch: The number of matrices.
        dtype: The type of the result.
        accuracy: The value of the option `accuracy`.
        int8_gemms: The number of full-size INT8 products for each matrix, those of the proof included.
        bits: The number of bits kept of each operand. It is None for a native product.
        bound: The factor that was proved in place of 4√k. It is None if there is none.
        native_entries: The number of entries that were computed natively.
        workspace: The scratch memory, in bytes.
        reason: The reason for the method, in words.
        speedup: The cost model's estimate of the gain over native, copies aside. It is 1.0 for a native
            product, a nominal 0.02 for emulation on the CPU, and None in a pickle from release 0.1.0.
    """

    method: str
    device: str
    shape: tuple[int, int, int]
    batch: int
    dtype: np.dtype[np.generic]
    accuracy: str | int
    int8_gemms: int
    bits: int | None
    bound: float | None
    native_entries: int
    workspace: int
    reason: str
    speedup: float | None = None

    def __setstate__(self, state: dict[str, object] | list[object]) -> None:
        """Restores a pickled report. Release 0.1.0 stored the fields as a list, which lacks `speedup`."""
        if isinstance(state, list):
            state = dict(zip(self.__match_args__, state, strict=False))
        vars(self).update(state)

    def __str__(self) -> str:
        size = "×".join(map(str, self.shape))
        if self.batch != 1:
            size = f"{self.batch} of {size}"
        facts = [f"accuracy {self.accuracy}"]
        if self.int8_gemms:
            facts.append(f"{self.int8_gemms} INT8 GEMM{'s' * (self.int8_gemms != 1)}")
        if self.bits is not None:
            facts.append(f"{self.bits} bits")
        if self.bound is not None:
            facts.append(f"bound {self.bound:.3g} u")
        if self.method != "native":
            facts.append(f"{self.native_entries} native {'entry' if self.native_entries == 1 else 'entries'}")
        if self.speedup and self.method != "native" and self.device == "cuda":
            facts.append(f"estimated {self.speedup:.2f}× native")
        if self.workspace:
            facts.append(f"workspace {_in_binary_units(self.workspace)}")
        return f"{self.method} on {self.device}, {size} {self.dtype}: {', '.join(facts)} ({self.reason})"


# New pickles name the class by its public path. Those of releases 0.1.0 and 0.2.0 look for it in this module.
Report.__module__ = "ozaki"


def _in_binary_units(size: int) -> str:
    """Returns a number of bytes as text such as "1.5 GiB"."""
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


class _Record(NamedTuple):
    """Holds the state of one open `record()` block."""

    reports: list[Report]
    thread: int | None  # This thread opened it. It is None if other threads' reports are never wanted.


_open_records: dict[object, _Record] = {}
# These are the keys of the records that the current thread or task is inside.
_own_records: ContextVar[tuple[object, ...]] = ContextVar("ozaki_records", default=())
# A thread is listed here once for each `patch` that it has open. Its records then get every thread's reports.
patching_threads: list[int] = []
_NO_CHANGE = nullcontext()


@contextmanager
def record(only_own: bool = False) -> Iterator[list[Report]]:
    """Collects one `Report` for each matrix product that this thread or task computes in a block.

    Under `patch` it also collects those of other threads, unless `only_own` is true.
    """
    reports: list[Report] = []
    key = object()
    _open_records[key] = _Record(reports, thread=None if only_own else threading.get_ident())
    token = _own_records.set((*_own_records.get(), key))
    # If the block is never left, the garbage collector ends it. That happens in some other context, or at
    # shutdown, when this module's globals are gone. So the clean-up uses only local names.
    open_records, in_any_context = _open_records, suppress(ValueError)
    try:
        yield reports
    finally:
        del open_records[key]
        with in_any_context:
            token.var.reset(token)


def overheard() -> AbstractContextManager[object]:
    """Returns a block whose reports go to every open record, if Python did not start the current thread.

    PyTorch and JAX run products on such threads, and do not say which of the program's threads asked.
    """
    is_foreign = _open_records and isinstance(threading.current_thread(), threading._DummyThread)
    return _inside_every_record() if is_foreign else _NO_CHANGE


@contextmanager
def _inside_every_record() -> Iterator[None]:
    """Treats the current thread as being inside every open record, for a block."""
    token = _own_records.set(tuple(_open_records))
    try:
        yield
    finally:
        _own_records.reset(token)


def _receiving_records() -> list[_Record]:
    """Returns the open records that collect the reports of the current thread or task."""
    own = _own_records.get()
    records = _open_records.copy()  # Other threads may open and close records meanwhile.
    return [each for key, each in records.items() if key in own or each.thread in patching_threads]


def reports_wanted() -> bool:
    """Returns whether a report that was published now would reach an open record or the logger."""
    return bool(_open_records and _receiving_records()) or logger.isEnabledFor(logging.DEBUG)


def publish(report: Report) -> None:
    """Appends a report to each record that collects it, and logs it at level DEBUG."""
    for each in _receiving_records():
        each.reports.append(report)
    logger.debug("%s", report)


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issues a warning at the first line outside this package, however deep the call has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ozaki":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
