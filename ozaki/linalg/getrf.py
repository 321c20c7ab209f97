"""LU with partial pivoting, by halving its columns, and solves with its factors.

The recursion is Toledo's (SIAM J. Matrix Anal. Appl. 18, 1997). docs/solvers.md bounds its error.
"""

from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from ozaki.api.arguments import flag
from ozaki.api.frameworks.compilers import compilable
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.context import HOST
from ozaki.core.layout import Array
from ozaki.core.observers import observed
from ozaki.core.settings import Options
from ozaki.cuda.solver_launches import PANEL_THREADS, panel_threads
from ozaki.linalg import entries, scaling
from ozaki.linalg.backend import Backend, Integers, PivotsAndInfo
from ozaki.linalg.call import Call
from ozaki.linalg.matrix import Matrix
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.task import Task, first_half, recursion_leaf
from ozaki.linalg.trsm import Triangular, Trsm, operated, solve_recursively
from ozaki.planning.dispatch import Card
from ozaki.report import warn_caller


class Getrf(Task):
    name = "getrf"

    @property
    def multiply_adds(self) -> float:
        return self.order**2 * (max(self.m, self.n) / 2 - self.order / 6)

    @property
    def panel_rows(self) -> int:
        return self.m

    def least_column_seconds(self, card: Card) -> float:
        """The tallest matrices have the narrowest panels, which need far more work to pay for them."""
        if panel_threads(self.m, card) == PANEL_THREADS[-1]:
            return 70e-6 if self.dtype.kind == "c" else 8e-6
        return 0.3e-6

    def smallest_leaf(self, card: Card) -> int | None:
        """A panel with more than 1024 rows for each multiprocessor does not fit in the card's registers."""
        return 128 if panel_threads(self.m, card) else None

    def in_place(self, backend: Backend, a: Raw, pivots: Raw, info: Raw) -> None:
        """Does LAPACK's routine for a caught call."""
        factors = factor(backend.load(a, a, by_columns=True), a)
        backend.store(factors.matrix, a)
        factors.store_outcome(pivots, info)


class Factored(NamedTuple):
    """What `factor` leaves. There is a row of pivots, counted from 0, and an `info` for each member."""

    matrix: Matrix
    pivots: NDArray[np.integer]
    infos: NDArray[np.integer]

    def store_outcome(self, pivots: Raw, info: Raw) -> None:
        """Writes the pivots and `info` as LAPACK does."""
        self.matrix.backend.store_integers(self.pivots + 1, pivots)
        self.matrix.backend.store_integers(self.infos, info)


class LU(NamedTuple):
    """The matrix Pᵀ·L·U, or if it `is_transposed` L·U·P, to solve with."""

    L: Triangular
    U: Triangular
    pivots: Integers
    is_transposed: bool = False

    @staticmethod
    def of(matrix: Matrix, pivots: NDArray[np.integer]) -> "LU":
        """Takes both factors in one matrix, and a row of pivots, counted from 0, for each member."""
        upper = Triangular.checked(matrix, lower=False)
        return LU(Triangular(matrix, lower=True, unit=True), upper, Integers(matrix.backend, pivots + 1))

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


def factor(a: Matrix, source: Raw | None = None) -> Factored:
    """Factors a matrix that lies by columns. `source` holds its values too, unless that is its own memory.

    The libraries spoil the factors at an extreme pivot, so then the matrix is factored again with its columns
    scaled, which changes neither L nor the pivoting. For that, a matrix with no other copy gets one if its
    own diagonal gives cause.
    """
    backend, moderate, kept = a.backend, Moderate.of(a.backend.dtype), None
    if source is None or source.address == a.address:
        kept = None if moderate.holds_all(scaling.pivot_sizes(a)) else a.copy()
        source = kept.raw if kept else None
    pivots, infos = _factor(a)
    if source and moderate.are_extreme(scaling.pivot_sizes(a)).any():
        backend.assign(a, source)
        shifts = moderate.shifts(scaling.sizes(a).max(axis=-2, keepdims=True))
        scaling.scale(a, shifts)
        pivots, infos = _factor(a)
        scaling.scale(a, -shifts * ~np.tri(a.rows, a.columns, -1, bool))
    return Factored(a, pivots, infos)


def _factor(a: Matrix) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    backend, task = a.backend, Getrf(a.rows, a.columns, a.backend.dtype, a.members)
    with observed(task, backend.context, backend.settings):
        if not (leaf := recursion_leaf(task, backend)):
            return backend.getrf(a)
        _factor_columns(a, 0, leaf, outcome := PivotsAndInfo(backend, task.order))
        return outcome.outcome()


def _factor_columns(A: Matrix, first: int, leaf: int, outcome: PivotsAndInfo) -> None:
    """Factors whole columns from row `first` down, and swaps their rows."""
    backend, order = A.backend, min(A.rows - first, A.columns)
    if order == A.columns and order <= min(leaf, backend.widest_panel):
        backend.factor_panel(A, first, outcome)
        return
    half = first_half(order, leaf) if order == A.columns else order
    left, right, middle = A[:, :half], A[:, half:], first + half
    _factor_columns(left, first, leaf, outcome)
    backend.swap_rows(right, outcome, first, half)
    A11, A12, A21 = left[first:middle, :], right[first:middle, :], left[middle:, :]
    solve_recursively(1, A11, A12, True, True, leaf)  # A12 = A11⁻¹·A12
    if half < order:
        A22 = right[middle:, :].on(backend.native if order <= leaf else backend)
        A22 -= A21 @ A12
        _factor_columns(right, middle, leaf, outcome)
        backend.swap_rows(left, outcome, middle, order - half)


@compilable
def lu_factor(
    a: Array, overwrite_a: bool = False, check_finite: bool = True, **options: Unpack[Options]
) -> tuple[Array, Array]:
    """Return the factors of LU with partial pivoting in one matrix, and each row's pivot."""

    def work(backend: Backend, lu: Raw, pivots: Raw, a: Raw) -> None:
        factors = factor(entries.check_finite(backend.load(a, lu, by_columns=True), check_finite), a)
        backend.store(factors.matrix, lu)
        backend.store_integers(factors.pivots, pivots)
        for info in factors.infos[factors.infos.nonzero()]:
            warn_caller(f"Diagonal number {info} is exactly zero. Singular matrix.", LinAlgWarning)

    call = Call(options, a=a)
    task = Getrf(*call.operands["a"].shape[-2:], call.dtype)  # type: ignore[call-arg,arg-type]
    lu, pivots = call.result_like("a", overwrite_a), call.new_result((task.order,), np.dtype(np.int32))
    call.run(task, work, lu, pivots)
    return lu.deliver(), pivots.deliver()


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

    def work(backend: Backend, result: Raw, lu: Raw, piv: Raw, b: Raw) -> None:
        with call.context.operations():
            context = HOST if piv.layout.device is None else call.context
            pivots = HOST.readable(context.array(piv.layout, piv.address)).astype(np.int64).reshape(-1, order)
        if pivots.min() < 0 or pivots.max() >= order:
            raise ValueError(
                f"the pivots must be rows from 0 to {order - 1}; LAPACK's and PyTorch's count from 1"
            )
        x = entries.check_finite(backend.load(b, result, by_columns=True), check_finite)
        operated(LU.of(backend.load(lu, lu), pivots), trans).solve(x)
        backend.store(x, result)

    (lu, piv), trans = lu_and_piv, flag("trans", trans)
    call = Call(options, lu=lu, piv=piv, b=b)
    order, given = call.order("lu"), call.operands["piv"]
    if given.shape[-2] != order or (order and given.dtype.kind not in "iu"):
        raise ValueError(f"piv must be {order} integers, but is {given.dtype} of shape {call.shape('piv')}")
    task = Trsm(order, call.operands["b"].shape[-1], call.dtype)
    call.run(task, work, result := call.result_like("b", overwrite_b))
    return result.deliver()
