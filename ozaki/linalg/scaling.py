"""Keeps the libraries away from the ends of the floating-point range, by exact scalings with powers of two.

OpenBLAS, cuBLAS and cuSOLVER multiply by the reciprocals of pivots, which overflow or vanish there. Such
matrices are rare, so they are scaled on the host, where no subnormal number is flushed to zero.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.arrays.adapters import raw_of
from ozaki.core.backend import Backend, NormRange
from ozaki.core.layout import DType
from ozaki.core.matrix import Matrix

_IDENTITY_NORMS = NormRange(1, 1)


class Moderate(NamedTuple):
    """The magnitudes that need no scaling: those from 2^-limit to 2^limit."""

    limit: int
    bounds: NormRange  # These are 2^-limit and 2^limit. Neither zero nor NaN lies between them.
    shift: int  # A factor of 2^shift makes the smallest subnormal number moderate.

    @staticmethod
    @functools.cache
    def of(dtype: DType, narrowing: int = 1) -> "Moderate":
        """Returns the range for a type. Its exponents are divided by `narrowing`."""
        info = np.finfo(dtype)
        limit = (info.maxexp - info.nmant - 4) // narrowing
        return Moderate(limit, NormRange(2.0**-limit, 2.0**limit), 2 * info.nmant + 2)

    @staticmethod
    def for_library_lu(backend: Backend) -> "Moderate":
        """Returns the range in which a library's LU is trusted. cuBLAS squares complex pivots."""
        return Moderate.of(backend.dtype, 3 if backend.card and backend.dtype.kind == "c" else 1)

    def are_extreme(self, magnitudes: NDArray[np.floating]) -> NDArray[np.bool_]:
        """Returns which magnitudes scaling would help. Zero and NaN are not among them."""
        return (magnitudes > self.bounds.greatest) | ((magnitudes < self.bounds.least) & (magnitudes != 0))

    def shifts(self, largest: NDArray[np.floating]) -> NDArray[np.integer]:
        """Returns how far it is safe to lift rows or columns with these largest entries, as exponents."""
        return np.minimum(self.limit - np.frexp(largest)[1], self.shift)


def has_moderate_diagonal(a: Matrix, b: Matrix | None = None) -> bool:
    """Returns whether the libraries can divide by every entry of the diagonal. On a GPU it waits.

    `Backend.has_diagonal_within` says when to give the right-hand sides `b`.
    """
    return a.backend.has_diagonal_within(a, Moderate.of(a.backend.dtype).bounds, b)


def pivot_sizes(a: Matrix) -> NDArray[np.floating]:
    """Returns the magnitudes on the diagonal, as a column for each member."""
    return abs(a.backend.to_host(a.diagonal)).mT


def sizes(a: Matrix) -> NDArray[np.floating]:
    """Returns the larger part of each finite entry, which unlike a complex magnitude cannot overflow."""
    values = a.backend.to_host(a)
    return np.nan_to_num(np.maximum(abs(values.real), abs(values.imag)), posinf=0)


def scale(a: Matrix, shifts: NDArray[np.integer] | int) -> None:
    """Multiplies the entries by 2^shifts, which broadcasts."""
    values = np.array(a.backend.to_host(a))
    with np.errstate(all="ignore"):
        for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
            np.ldexp(part, shifts, out=part)
    a.backend.assign(a, raw_of(values))


def is_moderate_system(dtype: DType, a: NormRange, b: NormRange = _IDENTITY_NORMS) -> bool:
    """Returns whether solving a·x = b cannot overflow or underflow on the way, given the norms of both."""
    moderate = Moderate.of(dtype)
    return not (
        max(a.greatest, b.greatest) > moderate.bounds.greatest or 0 < a.greatest < moderate.bounds.least
    )


def scale_system(a: Matrix, b: Matrix, a_norm: float, b_norm: float) -> int:
    """Scales both sides of an extreme system alike, as far as no entry loses a digit. Returns the exponent.

    That is even, so that Cholesky's factor is scaled exactly too.
    """
    moderate = Moderate.of(a.backend.dtype)
    if a_norm < moderate.bounds.least:
        shift = max(int(moderate.shifts(np.array(b_norm))), 0) // 2 * 2
    else:
        smallest = min(each[each > 0].min(initial=moderate.bounds.greatest) for each in (sizes(a), sizes(b)))
        shift = -min(max(int(np.frexp(smallest)[1]) + moderate.limit, 0), moderate.shift) // 2 * 2
    scale(a, shift)
    scale(b, shift)
    return shift
