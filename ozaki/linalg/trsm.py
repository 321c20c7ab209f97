"""Triangular solves, by halving the triangle, so that nearly all the work is in a few long products.

The recursion is that of ReLAPACK (Peise and Bientinesi, ACM TOMS 44, 2017). docs/solvers.md bounds its error.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar, Unpack, cast

import numpy as np

from ozaki.api.arguments import TYPES, flag, scalar
from ozaki.api.frameworks.compilers import compilable
from ozaki.core.backend import Backend
from ozaki.core.layout import Array, DType
from ozaki.core.matrix import Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.core.settings import Options, resolve
from ozaki.linalg import entries, scaling
from ozaki.linalg.operands import Operands
from ozaki.linalg.solve_call import Solve, run_solve
from ozaki.linalg.task import Task, first_half, recursion_leaf

AnyFactors = TypeVar("AnyFactors", bound="Factors")


class Trsm(Task):
    """A solve with a triangle of order m, for n right-hand sides."""

    name, has_sides = "trsm", True

    @property
    def multiply_adds(self) -> float:
        return self.m * self.m * self.n / 2

    def in_place(
        self, backend: Backend, alpha: complex, a: Raw, b: Raw, side: int, lower: int, trans: int, unit: int
    ) -> None:
        """Does the BLAS's routine for a caught call."""
        _trsm(backend, b, a, b, alpha, side, lower, trans, unit)


class Factors(Protocol):
    """A matrix in a form that can be solved with: a triangle, or a product of triangles."""

    @property
    def T(self) -> "Factors": ...

    @property
    def H(self) -> "Factors": ...

    def solve(self, b: Matrix) -> None:
        """Replaces b by the solution, under the options of b's backend."""


class Triangular(NamedTuple):
    """One triangle of a matrix, to solve with."""

    matrix: Matrix
    lower: bool
    unit: bool = False  # This says that the diagonal counts as ones.
    is_extreme: bool = False  # This says that the libraries cannot divide by some entry of the diagonal.

    def checked(self, refuses_zeros: bool = False, b: Matrix | None = None) -> "Triangular":
        """Returns the triangle after a look at its diagonal. `scaling.has_moderate_diagonal` gets the `b`."""
        if self.unit or scaling.has_moderate_diagonal(self.matrix, b):
            return self
        pivots = scaling.pivot_sizes(self.matrix)
        if refuses_zeros and len(zeros := (pivots == 0).nonzero()[-2]):
            raise np.linalg.LinAlgError(f"singular matrix: resolution failed at diagonal {zeros[0]}")
        return self._replace(
            is_extreme=bool(scaling.Moderate.of(self.matrix.backend.dtype).are_extreme(pivots).any())
        )

    @property
    def T(self) -> "Triangular":
        return Triangular(self.matrix.T, not self.lower, self.unit, self.is_extreme)

    @property
    def H(self) -> "Triangular":
        return Triangular(self.matrix.H, not self.lower, self.unit, self.is_extreme)

    def solve(self, b: Matrix, alpha: complex = 1) -> None:
        """Computes b = alpha·t⁻¹·b, under the options of b's backend."""
        t, backend = self._moderated(b) if self.is_extreme else self.matrix, b.backend
        if t.conjugate and t.by_rows == b.by_rows:  # The BLAS cannot conjugate without transposing.
            backend.compute(entries.conjugate, b)
            Triangular(t.H.T, self.lower, self.unit).solve(b, alpha.conjugate())
            backend.compute(entries.conjugate, b)
            return
        task = Trsm(b.rows, b.columns, backend.dtype, b.members)
        with observed(task, backend.context, backend.settings):
            leaf = recursion_leaf(task, backend)
            if leaf or backend.largest_triangle(t, b, is_leaf=False):
                solve_recursively(alpha, t, b, self.lower, self.unit, leaf or t.rows)
            else:
                backend.trsm(alpha, t, b, self.lower, self.unit)

    def _moderated(self, b: Matrix) -> Matrix:
        """Scales the equations that have extreme pivots: in b itself, and in the copy that is returned."""
        t, moderate = self.matrix.copy(), scaling.Moderate.of(b.backend.dtype)
        t.conjugate = self.matrix.conjugate
        coefficients = (np.tril if self.lower else np.triu)(scaling.sizes(t))
        largest = np.maximum(*(each.max(axis=-1, keepdims=True) for each in (coefficients, scaling.sizes(b))))
        shifts = moderate.shifts(largest) * moderate.are_extreme(scaling.pivot_sizes(t))
        scaling.scale(t, shifts)
        scaling.scale(b, shifts)
        return t


def solve_recursively(alpha: complex, T: Matrix, B: Matrix, lower: bool, unit: bool, leaf: int) -> None:
    """Computes B = alpha·T⁻¹·B. The updates within a triangle of up to the order `leaf` are native."""
    backend = B.backend
    if T.rows <= leaf:
        if not (largest := backend.largest_triangle(T, B, is_leaf=True)):
            return backend.trsm(alpha, T, B, lower, unit)
        if T.rows <= largest:
            return backend.substitute(alpha, T, B, lower, unit)
        backend = backend.native
    half = first_half(T.rows, leaf)
    # Block 1 holds the unknowns that can be found first: the top ones if the triangle is lower.
    one, two = (slice(half), slice(half, None))[:: 1 if lower else -1]
    B1, B2 = B[one, :], B[two, :]
    solve_recursively(alpha, T[one, one], B1, lower, unit, leaf)
    backend.subtract(alpha, B2, T[two, one], B1)  # B2 = alpha·B2 − T21·B1
    return solve_recursively(1, T[two, two], B2, lower, unit, leaf)


def operated(factors: AnyFactors, trans: int) -> AnyFactors:
    """Returns a matrix as it is, transposed or adjoint, for a `trans` of 0, 1 or 2."""
    return cast(AnyFactors, factors.H if trans == 2 else factors.T if trans else factors)


@compilable
def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> Array:
    """Solve a·x = b for a triangle of `a`; or with `trans` 1 or "T", 2 or "C", aᵀ·x = b or aᴴ·x = b."""
    operation = flag("trans", "NTC".index(trans) if trans in ("N", "T", "C") else trans)  # type: ignore[arg-type]
    flags = operation, bool(lower), bool(unit_diagonal), bool(check_finite)
    return run_solve(_plan_solve_triangular, flags, {"a": a, "b": b}, resolve(options), {"b": overwrite_b})


def _plan_solve_triangular(
    operands: Operands, trans: int, lower: bool, unit: bool, check_finite: bool
) -> Solve:
    """Checks the operands of `solve_triangular`, and returns its solve."""

    def work(backend: Backend, result: Raw, a: Raw, b: Raw) -> None:
        matrix, x = backend.load(a, a), backend.load(b, result)
        entries.check_finite(check_finite, matrix, x)
        operated(Triangular(matrix, lower, unit).checked(refuses_zeros=True, b=x), trans).solve(x)
        backend.store(x, result)

    return solve_for_b(operands, "a", work)


def solve_for_b(operands: Operands, factors: str, work: Callable[..., None]) -> Solve:
    """Checks b against the operand named `factors`, and returns a solve whose one result has b's shape."""
    task = Trsm(operands.order(factors), operands.layouts["b"].shape[-1], operands.lapack_type())
    return Solve(task, work, [operands.result_like("b", task.dtype)])


def _plan_trsm(operands: Operands, dtype: DType, side: int, lower: int, trans: int, unit: int) -> Solve:
    """Checks the operands of the BLAS's trsm, and returns its solve."""
    layouts = operands.layouts
    for name, layout in layouts.items():
        if len(layout.shape) > 2:
            raise ValueError(f"{name} must be a matrix, but has shape {layout.shape}")
    task = Trsm(operands.order("a", side), layouts["b"].shape[1 - side], dtype)
    result = operands.result_like("b", dtype) if layouts["b"].is_packed("F") else (operands.shape("b"), dtype)
    ignored = [name for name in layouts if layouts[name].dtype.kind == "c" and dtype.kind != "c"]
    return Solve(
        task,
        functools.partial(_trsm, side=side, lower=lower, trans=trans, unit=unit),
        [result],
        ignored_imaginary_parts=ignored,
    )


def _trsm(
    backend: Backend,
    result: Raw,
    a: Raw,
    b: Raw,
    alpha: complex,
    side: int,
    lower: int,
    trans: int,
    unit: int,
) -> None:
    """Does the BLAS's trsm, with the solution in `result`. A real routine reads only real parts."""
    a, b = (a, b) if backend.dtype.kind == "c" else (a.real, b.real)
    x = backend.load(b, result)
    if alpha:
        matrix = backend.load(a, a, triangle="lower" if lower else "upper")
        # Checking the diagonal waits for the GPU, which a CUDA graph cannot do. So a captured call does not
        # scale the equations that have extreme pivots.
        unchecked = Triangular(matrix, bool(lower), bool(unit))
        triangle = operated(unchecked if backend.context.is_capturing() else unchecked.checked(b=x), trans)
        (triangle.T if side else triangle).solve(x.T if side else x, alpha)
    else:
        backend.compute(entries.fill, x, 0)
    backend.store(x, result)


def _blas_routine(name: str, dtype: DType) -> Callable[..., Array]:
    """Returns the public function for one of the BLAS's four types."""

    def trsm(
        alpha: complex,
        a: Array,
        b: Array,
        side: int = 0,
        lower: int = 0,
        trans_a: int = 0,
        diag: int = 0,
        overwrite_b: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `alpha·op(a)⁻¹·b`, or `alpha·b·op(a)⁻¹` with `side`, as in `scipy.linalg.blas`.

        Only the upper triangle of `a` is read, or the lower with `lower`; with `diag` its diagonal is taken
        as ones. With `overwrite_b` the result is `b` itself, if that is Fortran-contiguous and of its type.
        """
        side, lower = flag("side", side, (0, 1)), flag("lower", lower, (0, 1))
        trans_a, diag = flag("trans_a", trans_a), flag("diag", diag, (0, 1))
        is_in_place_on_host = overwrite_b and isinstance(b, np.ndarray) and b.flags.f_contiguous
        if is_in_place_on_host and b.dtype == dtype and not b.flags.writeable:
            raise ValueError("b is read-only, so overwrite_b cannot be honoured")
        flags, settings = (dtype, side, lower, trans_a, diag), resolve(options)
        scalars = (scalar("alpha", alpha, dtype, settings),)
        return run_solve(_plan_trsm, flags, {"a": a, "b": b}, settings, {"b": overwrite_b}, scalars)

    trsm.__name__ = trsm.__qualname__ = name
    return compilable(trsm)


strsm, dtrsm, ctrsm, ztrsm = (_blas_routine(f"{letter}trsm", dtype) for letter, dtype in TYPES.items())
