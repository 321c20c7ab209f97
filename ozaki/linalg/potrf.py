"""Cholesky's factorization, by halving its columns, and solves with its factor.

The recursion is that of ReLAPACK (Peise and Bientinesi, ACM TOMS 44, 2017), but each block of columns is
factored down to the last row, so that every leaf is solved with only once. docs/solvers.md bounds its error.
"""

from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from ozaki.api import level3
from ozaki.api.frameworks.compilers import compilable
from ozaki.core.backend import Backend
from ozaki.core.layout import Array
from ozaki.core.matrix import Integers, Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Triangle
from ozaki.linalg import entries, scaling
from ozaki.linalg.operands import Operands
from ozaki.linalg.solve_call import Solve, run_solve
from ozaki.linalg.task import Task, first_half, recursion_leaf, whole_info
from ozaki.linalg.trsm import Triangular, solve_for_b, solve_recursively
from ozaki.planning.dispatch import Card


class Potrf(Task):
    """Cholesky's factorization of a matrix of order m."""

    name = "potrf"

    @property
    def multiply_adds(self) -> float:
        return self.m**3 / 6

    def least_column_seconds(self, card: Card) -> float:
        return 0.7e-6 if self.dtype.kind == "c" else 1e-6

    def smallest_leaf(self, card: Card) -> int | None:
        """Returns the least leaf. With strong FP64, cuSOLVER beats the recursion up to order 1024."""
        return 128 if card.profile.has_weak_fp64 else 1024

    def update_settings(self, settings: Settings) -> Settings:
        """Returns the options with the default accuracy replaced by "normwise".

        Such updates keep Cholesky's bound, and need no proof however fast the factor decays.
        """
        return settings._replace(accuracy="normwise") if settings.accuracy == "entrywise" else settings

    def in_place(self, backend: Backend, a: Raw, info: Raw, lower: int) -> None:
        """Does LAPACK's routine for a caught call. The other triangle is left alone."""
        triangle: Triangle = "lower" if lower else "upper"
        matrix = backend.load(a, a, triangle=triangle)
        (failed,) = factor(matrix if lower else matrix.T)
        spoiled = []
        if a.layout.device is None:  # LAPACK stops at a NaN, which OpenBLAS and cuSOLVER let pass.
            spoiled = list(np.flatnonzero(np.isnan(scaling.pivot_sizes(matrix)[: failed or None])))
        backend.store(matrix, a, triangle)
        backend.store_integers(spoiled[0] + 1 if len(spoiled) else failed, info)


class Cholesky(NamedTuple):
    """The matrix L·Lᴴ, to solve with."""

    L: Triangular

    @property
    def T(self) -> "Cholesky":
        return Cholesky(self.L.H.T)

    @property
    def H(self) -> "Cholesky":
        return self

    def solve(self, b: Matrix) -> None:
        """Replaces b by the solution."""
        self.L.solve(b)
        self.L.H.solve(b)


def factor(a: Matrix, clean: bool = False) -> NDArray[np.integer]:
    """Replaces the lower triangle by its factor, and with `clean` the other by zeros. Returns each `info`."""
    backend, task = a.backend, Potrf(a.rows, a.rows, a.backend.dtype, a.members)
    with observed(task, backend.context, backend.settings):
        if leaf := recursion_leaf(task, backend):
            infos = backend.integers(a.rows)
            infos.write(np.zeros(a.rows, int))
            _factor_columns(a.on(backend.using(task.update_settings(backend.settings))), 0, leaf, infos)
        else:
            infos = backend.integers(a.members)
            backend.potrf(a, infos)
        if clean:
            backend.clear_above(a)
        wait_for_infos = backend.start_read(infos)
        return whole_info(wait_for_infos) if leaf else wait_for_infos()


def _factor_columns(A: Matrix, first: int, leaf: int, infos: Integers) -> bool:
    """Factors columns that start on the diagonal, at row `first`. Returns False after a failure."""
    backend, width = A.backend, A.columns
    if width <= leaf:
        A11, A21 = A[:width, :], A[width:, :]
        backend.potrf(A11, infos[first : first + 1])
        if backend.settings.fallback != "native" and backend.start_read(infos)().any():
            return False  # The NaNs that would follow must not be announced as a fallback.
        if A21.rows:
            solve_recursively(1, A11.H.T, A21.T, lower=True, unit=False, leaf=leaf)  # A21 = A21·A11⁻ᴴ
        return True
    half = first_half(width, leaf)
    if not _factor_columns(A[:, :half], first, leaf, infos):
        return False
    A21, A22 = A[half:width, :half], A[half:width, half:]
    A31, A32 = A[width:, :half], A[width:, half:]
    hermitian = backend.dtype.kind == "c"
    # A22 −= A21·A21ᴴ
    backend.perform(level3.rank_k, -1, A21.raw, 1, A22.raw, 0, 1, hermitian, backend.settings)
    if A32.rows:
        A32 -= A31 @ A21.H
    return _factor_columns(A[half:, half:], first + half, leaf, infos)


def check_definite(infos: NDArray[np.integer]) -> None:
    """Raises SciPy's error for the first member that could not be factored."""
    for info in infos[infos.nonzero()]:
        raise np.linalg.LinAlgError(f"{info}-th leading minor of the array is not positive definite")


@compilable
def cholesky(
    a: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Array:
    """Return the factor u of a = uᴴ·u, or with `lower` l of a = l·lᴴ, from that triangle of `a`."""
    return _factor_of(a, lower, overwrite_a, check_finite, resolve(options), clean=True)


@compilable
def cho_factor(
    a: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> tuple[Array, bool]:
    """Return `cholesky`'s factor and `lower`, for `cho_solve`. The other triangle stays that of `a`."""
    return _factor_of(a, lower, overwrite_a, check_finite, resolve(options), clean=False), lower


def _factor_of(
    a: Array, lower: bool, overwrite: bool, check_finite: bool, settings: Settings, clean: bool
) -> Array:
    """Returns Cholesky's factor of an array. With `clean`, the other triangle is zero."""
    return run_solve(
        _plan_factor, (bool(lower), bool(check_finite), clean), {"a": a}, settings, {"a": overwrite}
    )


def _plan_factor(operands: Operands, lower: bool, check_finite: bool, clean: bool) -> Solve:
    """Checks that the operand of `cholesky` or `cho_factor` is square, and returns its solve."""

    def work(backend: Backend, result: Raw, a: Raw) -> None:
        matrix = backend.load(a, result)
        entries.check_finite(check_finite, matrix)
        check_definite(factor(matrix if lower else matrix.T, clean))
        backend.store(matrix, result)

    task = Potrf(operands.order("a"), operands.order("a"), operands.lapack_type())
    return Solve(task, work, [operands.result_like("a", task.dtype, least_axes=2)])


@compilable
def cho_solve(
    c_and_lower: tuple[Array, bool],
    b: Array,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Array:
    """Solve a·x = b, given `cho_factor(a)`."""
    c, flags = c_and_lower
    lower = flags if type(flags) is bool else bool(np.any(flags))
    if flags is not lower and lower and not np.all(flags):  # SciPy gives a batch a flag for each member.
        raise ValueError("the factors of a batch must be all lower or all upper")
    return run_solve(
        _plan_cho_solve, (lower, bool(check_finite)), {"c": c, "b": b}, resolve(options), {"b": overwrite_b}
    )


def _plan_cho_solve(operands: Operands, lower: bool, check_finite: bool) -> Solve:
    """Checks the operands of `cho_solve`, and returns its solve."""

    def work(backend: Backend, result: Raw, c: Raw, b: Raw) -> None:
        matrix, x = backend.load(c, c), backend.load(b, result)
        entries.check_finite(check_finite, matrix, x)
        triangle = Triangular(matrix, lower).checked(b=x)
        Cholesky(triangle if lower else triangle.H).solve(x)
        backend.store(x, result)

    return solve_for_b(operands, "c", work)
