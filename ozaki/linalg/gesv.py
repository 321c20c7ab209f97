"""`solve` and `inv`: a factorization that suits the matrix, and a warning if the result cannot be trusted."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np
import scipy.linalg

from ozaki.api.frameworks.compilers import compilable
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.context import HOST
from ozaki.core.layout import Array, DType, real_type
from ozaki.core.settings import Options, Settings
from ozaki.linalg import batches, condition, entries, getrf, refinement, scaling, structure
from ozaki.linalg.backend import MOST_INDICES, Backend
from ozaki.linalg.call import Call
from ozaki.linalg.getrf import LU, Getrf
from ozaki.linalg.matrix import Matrix
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.structure import GENERAL, Structure
from ozaki.linalg.task import Task, gains
from ozaki.linalg.trsm import Triangular, Trsm
from ozaki.planning.dispatch import Card

# SciPy 1.15 misjudges the condition of symmetric matrices, and 1.17.0 takes complex ones for Hermitian.
_SCIPY_IS_SOUND = not scipy.__version__.startswith(("1.15.", "1.17.0"))


class Gesv(Task):
    name, has_sides = "gesv", True

    @property
    def multiply_adds(self) -> float:
        return self.m * self.m * (self.m / 3 + self.n)

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        parts = Getrf(self.m, self.m, self.dtype), Trsm(self.m, self.n, self.dtype)
        return parts[0].leaf_order(card, settings) or parts[1].leaf_order(card, settings)

    def in_place(self, backend: Backend, a: Raw, b: Raw, pivots: Raw, info: Raw) -> None:
        """Does LAPACK's routine for a caught call."""
        factors = _factor_and_solve(backend.load(a, a, by_columns=True), a, b, b)
        backend.store(factors.matrix, a)
        factors.store_outcome(pivots, info)


class Getri(Gesv):
    name = "getri"

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        return Trsm(self.m, self.n, self.dtype).leaf_order(card, settings)

    def in_place(self, backend: Backend, a: Raw, pivots: Raw, workspace: Raw, info: Raw) -> None:  # type: ignore[override]
        """Does LAPACK's routine for a caught call on the host. Like that, it solves x·a = 1."""
        lu, x = backend.load(a), backend.empty(self.m, self.m)
        (zeros, _) = (scaling.pivot_sizes(lu) == 0).nonzero()
        if not len(zeros):
            entries.set_identity(x)
            LU.of(lu, HOST.array(pivots.layout, pivots.address).T - 1).T.solve(x)
            backend.store(x.T, a)
        backend.store_integers(np.array(self.m), workspace)
        backend.store_integers(zeros[0] + 1 if len(zeros) else np.array(0), info)


class NumPySolve(Gesv):
    def in_place(self, backend: Backend, a: Raw, b: Raw, c: Raw, info: Raw) -> None:  # type: ignore[override]
        """Does `numpy.linalg.solve` into `c`, unless `a` is singular. It changes neither `a` nor `b`."""
        backend.store_integers(_factor_and_solve(backend.load(a), a, b, c).infos, info)


def _factor_and_solve(matrix: Matrix, a: Raw, b: Raw, x: Raw) -> getrf.Factored:
    factors, backend = getrf.factor(matrix, a), matrix.backend
    if not factors.infos.any() and b.layout.size:
        LU.of(matrix, factors.pivots).solve(unknowns := backend.load(b, x, by_columns=True))
        backend.store(unknowns, x)
    return factors


def _solve_type(dtypes: Sequence[DType]) -> DType:
    """Returns the type of `scipy.linalg.solve`'s result, which is float64 for integers of any size."""
    common = np.result_type(*dtypes)
    is_single = common.kind in "fc" and np.finfo(common).bits <= 32
    return np.dtype(("F" if is_single else "D") if common.kind == "c" else "f" if is_single else "d")


@compilable
def solve(
    a: Array,
    b: Array,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    refine: bool = False,
    **options: Unpack[Options],
) -> Array:
    """Solve a·x = b, or with `transposed` aᵀ·x = b, as `scipy.linalg.solve` does.

    With `refine`, each column becomes the true solution to 2u of its largest entry, or there is a warning.
    """

    def work(backend: Backend, result: Raw, a: Raw, b: Raw) -> None:
        if len(a.shape) > 2:
            x, doubtful = batches.solve(backend, a, b, stated, lower, bool(transposed), check_finite)
            for member in doubtful.tolist():
                work(backend, x.raw.member(member), a.member(member), b.member(member))
            return backend.store(x, result)
        x = backend.load(b, result, by_columns=True)
        b_norm = _completed_norm(x, GENERAL, lower, False, check_finite)
        # Refinement only reads the matrix, so that can stay where it is unless it has to be changed.
        is_read_only = refine and assumed == GENERAL and not spares_a
        matrix = backend.load(a, a if spares_a or is_read_only else None, by_columns=not refine)
        norm = _completed_norm(matrix, assumed, lower, transposed, check_finite)
        if is_scaled := scaling.is_extreme_system(norm, b_norm, call.dtype):
            scaling.scale_system(matrix := matrix.copy() if is_read_only else matrix, x, norm, b_norm)
            norm = _completed_norm(matrix, GENERAL, lower, transposed, False)
        form, is_intact = (
            stated or structure.noticed(matrix),
            assumed == GENERAL and not is_scaled,
        )
        factors = (
            form.factor(matrix.copy(), matrix.raw)
            if refine
            else form.factor(matrix, a if is_intact else None)
        )
        factors, given = factors.T if transposed else factors, x.copy() if refine else x
        factors.solve(x)
        condition.warn_if_ill_conditioned(
            norm, condition.inverse_norm(backend, factors, x.rows, norm), call.dtype
        )
        if refine:
            refinement.refine(matrix.T if transposed else matrix, given, x, factors)
        return backend.store(x, result)

    def divide(backend: Backend, result: Raw, a: Raw, b: Raw) -> None:
        x = entries.check_finite(backend.load(b), check_finite)
        divisor = Triangular.checked(
            entries.check_finite(backend.load(a), check_finite), True, refuses_zeros=True
        )
        divisor.solve(dataclasses.replace(x, rows=1, columns=x.rows * x.columns, across=x.down))
        backend.store(x, result)

    assumed, call = structure.named(assume_a), Call(options, _solve_type, a=a, b=b)
    stated = assumed if assume_a else None
    rows, columns = call.operands["b"].shape[-2:]
    if divides := call.operands["a"].layout.size == 1 != rows:  # SciPy takes such an `a` for a number.
        task = Gesv(1, rows * columns, call.dtype)
    else:
        task = Gesv(call.order("a"), columns, call.dtype)
    is_plain = not (divides or overwrite_a or overwrite_b or assume_a or transposed or refine)
    if is_plain and _suits_scipy(call, task):
        return scipy.linalg.solve(a, b, lower, check_finite=False)
    spares_a = overwrite_a and call.may_overwrite("a") and not divides
    result = call.result_like("b", overwrite_b, least_axes=1)
    call.run(task, divide if divides else work, result, in_batches=not (divides or refine))
    if spares_a:
        call.library.written(a)
    return result.deliver()


@compilable
def inv(
    a: Array,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
    **options: Unpack[Options],
) -> Array:
    """Return the inverse, as `scipy.linalg.inv` gives it. With `overwrite_a` it takes the place of `a`."""

    def work(backend: Backend, result: Raw, a: Raw) -> None:
        if len(a.shape) > 2:
            x, doubtful = batches.solve(backend, a, None, stated, lower, False, check_finite)
            for member in doubtful.tolist():
                work(backend, x.raw.member(member), a.member(member))
        else:
            x = invert(backend, result, a)
        if assumed.is_mirrored:
            assumed.complete(x, lower)
        backend.store(x, result)

    def invert(backend: Backend, result: Raw, a: Raw) -> Matrix:
        norm = _completed_norm(matrix := backend.load(a), assumed, lower, False, check_finite)
        entries.set_identity(x := backend.view(result) or backend.empty(order, order))
        if shift := scaling.is_extreme_system(norm, 1, call.dtype) and scaling.scale_system(
            matrix, x, norm, 1
        ):
            norm = float(backend.one_norms(matrix)[0])
        is_intact = assumed == GENERAL and not shift and x.address != a.address
        form = stated or structure.noticed(matrix)
        factors = form.factor(matrix, a if is_intact else None)
        (factors.T if x.by_rows else factors).solve(x.T if x.by_rows else x)
        condition.warn_if_ill_conditioned(norm, float(backend.one_norms(x)[0]) * 2.0**-shift, call.dtype)
        return x

    assumed, call = structure.named(assume_a), Call(options, a=a)
    stated = assumed if assume_a else None
    if len(call.shape("a")) < 2:
        raise ValueError(f"expected a square matrix, but a has shape {call.shape('a')}")
    task = Gesv(order := call.order("a"), order, call.dtype)
    if not (overwrite_a or assume_a) and _suits_scipy(call, task):
        return scipy.linalg.inv(a, check_finite=False)
    call.run(task, work, result := call.result_like("a", overwrite_a))
    return result.deliver()


def _completed_norm(
    a: Matrix, assumed: Structure, lower: bool, transposed: bool, check_finite: bool
) -> float:
    """Completes a matrix as its structure says, and returns its 1-norm, or that of its transpose."""
    entries.check_finite(a, check_finite and assumed != GENERAL)
    assumed.complete(a, lower)
    norm = float(a.backend.one_norms(a.T if transposed else a)[0])
    entries.check_finite(a, check_finite and math.isnan(norm))
    return norm


def _suits_scipy(call: Call, task: Task) -> bool:
    """Returns whether SciPy may have the whole call, which it answers sooner than we could.

    It is never allowed to overwrite, which makes some releases crash. Nor does it get huge numbers, for which
    it returns b or the factors in place of the solution, or a diagonal that could lead to a subnormal pivot.
    """
    moderate, is_plain = Moderate.of(call.dtype), _SCIPY_IS_SOUND and not call.batch and task.m > 1
    for value in call.values.values():
        is_plain = (
            is_plain and type(value) is np.ndarray and value.dtype == call.dtype and value.flags.aligned
        )
    if not (is_plain and task.n) or gains(task, None, call.settings):
        return False
    total = scipy.linalg.blas.dasum if call.dtype.char in "dD" else scipy.linalg.blas.sasum
    parts = (value.ravel("K").view(real_type(call.dtype)) for value in call.values.values())
    is_small = all(len(each) <= MOST_INDICES and total(each) <= moderate.greatest for each in parts)
    return is_small and abs(call.values["a"].diagonal()).min() >= moderate.least
