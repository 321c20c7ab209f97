"""Iterative refinement with exactly rounded residuals. docs/solvers.md says why it works."""

import numpy as np
import scipy

from ozaki.api import level3
from ozaki.core.matrix import Matrix
from ozaki.linalg.trsm import Factors
from ozaki.report import warn_caller

PROGRESS = 0.5  # Each correction must be smaller than this share of the one before.
MOST_STEPS = 64


def refine(a: Matrix, b: Matrix, x: Matrix, factors: Factors) -> None:
    """Improves the solution x of a·x = b, or warns that it could not. It spoils b."""
    with x.backend.context.operations():
        failed = _unconverged_columns(a, b, x, factors)
    if failed:
        message = (
            f"refinement did not converge for {failed} of {x.columns} columns: result may not be accurate"
        )
        warn_caller(message, scipy.linalg.LinAlgWarning)


def _unconverged_columns(a: Matrix, b: Matrix, x: Matrix, factors: Factors) -> int:
    """Corrects x for as long as that helps, and returns how many of its columns have not converged."""
    backend = x.backend
    xp, limits = backend.context.xp, np.finfo(backend.dtype)
    exact = backend.settings._replace(accuracy="exact", max_bits=None)
    exact = exact._replace(method="auto") if exact.method == "native" else exact
    step, sums, u = backend.empty(x.rows, x.columns), backend.column_sums(a.T), limits.eps / 2
    solution, correction = x.values, step.values

    # Tiny columns are scaled up, or their residuals would underflow and look like convergence.
    shifts = -xp.frexp(abs(solution).max(axis=0))[1] - xp.frexp(sums.max())[1] // 2
    scales = xp.ldexp(xp.ones(x.columns, limits.dtype), shifts.clip(0, -limits.minexp))
    solution *= scales
    b.values[...] *= scales

    last = np.inf
    for _ in range(MOST_STEPS):
        level3.gemm(-1, a.raw, x.raw, 1, step.raw, 0, 0, exact, addend=b.raw)
        last_bit = 2 * u * abs(solution).max(axis=0)
        converged = (abs(correction) <= 2 * sums[:, None] * last_bit).all(axis=0)
        factors.solve(step)
        size = abs(correction).max(axis=0)
        converged &= size <= last_bit
        improving = size < PROGRESS * last
        solution += xp.where(improving | converged, correction, 0)
        if not (improving & ~converged).any():
            break
        last = xp.where(improving, size, 0)
    solution /= scales
    return int((~converged).sum())
