"""One pair of matrices, and what to try on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from validation.contenders import Contender
from validation.device import Array, Device


@dataclass(frozen=True)
class Trial:
    name: str
    group: str  # which table and plot it belongs to: "families", "long k", "bits", "speed" or "own"
    operands: Callable[[Device], tuple[Array, Array]]  # picklable, unless the trial runs alone
    contenders: tuple[Contender, ...]  # native comes first
    sample_side: int  # this many rows by this many columns go to mpmath
    phi: float | None = None
    error_free: bool = False
    timing_seconds: float | None = None
