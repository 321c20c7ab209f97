"""The distances of refined eigenpairs and of exponentials from mpmath's, in units of u."""

from __future__ import annotations

import itertools
import math

import mpmath
import numpy as np

from validation.decompositions.backward_errors import LEAST_ORDER, in_mpmath, unit_roundoff

BITS = 160
EIGENVALUE_LIMIT, EIGENVECTOR_LIMIT = 2, 4
# These two are shares of the matrix's norm.
EIGENVALUE_FLOOR, LEAST_GAP = 1e-26, 1e-12
SCIPY_FACTOR = 10


def _as_mpmath_matrix(a: np.ndarray) -> mpmath.matrix:
    return mpmath.matrix(in_mpmath(a).tolist())


class TrueEigenpairs:
    """The eigenvalues and eigenvectors of a Hermitian matrix, from mpmath."""

    def __init__(self, a: np.ndarray) -> None:
        with mpmath.workprec(BITS):
            values, vectors = mpmath.eigh(_as_mpmath_matrix(a))
        self._values, self._vectors = list(values), vectors.T.tolist()
        self._norm, self._unit = max(map(abs, self._values)), unit_roundoff(a)

    @mpmath.workprec(BITS)
    def value_error(self, values: np.ndarray) -> float:
        """Returns the largest error over u·|λ|, after taking off the part that the norm excuses."""
        if not np.isfinite(values).all():
            return math.inf
        errors = [0.0]
        for found, true in zip(values.tolist(), self._values, strict=True):
            if (excess := abs(found - true) - EIGENVALUE_FLOOR * self._norm) > 0:
                errors.append(float(excess / abs(true) / self._unit) if true else math.inf)
        return max(errors)

    @mpmath.workprec(BITS)
    def vector_error(self, vectors: np.ndarray) -> float:
        """Returns the largest distance, up to a phase, of a vector whose eigenvalue stands apart."""
        if not np.isfinite(vectors).all():
            return math.inf
        errors = [0.0]
        gaps = [mpmath.inf, *(high - low for low, high in itertools.pairwise(self._values)), mpmath.inf]
        for j, (found, true) in enumerate(zip(vectors.T.tolist(), self._vectors, strict=True)):
            if min(gaps[j : j + 2]) > LEAST_GAP * self._norm:
                phase = mpmath.sign(mpmath.fdot(found, true, conjugate=True)) or 1
                distance = mpmath.norm([x - phase * y for x, y in zip(found, true, strict=True)])
                errors.append(float(distance / self._unit))
        return max(errors)


class TrueExponential:
    """The exponential of a matrix, from mpmath."""

    def __init__(self, a: np.ndarray) -> None:
        with mpmath.workprec(BITS // 2):  # mpmath adds the bits that its squarings lose.
            self._true = np.array(mpmath.expm(_as_mpmath_matrix(a)).tolist())

    @mpmath.workprec(BITS)
    def error(self, found: np.ndarray) -> float:
        """Returns the worst relative error of the four quarters, since a large one would hide the others.

        A quarter that is zero is measured against the smallest that is not, and none against less than the
        smallest normal number.
        """
        if not np.isfinite(found).all():
            return math.inf
        halves = slice(len(found) // 2), slice(len(found) // 2, None)
        errors, sizes = (
            [mpmath.norm(list(whole[quarter].flat)) for quarter in itertools.product(halves, halves)]
            for whole in (in_mpmath(found) - self._true, self._true)
        )
        least = max(min(filter(None, sizes)), float(np.finfo(found.dtype).smallest_normal))
        worst = max(error / max(size, least) for error, size in zip(errors, sizes, strict=True))
        return float(worst / unit_roundoff(found))


def exponential_limit(order: int, scipy_error: float) -> float:
    """Returns what counts as being as accurate as SciPy: within a digit of its error, or within n·u."""
    return max(SCIPY_FACTOR * scipy_error, order, LEAST_ORDER)
