"""Iterates the amplitude or the lambda equations to convergence."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from apps.ccsd.amplitudes import Amplitudes, exchanged, pack, unpack
from apps.ccsd.diis import Diis
from apps.ccsd.equations import amplitude_residual, first_order_residual
from apps.ccsd.hamiltonian import Hamiltonian
from apps.ccsd.lambda_equations import LambdaEquations
from apps.common.command import progress
from apps.common.device import Array, clock, namespace
from apps.common.errors import AppError


@dataclass(frozen=True)
class Stopping:
    tolerance: float = 1e-9  # on the residual's 2-norm, over the singles and the doubles with i ≥ j
    iterations: int = 100


@dataclass(frozen=True)
class Iteration:
    energy: float | None  # the lambda equations have none
    residual: float
    seconds: float


@dataclass(frozen=True)
class Solution:
    vector: Array  # These are the packed amplitudes at which the last iteration was evaluated.
    singles_shape: tuple[int, int]
    iterations: list[Iteration]
    converged: bool
    repeat_last: Callable[[], object]  # This does the last iteration again, on the same data.

    @property
    def amplitudes(self) -> Amplitudes:
        """The amplitudes at which the last iteration was evaluated."""
        return unpack(self.vector, *self.singles_shape)


class _Step(NamedTuple):
    """What one iteration gives."""

    energy: float | None
    residual: float
    vector: Array  # These are the packed amplitudes for the next iteration.
    diis: Diis


def solve_amplitudes(h: Hamiltonian, stopping: Stopping) -> Solution:
    mp2 = -pack(first_order_residual(h)) / _diagonal(h)
    return _iterate("CCSD", h, lambda t: amplitude_residual(h, t), mp2, stopping)


def solve_lambda(equations: LambdaEquations, stopping: Stopping) -> Solution:
    t1, t2 = equations.t
    first_order = pack(Amplitudes(2 * t1, 4 * t2 - 2 * exchanged(t2)))
    return _iterate("lambda", equations.h, lambda lam: (equations.residual(lam), None), first_order, stopping)


def _diagonal(h: Hamiltonian) -> Array:
    return pack(Amplitudes(h.gaps, h.gaps[:, :, None, None] + h.gaps))


def _iterate(
    name: str,
    h: Hamiltonian,
    off_diagonal: Callable[[Amplitudes], tuple[Amplitudes, float | None]],
    vector: Array,
    stopping: Stopping,
) -> Solution:
    """Solves diagonal · x + off_diagonal(x) = 0 by Jacobi steps and DIIS, from the packed guess `vector`."""
    xp = namespace(vector)
    diagonal = _diagonal(h)

    def step_from(vector: Array, diis: Diis) -> _Step:
        """Does one iteration, and changes neither argument."""
        remainder, energy = off_diagonal(unpack(vector, *h.gaps.shape))
        residual = diagonal * vector + pack(remainder)
        del remainder
        norm = math.sqrt(float((residual * residual).sum()))
        if not math.isfinite(norm):
            raise AppError(f"the {name} equations did not converge: the residual is {norm}")
        if norm >= stopping.tolerance:
            change, diis = residual / diagonal, diis.copy()
            vector = diis.extrapolate(vector - change, change)
        return _Step(energy, norm, vector, diis)

    diis = Diis()
    iterations: list[Iteration] = []
    while True:
        start = clock(xp)
        step = step_from(vector, diis)
        iterations.append(Iteration(step.energy, step.residual, clock(xp) - start))
        _show(name, len(iterations), iterations[-1])
        converged = step.residual < stopping.tolerance
        if converged or len(iterations) == stopping.iterations:
            return Solution(vector, h.gaps.shape, iterations, converged, partial(step_from, vector, diis))
        vector, diis = step.vector, step.diis


def _show(name: str, number: int, iteration: Iteration) -> None:
    energy = "" if iteration.energy is None else f"  energy {iteration.energy:.12f}"
    progress(f"{name} {number:3d}{energy}  residual {iteration.residual:.2e}  {iteration.seconds:.3f} s")
