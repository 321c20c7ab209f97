"""What a product did, and who gets to hear of it."""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

logger = logging.getLogger("ozaki")


class FallbackError(ArithmeticError):
    """Some entries of an emulated product could not be proved, and `fallback` is "raise"."""


class FallbackWarning(RuntimeWarning):
    """Some entries of an emulated product were computed natively, and `fallback` is "warn"."""


@dataclass(frozen=True, slots=True)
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
        if self.workspace:
            facts.append(f"workspace {_in_binary_units(self.workspace)}")
        return f"{self.method} on {self.device}, {size} {self.dtype}: {', '.join(facts)} ({self.reason})"


def _in_binary_units(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


@dataclass(eq=False, slots=True)
class _Record:
    log: list[Report] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)


_own_records: ContextVar[tuple[_Record, ...]] = ContextVar("ozaki_records", default=())
_open_records: list[_Record] = []
_threads_hearing_all: list[int] = []  # once for each open `process_wide_records`


@contextmanager
def record() -> Iterator[list[Report]]:
    """Collect one `Report` for each matrix product that this thread or task computes in a block.

    >>> with ozaki.record() as log:
    ...     ozaki.matmul(a, b)
    >>> print(log[0])
    """
    opened = _Record()
    token = _own_records.set((*_own_records.get(), opened))
    _open_records.append(opened)
    # A block never left is collected in some other context, or at shutdown, when globals are gone.
    records, in_any_context = _open_records, suppress(ValueError)
    try:
        yield opened.log
    finally:
        records.remove(opened)
        with in_any_context:
            token.var.reset(token)


@contextmanager
def process_wide_records() -> Iterator[None]:
    """Let this thread's records, opened before or inside the block, hear the products of every thread."""
    thread = threading.get_ident()
    _threads_hearing_all.append(thread)
    try:
        yield
    finally:
        _threads_hearing_all.remove(thread)


def _listening() -> list[_Record]:
    own = _own_records.get()
    return [each for each in _open_records.copy() if each in own or each.thread in _threads_hearing_all]


def wanted() -> bool:
    """Whether a report published now would reach anyone."""
    return bool(_open_records and _listening()) or logger.isEnabledFor(logging.DEBUG)


def publish(report: Report) -> None:
    for listener in _listening():
        listener.log.append(report)
    logger.debug("%s", report)


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside this package, however deep the call has gone."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "ozaki":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
