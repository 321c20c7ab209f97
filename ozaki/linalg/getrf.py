"""LU with partial pivoting, by halving its columns, and solves with its factors.

The recursion is Toledo's (SIAM J. Matrix Anal. Appl. 18, 1997). docs/solvers.md bounds its error.
"""

import contextlib
from typing import NamedTuple, Unpack

import numpy as np
import scipy
from numpy.typing import NDArray

from ozaki.api.arguments import flag
from ozaki.api.frameworks.compilers import compilable
from ozaki.core.backend import Backend
from ozaki.core.context import KernelError
from ozaki.core.layout import Array
from ozaki.core.matrix import Integers, Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.core.settings import Options, Settings, resolve
from ozaki.cuda.solver_launches import PANEL_THREADS, panel_threads, panels_beat_library
from ozaki.linalg import entries, scaling
from ozaki.linalg.operands import Operands
from ozaki.linalg.solve_call import Solve, run_solve
from ozaki.linalg.task import Task, first_half, recursion_leaf, whole_info
from ozaki.linalg.trsm import Triangular, operated, solve_for_b, solve_recursively
from ozaki.planning.dispatch import Card
from ozaki.report import warn_caller

# Up to so many entries, a matrix that is factored in place is always copied first. That takes less time than
# checking its diagonal to see whether the copy may be needed.
MOST_ALWAYS_KEPT = 2**18
# From this order, our panels save enough for an LU to count as one that gains. A smaller one may use them
# too, but they are no reason to catch it, or to take a batch of such apart.
LEAST_GAINING = 512


class Getrf(Task):
    """The LU factorization of an m × n matrix."""

    name, has_panels = "getrf", True

    @property
    def multiply_adds(self) -> float:
        return self.order**2 * (max(self.m, self.n) / 2 - self.order / 6)

    def least_column_seconds(self, card: Card) -> float:
        """Returns LU's crossover. It is far higher for the tallest matrices, whose panels are narrow."""
        of_tallest = 70e-6 if self.dtype.kind == "c" else 8e-6
        return of_tallest if panel_threads(self.m, card) == PANEL_THREADS[-1] else 0.3e-6

    def smallest_leaf(self, card: Card) -> int | None:
        """Returns the least leaf, or None if the matrix is too tall for a panel to fit in the registers."""
        return 128 if panel_threads(self.m, card) else None

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        """Returns the leaf, which is the whole order if the matrix gains only by our own panels."""
        is_large = self.members == 1 and self.order >= LEAST_GAINING
        return super().leaf_order(card, settings) or (
            self.order if is_large and panels_beat_library(self.m, self.n, card, settings) else None
        )

    def in_place(self, backend: Backend, a: Raw, pivots: Raw, info: Raw) -> None:
        """Does LAPACK's routine for a caught call."""
        factor(backend.load(a, a, by_columns=True), a).store(a, pivots, info)


class LU(NamedTuple):
    """The matrix Pᵀ·L·U, or if it `is_transposed` L·U·P, to solve with."""

    L: Triangular
    U: Triangular
    pivots: Integers
    is_transposed: bool = False

    @staticmethod
    def of(matrix: Matrix, pivots: Integers, is_moderate: bool = False) -> "LU":
        """Returns the LU whose two factors share one matrix.

        It checks U's diagonal for extreme entries, unless `is_moderate` says that there are none.
        """
        upper = Triangular(matrix, lower=False)
        return LU(
            Triangular(matrix, lower=True, unit=True), upper if is_moderate else upper.checked(), pivots
        )

    @property
    def T(self) -> "LU":
        return LU(self.U.T, self.L.T, self.pivots, not self.is_transposed)

    @property
    def H(self) -> "LU":
        return LU(self.U.H, self.L.H, self.pivots, not self.is_transposed)

    def solve(self, b: Matrix) -> None:
        """Replaces a b that lies by columns by the solution."""
        if not self.is_transposed:
            b.backend.swap_rows(b, self.pivots, 0, b.rows)
        self.L.solve(b)
        self.U.solve(b)
        if self.is_transposed:
            b.backend.swap_rows(b, self.pivots, 0, b.rows, backwards=True)


class Factored(NamedTuple):
    """What `factor` leaves: both factors in one matrix, the pivots, and each member's `info`."""

    matrix: Matrix
    pivots: Integers
    infos: NDArray[np.integer]
    is_moderate: bool  # This says that U's diagonal holds no zero, no NaN and nothing extreme.

    @property
    def lu(self) -> LU:
        """The factors, to solve with."""
        return LU.of(self.matrix, self.pivots, self.is_moderate)

    def store(self, a: Raw, pivots: Raw, info: Raw) -> None:
        """Writes the three results as LAPACK does."""
        backend = self.matrix.backend
        backend.store(self.matrix, a)
        backend.store_integers(self.pivots, pivots)
        backend.store_integers(self.infos, info)


def factor(a: Matrix, source: Raw | None = None, from_0: Integers | None = None) -> Factored:
    """Factors a matrix that lies by columns. `source` holds its values too, unless that is its own memory.

    The libraries spoil the factors at an extreme pivot, so then the matrix is factored again with its columns
    scaled, which changes neither L nor the pivoting. For that, a matrix with no other copy gets one if it is
    small, or if its own diagonal gives cause.

    `from_0` gets the pivots counted from 0, in 32 bits.
    """
    if source is None or source.address == a.address:
        is_kept = a.rows * a.columns <= MOST_ALWAYS_KEPT or not scaling.has_moderate_diagonal(a)
        kept = a.copy() if is_kept else None
        source = kept.raw if kept else None
    factored = _factor(a, from_0)
    if factored.is_moderate or not source:
        return factored
    return (_with_members_redone if a.members > 1 else _with_columns_scaled)(factored, source, from_0)


def _with_members_redone(factored: Factored, source: Raw, from_0: Integers | None) -> Factored:
    """Returns a batch's factors, after each member with a doubtful pivot has been factored again alone."""
    a, backend = factored.matrix, factored.matrix.backend
    sizes, order = scaling.pivot_sizes(a), min(a.rows, a.columns)
    are_doubtful = scaling.Moderate.for_library_lu(backend).are_extreme(sizes)
    if backend.card and backend.dtype.kind == "c":  # cuBLAS overlooks a pivot whose square underflows.
        are_doubtful |= sizes == 0
    for number in np.flatnonzero(are_doubtful.any(axis=(1, 2))).tolist():
        backend.assign(a.member(number), source.member(number))
        alone = factor(a.member(number), source.member(number))
        backend.copy_integers(alone.pivots, factored.pivots[number * order : (number + 1) * order])
        factored.infos[number] = alone.infos.item()
    if from_0:
        backend.copy_integers(factored.pivots, from_0, -1)
    return factored


def _with_columns_scaled(factored: Factored, source: Raw, from_0: Integers | None) -> Factored:
    """Returns one matrix's factors, which are made again from scaled columns if a pivot is extreme."""
    a, moderate = factored.matrix, scaling.Moderate.of(factored.matrix.backend.dtype)
    if moderate.are_extreme(scaling.pivot_sizes(a)).any():
        a.backend.assign(a, source)
        shifts = moderate.shifts(scaling.sizes(a).max(axis=0))
        scaling.scale(a, shifts)
        factored = _factor(a, from_0)._replace(is_moderate=False)
        scaling.scale(a, -shifts * ~np.tri(a.rows, a.columns, -1, bool))
    return factored


def _factor(a: Matrix, from_0: Integers | None) -> Factored:
    """Factors a matrix as it is, by the recursion or by the library."""
    backend, task = a.backend, Getrf(a.rows, a.columns, a.backend.dtype, a.members)
    gaining_leaf = recursion_leaf(task, backend)
    leaf = gaining_leaf or _leaf_in_place_of_library(task, backend)
    pivots = backend.integers(a.members * task.order)
    infos = backend.integers(task.order if leaf else a.members)
    with observed(task, backend.context, backend.settings):
        if leaf:
            infos.write(np.zeros(task.order, int))
            _factor_columns(a if gaining_leaf else a.on(backend.native), 0, leaf, pivots, infos)
        else:
            backend.getrf(a, pivots, infos)
        wait_for_diagonal, wait_for_infos = backend.start_lu_review(a, pivots, from_0, infos)
        is_moderate = backend.expect(
            scaling.Moderate.for_library_lu(backend).bounds.covers, wait_for_diagonal
        )
        return Factored(a, pivots, whole_info(wait_for_infos) if leaf else wait_for_infos(), is_moderate)


def _leaf_in_place_of_library(task: Getrf, backend: Backend) -> int | None:
    """Returns the leaf of a native recursion, if our panels beat the library on a small matrix or are safer.

    On a tall matrix, cuSOLVER never returns once it has met a subnormal pivot. The entries do not foretell
    one: rounding errors can lead there in a matrix that is merely singular.
    """
    card = backend.card
    is_faster = task.members == 1 and panels_beat_library(task.m, task.n, card, backend.settings)
    if (
        (is_faster or task.m > backend.tallest_safe_lu)
        and card
        and not card.obstacle
        and task.smallest_leaf(card)
    ):
        with contextlib.suppress(KernelError):
            backend.load_kernels(task.m)
            # The tallest matrices have such narrow strips that a wide panel would be read too often.
            return 64 if panel_threads(task.m, card) == PANEL_THREADS[-1] else task.order
    return None


def _factor_columns(A: Matrix, first: int, leaf: int, pivots: Integers, infos: Integers) -> None:
    """Factors whole columns from row `first` down, and swaps their rows."""
    backend, order = A.backend, min(A.rows - first, A.columns)
    if order == A.columns and order <= min(leaf, backend.widest_panel(A.rows - first)):
        return backend.factor_panel(A, first, pivots, infos)
    half = first_half(order, leaf) if order == A.columns else order
    left, right, middle = A[:, :half], A[:, half:], first + half
    _factor_columns(left, first, leaf, pivots, infos)
    backend.swap_rows(right, pivots, first, half)
    A11, A12, A21 = left[first:middle, :], right[first:middle, :], left[middle:, :]
    solve_recursively(1, A11, A12, lower=True, unit=True, leaf=leaf)  # A12 = A11⁻¹·A12
    if half < order:
        A22 = right[middle:, :].on(backend.native if order <= leaf else backend)
        A22 -= A21 @ A12
        _factor_columns(right, middle, leaf, pivots, infos)
        backend.swap_rows(left, pivots, middle, order - half)


@compilable
def lu_factor(
    a: Array, overwrite_a: bool = False, check_finite: bool = True, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """Return the factors of LU with partial pivoting in one matrix, and each row's pivot."""
    return run_solve(_plan_factor, (bool(check_finite),), {"a": a}, resolve(options), {"a": overwrite_a})


def _plan_factor(operands: Operands, check_finite: bool) -> Solve:
    """Returns the solve of `lu_factor`."""

    def work(backend: Backend, lu: Raw, pivots: Raw, a: Raw) -> None:
        matrix, from_0 = backend.load(a, lu, by_columns=True), backend.view_integers(pivots)
        entries.check_finite(check_finite, matrix)
        factored = factor(matrix, a, from_0)
        backend.store(matrix, lu)
        # Host arrays on a GPU get their results last, so a failure can start again on the CPU.
        if not from_0:
            backend.store_integers(factored.pivots, pivots, -1)
        for info in factored.infos[factored.infos.nonzero()]:
            warn_caller(
                f"Diagonal number {info} is exactly zero. Singular matrix.", scipy.linalg.LinAlgWarning
            )

    *_, rows, columns = operands.layouts["a"].shape
    task = Getrf(rows, columns, operands.lapack_type())
    return Solve(task, work, [operands.result_like("a", task.dtype), ((task.order,), np.dtype(np.int32))])


@compilable
def lu_solve(
    lu_and_piv: tuple[Array, Array],
    b: Array,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Array:
    """Solve a·x = b, given `lu_factor(a)`; or with `trans` 1 or 2, aᵀ·x = b or aᴴ·x = b."""
    lu, piv = lu_and_piv
    flags, values = (flag("trans", trans), bool(check_finite)), {"lu": lu, "piv": piv, "b": b}
    return run_solve(_plan_lu_solve, flags, values, resolve(options), {"b": overwrite_b})


def _plan_lu_solve(operands: Operands, trans: int, check_finite: bool) -> Solve:
    """Checks the operands of `lu_solve`, and returns its solve."""

    def work(backend: Backend, result: Raw, lu: Raw, piv: Raw, b: Raw) -> None:
        x = backend.load(b, result, by_columns=True)
        if not (pivots := backend.load_pivots(piv, order)):
            raise ValueError(
                f"the pivots must be rows from 0 to {order - 1}; LAPACK's and PyTorch's count from 1"
            )
        entries.check_finite(check_finite, x)
        operated(LU.of(backend.load(lu, lu), pivots), trans).solve(x)
        backend.store(x, result)

    order, piv = operands.order("lu"), operands.layouts["piv"]
    if piv.shape[-2] != order or (order and piv.dtype.kind not in "iu"):
        raise ValueError(f"piv must be {order} integers, but is {piv.dtype} of shape {operands.shape('piv')}")
    return solve_for_b(operands, "lu", work)
