"""The true entries of a product, from mpmath."""

from __future__ import annotations

import cmath
import math
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np

from validation.promises import Entry, Real, Sizes

# Products of doubles lie between 2⁻²¹⁴⁸ and 2²⁰⁴⁸, so with this many bits their sums are exact.
PRECISION = 4300


class Factor:
    """A row of A or a column of B, converted once for all the entries that use it."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.result_type(values, np.float64))
        self.is_finite = bool(np.isfinite(values).all())
        if not self.is_finite:
            return
        self.numbers = np.array([mpmath.mpmathify(value) for value in self.values.tolist()], object)
        # Magnitudes are kept as mantissa·2^exponent: as floats they could overflow or vanish.
        real, imaginary = self.values.real, self.values.imag
        self.exponents = np.frexp(np.maximum(abs(real), abs(imaginary)))[1]
        self.mantissas = np.hypot(np.ldexp(real, -self.exponents), np.ldexp(imaginary, -self.exponents))
        self.largest = _reduce(np.max, self.mantissas, self.exponents)
        self.norm1 = _reduce(np.sum, self.mantissas, self.exponents)
        self.norm2 = mpmath.sqrt(_reduce(np.sum, self.mantissas**2, 2 * self.exponents))


def _reduce(operation: Any, mantissas: np.ndarray, exponents: np.ndarray) -> Real:
    if not mantissas.any():
        return mpmath.mpf(0)
    top = int(exponents[mantissas > 0].max())
    return mpmath.ldexp(float(operation(np.ldexp(mantissas, exponents - top))), top)


@dataclass(frozen=True)
class Truth:
    exact: Any  # an mpmath number
    expected: complex
    sizes: Sizes | None

    def beside(self, index: tuple[int, ...], computed: complex) -> Entry:
        error = abs(self.exact - computed) if cmath.isfinite(computed) else math.inf
        return Entry(index, computed, self.expected, error, self.sizes)


def true_entry(row: Factor, column: Factor, dtype: np.dtype[Any]) -> Truth:
    if not (row.is_finite and column.is_finite):
        special = ~(np.isfinite(row.values) & np.isfinite(column.values))
        with np.errstate(invalid="ignore"):
            return Truth(mpmath.nan, (row.values[special] * column.values[special]).sum().item(), None)
    mantissas = row.mantissas * column.mantissas
    with mpmath.workprec(PRECISION):
        exact = mpmath.fdot(row.numbers[mantissas > 0], column.numbers[mantissas > 0])
        real, imaginary = _rounded(exact.real, dtype), _rounded(exact.imag, dtype)
    sizes = Sizes(
        absolute=_reduce(np.sum, mantissas, row.exponents + column.exponents),
        norms=row.norm2 * column.norm2,
        fixed_point=row.largest * column.norm1 + row.norm1 * column.largest,
        value=abs(exact),
    )
    return Truth(exact, complex(real, imaginary) if dtype.kind == "c" else real, sizes)


def _rounded(value: Real, dtype: np.dtype[Any]) -> float:
    """To nearest even in one step. mpmath's own conversion rounds a subnormal twice."""
    limits = np.finfo(dtype)
    last_place = max(mpmath.frexp(value)[1] - 1, int(limits.minexp)) - int(limits.nmant)
    nearest = mpmath.ldexp(mpmath.nint(mpmath.ldexp(value, -last_place)), last_place)
    if abs(nearest) > float(limits.max):
        return math.inf if nearest > 0 else -math.inf
    return float(nearest)
