"""The unitary polar factor, by the dynamically weighted Halley iteration (QDWH) with Cholesky steps only.

The iteration is Nakatsukasa, Bai and Gygi's (SIAM J. Matrix Anal. Appl. 31, 2010). Its first steps usually
need a QR. Here no step has so large a weight: each lifts small singular values twentyfold, and is repeated
for as long as any remain. That takes more steps, but far cheaper ones.
"""

import math
from typing import NamedTuple

from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra, potrf
from ozaki.linalg.algebra import combine, frobenius, gram, product, weighted_sum
from ozaki.linalg.decomposition import HandOver, require, roundoff
from ozaki.linalg.trsm import Triangular

# A step is designed for singular values from this one up to 1. Then c is under 100, and Cholesky is stable.
LEAST_DESIGNED = 0.05
MOST_STEPS = 24
POWER_STEPS = 4  # The search for small singular values takes so many products in each step.


class Halley(NamedTuple):
    """The function x·(a + b·x²)/(1 + c·x²), which a step applies to each singular value."""

    a: float
    b: float
    c: float

    @staticmethod
    def best_for(least: float) -> "Halley":
        """Returns the function that brings the interval from `least` to 1 nearest to 1."""
        square = least * least
        d = math.cbrt(4 * (1 - square) / square**2)
        root = math.sqrt(1 + d)
        a = root + math.sqrt(8 - 4 * d + 8 * (2 - square) / (square * root)) / 2
        b = (a - 1) ** 2 / 4
        return Halley(a, b, a + b - 1)

    def __call__(self, x: float) -> float:
        return min(x * (self.a + self.b * x * x) / (1 + self.c * x * x), 1)


def unitary_factor(A: Matrix) -> tuple[Matrix, float]:
    """Returns the unchecked U of A = U·P, and a lower bound on ‖A‖₂. A must not be wide, tiny or huge."""
    backend, u, size = A.backend, roundoff(A.backend), frobenius(A)
    require(size > 0)
    G = gram(A)
    gram_size = frobenius(combine(G, (1, G), hermitian=True))
    scale = 1 / math.sqrt(gram_size)
    # Noise below the rounding errors gives a singular matrix full rank, so that U comes out complete.
    X = weighted_sum((scale, A), noise=u * scale * gram_size / size / math.sqrt(A.rows))
    D = combine(G, (scale**2, G), shift=-1)  # D is always XᴴX − I.
    Y, probes, least = backend.empty(A.rows, A.columns), algebra.probes(backend.native, A.columns), 0.0
    for _ in range(MOST_STEPS):
        distance = frobenius(D)
        if distance < math.sqrt(u) / 2:  # A step of Newton and Schulz squares what is left.
            product(X, D, Y, -0.5)
            return combine(X, (1, X), (1, Y)), gram_size / size
        if least > LEAST_DESIGNED:
            least = max(_least_singular_value(D, probes, least), math.sqrt(max(1 - distance, 0)))
        step = Halley.best_for(least := max(least, LEAST_DESIGNED))
        combine(D, (step.c, D), shift=1 + step.c)  # This is I + c·XᴴX.
        require(not potrf.factor(D).item())
        backend.copy(X, Y)
        potrf.Cholesky(Triangular(D, lower=True)).T.solve(Y.T)  # Y = X·(I + c·XᴴX)⁻¹
        combine(X, (step.b / step.c, X), (step.a - step.b / step.c, Y))
        combine(gram(X, D), (1, D), shift=-1, hermitian=True)
        least = step(least)
    raise HandOver


def _least_singular_value(D: Matrix, probes: Matrix, expected: float) -> float:
    """Returns the least singular value to design a step for: the one `expected`, unless the probes find less.

    They take some steps of the power method on D, and keep what they have found for the next call.
    """
    D, other = D.on(probes.backend), probes.backend.empty(probes.rows, probes.columns)
    for _ in range(POWER_STEPS // 2):
        product(D, product(D, probes, other), probes)
    before, after = frobenius(other), frobenius(probes)
    if not after > 0:
        return expected
    combine(probes, (1 / after, probes))
    found = math.sqrt(max(1 - after / before, 0))
    # The method is slow to tell small values apart, so any that it finds may be tiny.
    return min(expected, found) if found > 0.75 else 0
