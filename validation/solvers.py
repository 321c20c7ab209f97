"""The solvers on hard matrices, with emulation forced, beside LAPACK and against mpmath."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np
import scipy.linalg

import ozaki
from validation import backward_errors
from validation.backward_errors import U
from validation.device import Device
from validation.output import Row
from validation.random_matrices import DTYPES, generator_for, spread

CHECKED = 12  # entries of each residual go to mpmath
MOST_REFINED = 100  # the largest order whose true solution is found
REFINED = "refined solve"


def _conditioned(rng: Any, n: int, dtype: Any, condition: float, definite: bool) -> np.ndarray:
    left, right = (np.linalg.qr(spread(rng, (n, n), 0, dtype))[0] for _ in range(2))
    return left * np.geomspace(1, 1 / condition, n) @ (left if definite else right).conj().T


def _badly_scaled(rng: Any, n: int, dtype: Any, definite: bool) -> np.ndarray:
    rows, columns = 10.0 ** rng.uniform(-40, 40, (2, n))
    return rows[:, None] * _conditioned(rng, n, dtype, 10, definite) * (rows if definite else columns)


def _graded(rng: Any, n: int, dtype: Any, definite: bool) -> np.ndarray:
    """Entries fall by 30 decades from the diagonal to the corners."""
    return _conditioned(rng, n, dtype, 10, definite) * 10.0 ** (
        -30 / n * abs(np.subtract.outer(range(n), range(n)))
    )


FAMILIES: dict[str, Callable[[Any, int, Any, bool], np.ndarray]] = {
    "badly scaled": _badly_scaled,
    "graded": _graded,
    "condition 1e13": lambda rng, n, dtype, definite: _conditioned(rng, n, dtype, 1e13, definite),
}


@dataclass(frozen=True)
class SolverTrial:
    kind: str
    family: str
    order: int
    seed: int

    @property
    def name(self) -> str:
        return f"solvers: {self.family}, {self.kind}"

    def record(self, device: Device) -> Row:
        rng, n, dtype = generator_for(self.name, self.seed), self.order, DTYPES[self.kind]
        a, definite = (FAMILIES[self.family](rng, n, dtype, each) for each in (False, True))
        definite, b = (definite + definite.conj().T) / 2, spread(rng, (n, n // 2), 2, dtype)
        lower, every = np.linalg.qr(a)[1].T, np.arange(n)

        def triangular(linalg: Any, xp: Any) -> backward_errors.Residual:
            x = linalg.solve_triangular(xp.asarray(lower), xp.asarray(b), lower=True)
            return backward_errors.of_triangular_solve(lower, b, x, every, every[: n // 2])

        def lu(linalg: Any, xp: Any) -> backward_errors.Residual:
            factors, pivots = linalg.lu_factor(xp.asarray(a))
            return backward_errors.of_lu(a, factors, pivots, every, every)

        def cholesky(linalg: Any, xp: Any) -> backward_errors.Residual:
            return backward_errors.of_cholesky(
                definite, linalg.cholesky(xp.asarray(definite), True), every, every
            )

        results = {}
        for label, residual in {"triangular solve": triangular, "LU": lu, "Cholesky": cholesky}.items():
            with (
                ozaki.options(method="ozaki2", accuracy="entrywise", device=device.kind),
                ozaki.record() as log,
            ):
                ours = residual(ozaki.linalg, device.xp).largest(CHECKED)
            results[label] = _result(
                ours, residual(scipy.linalg, np).largest(CHECKED), backward_errors.limit(n, dtype)
            )
            if not any(report.method == "ozaki2" for report in log):
                results[label]["broken"] = "no update was emulated"
        if self.family == "condition 1e13":
            a = FAMILIES[self.family](rng, min(n, MOST_REFINED), dtype, False)
            results[REFINED] = _refined(a, b[: len(a), 0], device)
        return {"name": self.name, "group": "solvers", "order": n, "results": results}


def trials(order: int, seed: int) -> Iterator[SolverTrial]:
    return (SolverTrial(kind, family, order, seed) for kind in DTYPES for family in FAMILIES)


def _result(ours: float, lapack: float, limit: float) -> Row:
    broken = {} if ours <= limit else {"broken": f"an error of {ours:.3g} u is over the bound of {limit} u"}
    return {"max": ours, "lapack": lapack, **broken}


def _refined(a: np.ndarray, b: np.ndarray, device: Device) -> Row:
    with warnings.catch_warnings(record=True, action="always") as caught:
        given = device.xp.asarray(a), device.xp.asarray(b)
        ours = device.to_host(ozaki.linalg.solve(*given, refine=True, method="ozaki2", device=device.kind))
    factors = scipy.linalg.lu_factor(a)
    with mpmath.workprec(300):
        # With mpmath's residuals, each step gains about three digits.
        matrix, true = mpmath.matrix(a.tolist()), mpmath.zeros(len(b), 1)
        for _ in range(20):
            residual = np.array((mpmath.matrix(b.tolist()) - matrix * true).tolist(), complex)[:, 0]
            step = scipy.linalg.lu_solve(factors, residual if a.dtype.kind == "c" else residual.real)
            true += mpmath.matrix(step.tolist())
            if abs(step).max() < 2.0**-70 * mpmath.norm(true, "inf"):
                break
        errors = [
            float(mpmath.norm(true - mpmath.matrix(x.tolist()), "inf") / mpmath.norm(true, "inf") / U)
            for x in (ours, scipy.linalg.lu_solve(factors, b))
        ]
    return _result(errors[0], errors[1], 2) | ({"broken": str(caught[0].message)} if caught else {})
