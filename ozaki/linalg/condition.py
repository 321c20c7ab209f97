"""Estimates of the condition number, and SciPy's warning for a matrix that is nearly singular."""

import functools
from collections.abc import Callable

import numpy as np
import scipy
from numpy.typing import NDArray

from ozaki.core.backend import Backend, NormRange, Wait
from ozaki.core.layout import Array, DType
from ozaki.core.matrix import Matrix
from ozaki.linalg.trsm import Factors
from ozaki.report import warn_caller

MOST_STEPS = 5
UNLIKELY = 1e-6  # This is also about the chance that a normal variate is smaller than it.


@functools.lru_cache(16)
def probe(order: int) -> NDArray[np.float64]:
    """Returns fixed normal variates. Solving with them gives at least the inverse's 2-norm times one such."""
    return np.random.default_rng(0).standard_normal(order)


def shows_no_harm(order: int, dtype: DType, by_probe: bool, norm: Array, evidence: Array) -> Array:
    """Returns whether a warning is ruled out, for one matrix of this 1-norm or for each of many.

    The `evidence` is the 1-norm of the solution for the probe, or else of the inverse.
    """
    margin = UNLIKELY / order**0.5 if by_probe else 0.5
    return norm * evidence < margin / float(np.finfo(dtype).eps)


def range_test(order: int, dtype: DType, by_probe: bool) -> Callable[[NormRange, NormRange], bool]:
    """Returns a test for `Backend.expect`, which applies `shows_no_harm` to the greatest of each range."""
    return lambda norms, evidence: shows_no_harm(order, dtype, by_probe, norms.greatest, evidence.greatest)


def check_by_probe(backend: Backend, factors: Factors, order: int, wait_for_norms: Wait[NormRange]) -> None:
    """Warns if the factored matrix is ill-conditioned. One solve, for the probe, usually rules that out."""
    vector, dtype = backend.native.empty(order, 1), backend.dtype
    backend.upload(vector.address, probe(order).astype(dtype))
    factors.solve(vector)
    if not backend.expect(range_test(order, dtype, True), wait_for_norms, backend.start_norm_range(vector)):
        warn_if_ill_conditioned(wait_for_norms().greatest, _inverse_norm(factors, vector), dtype)


def check_by_inverse(inverse: Matrix, wait_for_norms: Wait[NormRange], shift: int) -> None:
    """Warns if a matrix is ill-conditioned. Its own inverse is 2^-shift times the one given."""
    backend, wait_for_inverse = inverse.backend, inverse.backend.start_norm_range(inverse)
    is_harmless = backend.expect(
        range_test(inverse.rows, backend.dtype, False), wait_for_norms, wait_for_inverse
    )
    if shift or not is_harmless:
        warn_if_ill_conditioned(
            wait_for_norms().greatest, wait_for_inverse().greatest * 2.0**-shift, backend.dtype
        )


def _inverse_norm(factors: Factors, vector: Matrix) -> float:
    """Returns Hager's lower bound on the inverse's 1-norm (SIAM J. Sci. Stat. Comput. 5, 1984).

    The vector holds the solution for the probe, and is spoiled.
    """
    backend, order = vector.backend, vector.rows

    def solved(b: Array, adjoint: bool = False) -> Array:
        backend.upload(vector.address, b.astype(backend.dtype))
        (factors.H if adjoint else factors).solve(vector)
        return backend.context.download(vector.address, backend.dtype, (order,))

    with np.errstate(all="ignore"):
        evidence = float(abs(backend.context.download(vector.address, backend.dtype, (order,))).sum())
        found, b = [evidence / abs(probe(order)).sum()], np.full(order, 1 / order)
        for _ in range(MOST_STEPS):
            x = solved(b)
            found.append(abs(x).sum())
            slopes = abs(solved(np.where(x, np.sign(x), 1), adjoint=True))
            if len(found) > 2 and not slopes.max() > 1.1 * found[-1]:  # No other column promises much more.
                break
            b = np.eye(1, order, int(slopes.argmax()))[0]
        return float(np.max(found))


def warn_if_ill_conditioned(norm: float, inverse_norm: float, dtype: DType) -> None:
    """Gives SciPy's warning if the product of the two norms is so large that no digit can be trusted."""
    reciprocal = 1 / max(norm * inverse_norm, 1)
    if not reciprocal >= np.finfo(dtype).eps:
        message = f"Ill-conditioned matrix (rcond={reciprocal:.6g}): result may not be accurate."
        warn_caller(message, scipy.linalg.LinAlgWarning)
