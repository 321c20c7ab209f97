"""Estimates of the condition number, and SciPy's warning for a matrix that is nearly singular."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from ozaki.core.layout import DType
from ozaki.linalg.backend import Backend
from ozaki.linalg.trsm import Factors
from ozaki.report import warn_caller

MOST_STEPS = 5
UNLIKELY = 1e-6  # This is also about the chance that a normal variate is smaller than it.


def probe(order: int) -> NDArray[np.float64]:
    """Returns fixed normal variates. Solving with them gives at least the inverse's 2-norm times one such."""
    return np.random.default_rng(0).standard_normal(order)


def probe_shows_no_harm(solved_norm: Any, norm: Any, order: int, dtype: DType) -> Any:
    """Returns whether the 1-norm of the probe's solution rules out a warning, for one matrix or for many."""
    return solved_norm * order**0.5 * norm < UNLIKELY / np.finfo(dtype).eps


def inverse_norm(backend: Backend, factors: Factors, order: int, norm: float) -> float:
    """Returns a lower bound on the inverse's 1-norm, for a matrix of this 1-norm.

    Unless that is far too small for a warning, it is Hager's (SIAM J. Sci. Stat. Comput. 5, 1984).
    """
    vector = backend.native.empty(order, 1)

    def solved(b: NDArray[Any], adjoint: bool = False) -> NDArray[Any]:
        backend.context.upload(vector.address, b.astype(backend.dtype))
        (factors.H if adjoint else factors).solve(vector)
        return backend.context.download(vector.address, backend.dtype, (order,))

    with np.errstate(all="ignore"):
        length, b = float(abs(solved(variates := probe(order))).sum()), np.full(order, 1 / order)
        found = [length / abs(variates).sum()]
        for _ in range(0 if probe_shows_no_harm(length, norm, order, backend.dtype) else MOST_STEPS):
            found.append(abs(x := solved(b)).sum())
            slopes = abs(solved(np.where(x, np.sign(x), 1), adjoint=True))
            if len(found) > 2 and not slopes.max() > 1.1 * found[-1]:  # No other column promises much more.
                break
            b = np.eye(1, order, int(slopes.argmax()))[0]
        return float(np.max(found))


def warn_if_ill_conditioned(norm: float, inverse_norm: float, dtype: DType) -> None:
    if not (reciprocal := 1 / max(norm * inverse_norm, 1)) >= np.finfo(dtype).eps:
        warn_caller(
            f"Ill-conditioned matrix (rcond={reciprocal:.6g}): result may not be accurate.", LinAlgWarning
        )
