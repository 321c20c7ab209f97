"""What each `accuracy` promises, written out apart from the library, and the verdict on a product.

An entry must be within its promise and within the tighter `Report.bound`, but as many entries as
`Report.native_entries` are held only to the BLAS's bound. An "exact" entry must be correctly rounded, a sum
of zeros must be zero, and Inf and NaN must be those of a plain loop. The default must make no error on an
identity, a permutation or small integers.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Accuracy: TypeAlias = str | int
Real: TypeAlias = Any  # a float, or an mpmath number where a float would overflow or underflow


@dataclass(frozen=True)
class Sizes:
    """The magnitudes that the bounds on one entry c = a·b are made of."""

    absolute: Real  # |a|·|b|
    norms: Real  # ‖a‖₂‖b‖₂
    fixed_point: Real  # max|a| ‖b‖₁ + ‖a‖₁ max|b|
    value: Real  # |c|


@dataclass(frozen=True)
class Entry:
    """One computed entry beside its reference."""

    index: tuple[int, ...]
    computed: complex
    expected: complex  # the exact value rounded once, or what a plain loop makes of Inf and NaN
    error: Real  # |computed − exact|, which is infinite for a computed Inf or NaN
    sizes: Sizes | None  # None if the row or the column holds an Inf or a NaN


@dataclass(frozen=True)
class Promise:
    """What one product is held to."""

    accuracy: Accuracy
    k: int
    dtype: np.dtype[Any]
    native_entries: int = 0
    factor: float | None = None  # one that the report claims to have proved in place of 4√k

    def broken_by(self, entries: Sequence[Entry]) -> str | None:
        """Says what is wrong with these distinct entries of the product, if anything is.

        A report counts the entries that were computed natively but does not name them. So that many, and
        no more, may miss the promise, provided that they are within the BLAS's bound.
        """
        missed = [entry for entry in entries if not self._holds(entry, natively=False)]
        if self.accuracy != "exact" and len(missed) <= self.native_entries:
            missed = [entry for entry in missed if not self._holds(entry, natively=True)]
        if not missed:
            return None
        first = missed[0]
        return (
            f"{len(missed)} of {len(entries)} entries checked are outside their bound: "
            f"entry {first.index} is {first.computed!r} and should be {first.expected!r}"
        )

    def largest_over_bound(self, entries: Sequence[Entry]) -> float:
        """The largest error over its bound. With native entries about, that is the looser of the two."""
        bounds = (self._bound, self._blas_bound) if self.native_entries else (self._bound,)
        ratios = (
            float(entry.error / max(bound(entry.sizes) for bound in bounds))
            for entry in entries
            if entry.sizes is not None and cmath.isfinite(entry.expected)
        )
        return max(ratios, default=0.0)

    def _holds(self, entry: Entry, natively: bool) -> bool:
        if entry.computed == entry.expected:  # even if infinite
            return True
        if entry.sizes is None and self.dtype.kind == "c":
            return not cmath.isfinite(entry.computed)
        if entry.sizes is None:
            return cmath.isnan(entry.computed) and cmath.isnan(entry.expected)
        if self.accuracy == "exact" or entry.sizes.absolute == 0:
            return False
        return bool(entry.error <= (self._blas_bound if natively else self._bound)(entry.sizes))

    def _bound(self, sizes: Sizes) -> Real:
        u, subnormal = _resolution(self.dtype)
        if isinstance(self.accuracy, int):
            return 2.0 ** (1 - self.accuracy) * sizes.fixed_point + u * sizes.value + subnormal
        factor = min(4 * math.sqrt(self.k), math.inf if self.factor is None else self.factor)
        return factor * u * (sizes.norms if self.accuracy == "normwise" else sizes.absolute) + subnormal

    def _blas_bound(self, sizes: Sizes) -> Real:
        """The classical bound on an inner product summed in any order, each product free to underflow."""
        u, subnormal = _resolution(self.dtype)
        roundings, parts = (self.k + 2, 2) if self.dtype.kind == "c" else (self.k, 1)
        if roundings * u >= 1 or sizes.absolute > float(np.finfo(self.dtype).max):
            return math.inf  # there is none for so long a sum, or where a partial sum may overflow
        gamma = roundings * u / (1 - roundings * u)
        return math.sqrt(parts) * gamma * sizes.absolute + parts * self.k * subnormal


def relative_errors(entries: Sequence[Entry], dtype: np.dtype[Any]) -> list[float]:
    """Errors in units of u·|A||B|, for the entries that have such a unit and a finite value.

    The unit is never under the smallest subnormal, since no result is finer than that.
    """
    u, subnormal = _resolution(dtype)
    return [
        float(entry.error / max(u * entry.sizes.absolute, subnormal))
        for entry in entries
        if entry.sizes is not None and entry.sizes.absolute > 0 and cmath.isfinite(entry.expected)
    ]


def rms_limit(native_rms: float) -> float:
    """The rms error that the default may have, in units of u·|A||B|."""
    return max(2.0, 2 * native_rms)


def _resolution(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The unit roundoff and the smallest subnormal."""
    limits = np.finfo(dtype)
    return float(limits.eps) / 2, float(limits.smallest_subnormal)
