"""Reduces a generalized Hermitian eigenproblem to a standard one, by the Cholesky factor of its b."""

import math
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from ozaki.core.backend import NormRange
from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra, potrf, scaling
from ozaki.linalg.algebra import combine, product, weighted_sum
from ozaki.linalg.decomposition import moderated
from ozaki.linalg.trsm import Triangular

MOST_UNLIKE = 16  # Basis vectors whose lengths are within this factor of each other are left as they are.


class Metric(NamedTuple):
    """The definite matrix b, as S·L·Lᴴ·S/factor for a diagonal S. `kind` is LAPACK's type of problem."""

    L: Triangular
    lengths: NDArray[np.float64] | None  # These powers of two are S. Without them, it is the identity.
    factor: float
    kind: int

    @staticmethod
    def of(b: Matrix, kind: int = 1) -> "Metric":
        """Factors a copy of b, from its lower triangle, or raises SciPy's error."""
        B, exponents = weighted_sum((1, b), hermitian=True), np.frexp(algebra.diagonal(b).real)[1] // 2
        low, high = exponents.min(), exponents.max()
        is_graded = high - low > math.log2(MOST_UNLIKE)
        lengths = np.ldexp(1.0, exponents - (low + high) // 2) if is_graded else None
        L, factor = moderated(B if lengths is None else _scaled(B, 1 / lengths))
        if info := potrf.factor(L, clean=True).item():
            raise LinAlgError(
                f"The leading minor of order {info} of B is not positive definite. The factorization of B "
                "could not be completed and no eigenvalues or eigenvectors were computed."
            )
        return Metric(Triangular(L, lower=True), lengths, factor, kind)

    def standard_form(self, A: Matrix) -> tuple[Matrix, tuple[float, ...]]:
        """Returns the standard problem's matrix, and the factors by which it has been scaled. It spoils A.

        That is L⁻¹·A·L⁻ᴴ for a problem of the first kind, and otherwise Lᴴ·A·L.
        """
        first: tuple[float, ...] = ()
        if self.lengths is not None:
            first = _scale_within_range(A, 1 / self.lengths if self.kind == 1 else self.lengths)
        A, before = moderated(A)
        if self.kind == 1:
            self.L.solve(A)
            self.L.H.T.solve(A.T)
        else:
            product(self.L.matrix.H, product(A, self.L.matrix), A)
        A, after = moderated(combine(A, (1, A), hermitian=True))
        return A, (*first, before, after, 1 / self.factor if self.kind == 1 else self.factor)

    def vectors_from(self, Y: Matrix) -> Matrix:
        """Returns the problem's eigenvectors, given those of its standard form, which it may spoil."""
        weights = (np.ones(Y.rows) if self.lengths is None else self.lengths) / math.sqrt(self.factor)
        if self.kind == 3:
            Y = product(self.L.matrix, Y)
        else:
            self.L.H.solve(Y)
            weights = 1 / weights
        return Y if np.all(weights == 1) else combine(Y, (0, Y), row_weights=weights)


def _scaled(A: Matrix, weights: NDArray[np.float64]) -> Matrix:
    """Scales both the rows and the columns in place, and returns the matrix."""
    return combine(A, (0, combine(A, (0, A), row_weights=weights)), column_weights=weights)


def _scale_within_range(A: Matrix, weights: NDArray[np.float64]) -> tuple[float, ...]:
    """Does `_scaled` by powers of two. Returns any further factors that keep the entries in range."""
    norm, low, high = A.backend.one_norm(A), weights.min(), weights.max()
    extremes = NormRange(norm * low * low, norm * high * high)
    if not norm > 0 or scaling.Moderate.of(A.backend.dtype).bounds.covers(extremes):
        _scaled(A, weights)
        return ()
    # Such matrices are rare, so each entry gets its whole shift at once, on the host.
    exponents, sizes = np.frexp(weights)[1] - 1, scaling.sizes(A)
    shifts = exponents[:, None] + exponents
    greatest = (np.frexp(sizes)[1] + shifts)[sizes > 0].max()
    half = int(np.clip(-greatest // 2, -1022, 1022))  # The whole factor may lie beyond the range.
    scaling.scale(A, shifts + 2 * half)
    return 2.0**half, 2.0**half
