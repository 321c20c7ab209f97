"""The unitary polar factor, by Newton and Schulz's iteration, which is made of products alone.

Each step is scaled to lift the small singular values as fast as is stable (Chen and Chow, "A stable scaling
of Newton-Schulz for improving the sign function computation of a Hermitian matrix", 2014).
"""

import math
from collections.abc import Iterator

from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra, potrf
from ozaki.linalg.algebra import combine, frobenius, gram, product, weighted_sum
from ozaki.linalg.decomposition import MOST_BOUND, HandOver, bound, require, roundoff
from ozaki.linalg.trsm import Triangular

# A step is designed for singular values from this one up. It lifts smaller ones 2.5 times, but takes the
# greatest down to a quarter. A steeper step would take that nearer to zero, and so magnify its errors.
LEAST_DESIGNED = 0.1
MOST_ROUNDS = 6  # A round estimates the least singular value, and takes the steps that this calls for.


def unitary_factor(A: Matrix) -> tuple[Matrix, float]:
    """Returns the unchecked U of A = U·P, and a lower bound on ‖A‖₂. A must not be wide, tiny or huge."""
    u, size = roundoff(A.backend), frobenius(A)
    require(size > 0 and bound(A) < MOST_BOUND)  # Larger errors could turn a singular value negative.
    G = gram(A)
    # The Frobenius norms of G and G² bracket ‖A‖₂. Each pass also mirrors a lower triangle.
    square_size = frobenius(combine(G, (size**-2, G), hermitian=True))
    fourth = gram(G)
    fourth_size = frobenius(combine(fourth, (1, fourth), hermitian=True))
    del fourth
    lower, upper = size * math.sqrt(fourth_size / square_size), size * fourth_size**0.25
    # Noise as small as the rounding errors gives a singular matrix full rank, so that U comes out complete.
    X = weighted_sum((1 / upper, A), noise=3 * u * lower / upper / math.sqrt(A.rows))
    combine(G, ((size / upper) ** 2, G))
    Y, distance = A.backend.empty(A.rows, A.columns), math.inf
    for _ in range(MOST_ROUNDS):
        least = math.sqrt(1 - distance) if distance < 0.5 else _least_singular_value(G)
        for scale in _scales(least, u):
            # X is added apart from the product, which would round its smallest columns away.
            combine(G, (-0.5 * scale**3, G), hermitian=True)
            X, Y = product(X, G, Y, beta=1.5 * scale, addend=X), X
            gram(X, G)
        distance = algebra.distance_from_identity(G)
        if distance < math.sqrt(A.columns * u):  # One more step squares what is left.
            return product(X, G, Y, -0.5, 1, addend=X), lower
        combine(G, (1, G), shift=1)
    raise HandOver


def _least_singular_value(G: Matrix) -> float:
    """Returns a low estimate of X's least singular value, by inverse iteration on XᴴX, or 0 if that fails."""
    L = G.copy()
    if potrf.factor(L).item():
        return 0
    triangle, probes = Triangular(L, lower=True), algebra.probes(G.backend.native, G.rows)
    for each in triangle, triangle.H, triangle:
        each.solve(combine(probes, (1 / (frobenius(probes) or 1), probes)))
    growth = frobenius(probes)
    # So few steps overestimate the value. An estimate that is too low costs a step, and one too high a round.
    return 0.6 / growth if growth > 0 else 0


def _scales(least: float, u: float) -> Iterator[float]:
    """Yields the factor by which each step scales X, to bring singular values from `least` up within √u of 1.

    XᴴX cannot show a value below √u. For such a one, the steps go only as far as is sure to be needed.
    """
    is_known = least > 10 * math.sqrt(u)
    least, goal = (least, 1 - math.sqrt(u) / 2) if is_known else (math.sqrt(u), LEAST_DESIGNED)
    while least < goal:
        designed = max(least, LEAST_DESIGNED)
        scale = math.sqrt(3 / (1 + designed + designed**2))
        least = scale * least * (3 - (scale * least) ** 2) / 2
        yield scale
