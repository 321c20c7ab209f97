"""The error of a computed product against exact arithmetic, sharing no code with the schemes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

_UNIT_ROUNDOFF = 2.0**-53


def largest_error(rows: NDArray, columns: NDArray, computed: NDArray) -> float:
    """The largest error of `computed` as `rows @ columns`, in units of u·|A||B|. NaN if any entry is.

    Exact for entries of ordinary size, whose products neither overflow nor underflow.
    """
    errors = np.empty(computed.shape)
    for (i, j), value in np.ndenumerate(computed):
        a, b = rows[i], columns[:, j]
        errors[i, j] = math.hypot(
            _dot_minus(np.r_[a.real, -a.imag], np.r_[b.real, b.imag], value.real),
            _dot_minus(np.r_[a.real, a.imag], np.r_[b.imag, b.real], value.imag),
        )
    return float(np.max(errors / (_UNIT_ROUNDOFF * (abs(rows) @ abs(columns)))))


def _dot_minus(x: NDArray, y: NDArray, value: float) -> float:
    """x·y − value, rounded once: products of halves are exact, and `fsum` adds them exactly."""
    terms = np.concatenate([p * q for p in _halves(x) for q in _halves(y)])
    return math.fsum([*terms[terms != 0].tolist(), -value])


def _halves(x: NDArray) -> tuple[NDArray, NDArray]:
    """Veltkamp's split into two parts of at most 26 bits."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
