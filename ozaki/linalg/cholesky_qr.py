"""QR of a tall matrix from the Cholesky factor of its Gram matrix, repeated until Q is orthonormal.

A pass loses orthogonality as the square of the condition, so two suffice up to about 10⁷ (Yamamoto et al.,
ETNA 44, 2015). Beyond that, a shifted pass first lowers the condition (Fukaya et al., SIAM J. Sci. Comput.
42, 2020).
"""

import math

import numpy as np
from numpy.typing import NDArray

from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra, potrf
from ozaki.linalg.algebra import combine, frobenius, gram, product
from ozaki.linalg.decomposition import MOST_FROBENIUS, HandOver, bound, require, roundoff
from ozaki.linalg.trsm import Triangular

MOST_PLAIN_PASSES = 3
MOST_SHIFTED_PASSES = 2
LEAST_ASPECT_TO_SHIFT = 4  # With fewer rows for each column, so many passes would lose to Householder's QR.
# Errors of so many u in a typical column need no further pass. Householder's QR has as much.
HARMLESS_ERROR = 64


def factor(A: Matrix) -> tuple[Matrix, Matrix]:
    """Returns Q and R, both new, or hands over. No column may be tiny or huge."""
    Q, R, shifts = algebra.explicit(A), None, 0
    for done in range(MOST_PLAIN_PASSES + MOST_SHIFTED_PASSES):
        require(done - shifts < MOST_PLAIN_PASSES)
        G = gram(Q)
        squares, is_shifted = algebra.diagonal(G).real, False
        if not R:  # This is the first pass, so Q is still A.
            require(squares.min() > 0)
            norms = np.sqrt(squares)
        if R and algebra.distance_from_identity(excess := G.copy()) ** 2 < _most_loss(Q) / 4:
            Q, R = _nudged(Q, R, excess)
        else:
            # The trace counts the directions found so far. If they are few, the rank is probably low.
            may_have_full_rank = not R or squares.sum() > A.columns / 4
            is_tall = A.rows >= LEAST_ASPECT_TO_SHIFT * A.columns
            L, is_shifted = _cholesky(G, is_tall and may_have_full_rank and shifts < MOST_SHIFTED_PASSES)
            shifts += is_shifted
            Triangular(L.H.T, lower=True).solve(Q.T)  # Q = Q·L⁻ᴴ
            R = product(L.H, R) if R else algebra.explicit(L.H)
        if not is_shifted and is_orthonormal(Q):
            _require_product(A, Q, R, norms)
            return Q, R
    raise HandOver


def _cholesky(G: Matrix, may_shift: bool) -> tuple[Matrix, bool]:
    """Returns the Cholesky factor of a Gram matrix, and whether the diagonal had to be raised to find it.

    It may spoil G, and hands over if there is no factor.
    """
    L = G.copy()
    if not potrf.factor(L, clean=True).item():
        return L, False
    require(may_shift)
    combine(G.diagonal, (1 + 4 * G.columns * roundoff(G.backend), G.diagonal))
    require(not potrf.factor(G, clean=True).item())
    return G, True


def _nudged(Q: Matrix, R: Matrix, excess: Matrix) -> tuple[Matrix, Matrix]:
    """Makes a pass to first order, in place, for a Q whose Gram matrix is I + `excess`. It spoils `excess`.

    The Cholesky factor is then I + E, where E is a triangle of the excess, and its inverse is I − E.
    """
    Q.backend.clear_above(excess)
    combine(excess.diagonal, (0.5, excess.diagonal))
    change = product(Q, excess.H)
    combine(Q, (1, Q), (-1, change))
    return Q, combine(R, (1, R), (1, product(excess.H, R, change[: R.rows, :])))


def _most_loss(Q: Matrix) -> float:
    """Returns the Frobenius norm of QᴴQ − I that counts as no loss. Sums over many rows err more."""
    typical = min(max(HARMLESS_ERROR, math.sqrt(Q.rows) / 2), MOST_FROBENIUS / 2) * roundoff(Q.backend)
    return min(typical * math.sqrt(Q.columns), bound(Q) / algebra.PROBE_MARGIN)


def is_orthonormal(Q: Matrix) -> bool:
    """Returns whether probes find the columns as orthonormal as Householder's QR would make them."""
    most = _most_loss(Q)
    Q, probes = Q.on(Q.backend.native), algebra.probes(Q.backend, Q.columns)
    return frobenius(product(Q.H, product(Q, probes), probes, beta=-1)) <= most


def _require_product(A: Matrix, Q: Matrix, R: Matrix, norms: NDArray) -> None:
    """Hands over unless probes find A = Q·R, with each column's error measured against its own norm."""
    most, probes = bound(A) / algebra.PROBE_MARGIN, algebra.probes(A.backend, A.columns)
    combine(probes, (0, probes), row_weights=1 / norms)
    A, Q, R = (each.on(A.backend.native) for each in (A, Q, R))
    require(frobenius(product(Q, product(R, probes), product(A, probes), beta=-1)) <= most)
