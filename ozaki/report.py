"""What a product did, and who gets to hear of it."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

logger = logging.getLogger("ozaki")


class FallbackError(ArithmeticError):
    """Some entries of an emulated product could not be proved, and `fallback` is "raise"."""


class FallbackWarning(RuntimeWarning):
    """Some entries of an emulated product were computed natively, and `fallback` is "warn"."""


@dataclass(frozen=True)
class Report:
    """How one matrix product, or one batch of them, was computed. It prints as one line."""

    method: str  # what ran: "ozaki2", "ozaki1" or "native"
    device: str  # "cuda" or "cpu"
    shape: tuple[int, int, int]  # m, n, k
    batch: int
    dtype: np.dtype[Any]
    accuracy: str | int
    int8_gemms: int  # full-size INT8 products for each matrix, the proof's included
    bits: int | None  # kept of each operand; None when native
    bound: float | None  # the factor proved in place of 4√k; None when there is none
    native_entries: int
    workspace: int  # bytes
    reason: str
    speedup: float | None = None  # over native, by the cost model; None only if release 0.1.0 made the report

    def __setstate__(self, state: Any) -> None:
        """Release 0.1.0 pickled a list of the fields."""
        vars(self).update(zip(self.__match_args__, state, strict=False) if isinstance(state, list) else state)

    def __str__(self) -> str:
        size = f"{self.batch} of " * (self.batch != 1) + "×".join(map(str, self.shape))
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


def _in_binary_units(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


_own_logs: ContextVar[tuple[object, ...]] = ContextVar("ozaki_records", default=())
_open_logs: dict[object, tuple[list[Report], int | None]] = {}  # each with the thread that opened it
threads_hearing_all: list[int] = []  # once for each `patch` that they have open
_NOTHING = nullcontext()


@contextmanager
def record(only_own: bool = False) -> Iterator[list[Report]]:
    """Collects one `Report` for each matrix product that this thread or task computes in a block.

    Under `patch` it also gets those of other threads, unless it wants `only_own`.
    """
    log: list[Report] = []
    _open_logs[key := object()] = log, None if only_own else threading.get_ident()
    token = _own_logs.set((*_own_logs.get(), key))
    # A block never left is collected in some other context, or at shutdown, when globals are gone.
    logs, in_any_context = _open_logs, suppress(ValueError)
    try:
        yield log
    finally:
        del logs[key]
        with in_any_context:
            token.var.reset(token)


def overheard() -> AbstractContextManager[object]:
    """A block in which, on a thread that Python did not start, every open record listens.

    PyTorch and JAX run products on such threads, and do not say for whom.
    """
    is_foreign = _open_logs and isinstance(threading.current_thread(), threading._DummyThread)
    return _heard_by_all() if is_foreign else _NOTHING


@contextmanager
def _heard_by_all() -> Iterator[None]:
    token = _own_logs.set(tuple(_open_logs))
    try:
        yield
    finally:
        _own_logs.reset(token)


def _listening() -> list[list[Report]]:
    own, logs = _own_logs.get(), _open_logs.copy().items()
    return [log for key, (log, thread) in logs if key in own or thread in threads_hearing_all]


def reports_wanted() -> bool:
    """Whether a report published now would reach anyone."""
    return bool(_open_logs and _listening()) or logger.isEnabledFor(logging.DEBUG)


def publish(report: Report) -> None:
    for log in _listening():
        log.append(report)
    logger.debug("%s", report)


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside this package, however deep the call has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ozaki":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
