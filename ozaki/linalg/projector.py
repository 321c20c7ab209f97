"""The projector on a Hermitian matrix's lowest eigenvectors, by squaring and without diagonalizing.

The spectrum is mapped into [0, 1], with the lowest level at 1. Each step is then x² or 2x − x², whichever
takes the trace towards the number of levels wanted (Niklasson, Phys. Rev. B 66, 2002). The first steps
stretch the spectrum as well, and fold its ends over (Rubensson, J. Chem. Theory Comput. 7, 2011).
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import scipy
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.layout import Array
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options
from ozaki.linalg import algebra, decomposition_call, potrf, syevd
from ozaki.linalg.algebra import PROBE_MARGIN, combine, frobenius, gram, product, weighted_sum
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import Decomposition, HandOver, bound, require, roundoff
from ozaki.linalg.decomposition_call import Part, Result
from ozaki.linalg.operands import Operands
from ozaki.linalg.task import LEAST_FORCED

LANCZOS_STEPS = 32
STEPS_PER_LOG_GAP = 4.7  # Each time that the gap shrinks by a factor of e, so many more steps are needed.
CLOSING_STEPS = 12  # A wide gap takes so many steps.
LEAST_TO_FOLD = 0.2  # Steps fold for as long as so much of [0, 1] is known to be on one side of the cut.
MOST_COMMUTATOR = 9000  # The commutator may be so many u of the matrix in the Frobenius norm, or 10⁻¹².


class Projector(Decomposition):
    """The projector on some eigenvectors of a matrix of order m."""

    name, least_order = "projector", 2048

    @property
    def multiply_adds(self) -> float:
        return 7 * self.m**3 / 3  # This is the library's way, by `eigh`.


class Quadratic(NamedTuple):
    """The polynomial that one step applies."""

    square: float
    linear: float
    constant: float = 0

    def __call__(self, x: float) -> float:
        return (self.square * x + self.linear) * x + self.constant


_LOWERING, _RAISING = Quadratic(1, 0), Quadratic(-1, 2)


def _folding(empty: float, filled: float) -> Quadratic:
    """Returns the steepest step that keeps the cut, which lies between `empty` and `filled`, in its place."""
    if empty + filled > 1:
        stretch = 2 / (2 - empty)
        return Quadratic(stretch**2, 2 * stretch * (1 - stretch), (1 - stretch) ** 2)
    stretch = 2 / (1 + filled)
    return Quadratic(-(stretch**2), 2 * stretch)


def _density_of_states(A: Matrix) -> tuple[NDArray, NDArray, NDArray]:
    """Returns Lanczos's levels, the share of all states that lies near each, and each level's error."""
    backend, diagonal, beside = A.backend.native, [], [0.0]
    vector = np.random.default_rng(0).standard_normal(A.rows)
    previous, vector = 0 * vector, vector / np.linalg.norm(vector)
    A, images = A.on(backend), backend.empty(A.rows, 1)
    for _ in range(min(LANCZOS_STEPS, A.rows)):
        image = backend.to_host(product(A, algebra.upload(vector[:, None], backend), images))[:, 0]
        diagonal.append(np.vdot(vector, image).real)
        rest = image - diagonal[-1] * vector - beside[-1] * previous
        beside.append(float(np.linalg.norm(rest)))
        if not beside[-1]:
            break
        previous, vector = vector, rest / beside[-1]
    levels, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside[1:-1])
    return levels, vectors[0] ** 2, beside[-1] * abs(vectors[-1])


def _sides_of_cut(shares: NDArray, count: int, order: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Returns which of Lanczos's levels are very likely below the cut, and which are very likely above it."""
    wanted, up_to = count / order, np.cumsum(shares)
    doubt = 4 * math.sqrt(2 * wanted * (1 - wanted) / order)  # This is four standard deviations.
    return up_to < wanted - doubt, up_to - shares > wanted + doubt


def _by_squaring(A: Matrix, count: int) -> Matrix:
    """Returns the checked projector of a whole Hermitian matrix, or hands over if the gap is too small."""
    u = roundoff(A.backend)
    levels, shares, errors = _density_of_states(A)
    norm, margin = max(-levels[0], levels[-1]), 0.01 * (levels[-1] - levels[0])
    bottom, top = levels[0] - errors[0] - margin, levels[-1] + errors[-1] + margin
    # The gap must show above the rounding errors of the matrix, and not only beside the spectrum's width.
    least_gap = math.sqrt(u) * max(top - bottom, norm)
    require(top - bottom > least_gap)
    X = weighted_sum((-1 / (top - bottom), A), shift=top / (top - bottom))

    # The cut probably lies between `empty` and `filled`. They go through every step, which shows if it did.
    are_filled, are_empty = _sides_of_cut(shares, count, A.rows)
    filled = float((top - levels[are_filled].max(initial=bottom)) / (top - bottom))
    empty = float((top - levels[are_empty].min(initial=top)) / (top - bottom))

    square = gram(X)
    # X − X² is definite only if every level lies within (0, 1), so that Lanczos's ends have missed none.
    require(not potrf.factor(weighted_sum((1, X), (-1, square), hermitian=True)).item())

    def take(step: Quadratic, is_last: bool = False) -> None:
        nonlocal empty, filled
        combine(X, (step.square, square), (step.linear, X), shift=step.constant, hermitian=True)
        empty, filled = step(empty), step(filled)
        if not is_last:
            gram(X, square)

    steps_left = CLOSING_STEPS + round(STEPS_PER_LOG_GAP * math.log((top - bottom) / least_gap))
    while empty + 1 - filled > LEAST_TO_FOLD and steps_left > 0:
        take(_folding(empty, filled))
        steps_left -= 2  # A step that folds does as much as two others.
    for _ in range(steps_left):
        entries, squares = (algebra.diagonal(each).real.astype(float) for each in (X, square))
        if (entries - squares).sum() < math.sqrt(u) / 4:  # One step of each kind squares what is left.
            take(_LOWERING)
            take(_RAISING, is_last=True)
            require(abs(entries.sum() - count) < 0.5 and empty < 0.5 < filled)
            _require_projector(X, A, norm)
            return X
        take(_LOWERING if entries.sum() > count else _RAISING)
    raise HandOver


def _require_projector(P: Matrix, A: Matrix, norm: float) -> None:
    """Hands over unless P² = P and A·P = P·A, as nearly as promised, for an A of at least this 2-norm."""
    most, most_relative = bound(A) / PROBE_MARGIN, MOST_COMMUTATOR * roundoff(A.backend) / PROBE_MARGIN
    size, backend = frobenius(A), A.backend.native
    P, A, probes = P.on(backend), A.on(backend), algebra.probes(backend, A.rows)
    projected = product(P, probes)
    commuted = product(P, product(A, probes), product(A, projected), beta=-1)
    require(frobenius(commuted) <= min(most * norm, most_relative * size))
    require(frobenius(product(P, projected, projected.copy(), beta=-1)) <= most)


def _by_eigenvectors(A: Matrix, count: int) -> Matrix:
    """Returns the projector of a whole Hermitian matrix from its eigenvectors, or raises if it has none."""
    eps = float(np.finfo(A.backend.dtype).eps)
    if roundoff(A.backend) > eps / 2:  # With so few bits, rounding errors would pass for a gap.
        A = A.on(A.backend.using(A.backend.settings._replace(accuracy="normwise")))
    values, X = syevd.eigenpairs(A, vectors=True)
    assert X
    rounding = 2 * max(A.rows, LEAST_FORCED) * eps * abs(values).max()
    if values[count] - values[count - 1] <= rounding:
        raise LinAlgError(
            f"the cut falls between eigenvalues {count} and {count + 1}, which are equal to rounding"
        )
    P = gram(X[:, :count].H)
    return combine(P, (1, P), hermitian=True)


def _task_for(operands: Operands) -> Projector:
    """Checks the operands of `spectral_projector`, and returns its task."""
    order = syevd.checked_order(operands)
    return Projector(order, order, operands.lapack_type())


@compilable
def spectral_projector(a: Array, count: int, b: Array = None, **options: Unpack[Options]) -> Array:
    """Return c·cᴴ, where c holds the eigenvectors of the `count` lowest eigenvalues of `eigh(a, b)`.

    That is the density matrix of an SCF step. If the cut falls between eigenvalues that are equal to
    rounding, it raises `LinAlgError`.
    """

    def carefully(a: Matrix, b: Matrix | None = None) -> Sequence[Part]:
        backend = a.backend.using(task.update_settings(a.backend.settings))
        A, _, metric = syevd.standard_form(a.on(backend), b, kind=1)
        if count in (0, task.order):
            P = combine(A, shift=bool(count))
        else:
            P = task.attempt(A, lambda A: _by_squaring(A, count), lambda A: _by_eigenvectors(A, count))
        if metric:
            P = metric.vectors_from(algebra.explicit(metric.vectors_from(P).H))
            combine(P, (1, P), hermitian=True)
        return (P,)

    call = SolverCall(_task_for, options, a=a) if b is None else SolverCall(_task_for, options, a=a, b=b)
    task, count = Projector(call.task.m, call.task.m, call.task.dtype), operator.index(count)
    if not 0 <= count <= task.order:
        raise ValueError(f"count must be from 0 to {task.order}, the order of a, but is {count}")
    results = [Result((task.order, task.order), task.dtype)]
    return decomposition_call.run(call, results, True, carefully, lambda *_: None, in_batches=False)[0]
