"""`solve` and `inv`: a factorization that suits the matrix, and a warning if the result cannot be trusted."""

import dataclasses
import functools
from typing import NamedTuple, Unpack

import numpy as np
import scipy

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.backend import MOST_INDICES, Backend, NormRange, Wait, are_of_finite_entries
from ozaki.core.context import HOST
from ozaki.core.layout import Array, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.raw import Raw
from ozaki.core.settings import Options, Settings, resolve
from ozaki.linalg import assumptions, batches, condition, entries, getrf, refinement, scaling
from ozaki.linalg.assumptions import GENERAL, Assumption
from ozaki.linalg.getrf import LU, Getrf
from ozaki.linalg.operands import Operands
from ozaki.linalg.solve_call import Solve, run_solve
from ozaki.linalg.task import Task, gains
from ozaki.linalg.trsm import Triangular, Trsm
from ozaki.planning.dispatch import Card

# SciPy 1.15 misjudges the condition of symmetric matrices, and 1.17.0 takes complex ones for Hermitian.
_SCIPY_IS_SOUND = not scipy.__version__.startswith(("1.15.", "1.17.0"))


class Gesv(Task):
    """A solve with a general matrix of order m, for n right-hand sides."""

    name, has_sides = "gesv", True

    @property
    def multiply_adds(self) -> float:
        return self.m * self.m * (self.m / 3 + self.n)

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        factoring, solving = Getrf(self.m, self.m, self.dtype), Trsm(self.m, self.n, self.dtype)
        return factoring.leaf_order(card, settings) or solving.leaf_order(card, settings)

    def in_place(self, backend: Backend, a: Raw, b: Raw, pivots: Raw, info: Raw) -> None:
        """Does LAPACK's routine for a caught call."""
        _factor_and_solve(backend.load(a, a, by_columns=True), a, b, b).store(a, pivots, info)


class Getri(Gesv):
    """The inverse of a matrix from its LU factors."""

    name = "getri"

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        return Trsm(self.m, self.n, self.dtype).leaf_order(card, settings)

    def in_place(self, backend: Backend, a: Raw, pivots: Raw, workspace: Raw, info: Raw) -> None:  # type: ignore[override]
        """Does LAPACK's routine for a caught call on the host. Like that, it solves x·a = 1."""
        lu, x, on_device = backend.load(a), backend.empty(self.m, self.m), backend.integers(self.m)
        zeros = np.flatnonzero(scaling.pivot_sizes(lu) == 0)
        if not len(zeros):
            entries.set_identity(x)
            on_device.write(HOST.array(pivots.layout, pivots.address))
            LU.of(lu, on_device).T.solve(x)
            backend.store(x.T, a)
        backend.store_integers(np.array(self.m), workspace)
        backend.store_integers(zeros[0] + 1 if len(zeros) else np.array(0), info)


class NumPySolve(Gesv):
    """A call of `numpy.linalg.solve`, taken before NumPy has copied its operands."""

    def in_place(self, backend: Backend, a: Raw, b: Raw, c: Raw, info: Raw) -> None:  # type: ignore[override]
        """Does `numpy.linalg.solve` into `c`, unless `a` is singular. It changes neither `a` nor `b`."""
        backend.store_integers(_factor_and_solve(backend.load(a), a, b, c).infos, info)


def _factor_and_solve(matrix: Matrix, a: Raw, b: Raw, x: Raw) -> getrf.Factored:
    """Factors a matrix that was loaded from `a`, and unless it is singular, writes a⁻¹·b to `x`."""
    factored, backend = getrf.factor(matrix, a), matrix.backend
    if not factored.infos.any() and b.layout.size:
        unknowns = backend.load(b, x, by_columns=True)
        factored.lu.solve(unknowns)
        backend.store(unknowns, x)
    return factored


class _Flags(NamedTuple):
    """What a call of `solve` or `inv` asks for."""

    stated: Assumption | None  # Without one, the matrix is general unless it is seen to be triangular.
    lower: bool
    check_finite: bool
    is_plain: bool  # This says that the call has no overwriting, structure, transposing or refinement.
    transposed: bool = False
    refine: bool = False
    overwrites_a: bool = False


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
    is_plain = not (overwrite_a or overwrite_b or assume_a or transposed or refine)
    flags = _Flags(
        assumptions.named(assume_a), bool(lower), bool(check_finite), is_plain, bool(transposed), bool(refine)
    )
    return run_solve(
        _plan_solve, (flags,), {"a": a, "b": b}, resolve(options), {"a": overwrite_a, "b": overwrite_b}
    )


def _plan_solve(operands: Operands, flags: _Flags) -> Solve:
    """Checks the operands of `solve`, and returns its solve."""
    a, b = operands.layouts["a"], operands.layouts["b"]
    *_, rows, columns = b.shape
    common = np.result_type(a.dtype, b.dtype)
    is_single = common.kind in "fc" and np.finfo(common).bits <= 32  # As in SciPy, all integers give float64.
    dtype = np.dtype(("F" if is_single else "D") if common.kind == "c" else "f" if is_single else "d")
    results = [operands.result_like("b", dtype, least_axes=1)]
    if a.size == 1 and rows != 1:  # SciPy takes such an `a` for a number, and divides all of b by it.
        return Solve(
            Gesv(1, rows * columns, dtype), functools.partial(_divide, flags=flags), results, in_batches=False
        )
    task = Gesv(operands.order("a"), columns, dtype)
    overwrites_a = operands.may_overwrite("a", task.dtype)
    work = functools.partial(_solve_batch, flags=flags._replace(overwrites_a=overwrites_a))
    shortcut = functools.partial(_by_scipy, "solve", task, lower=flags.lower) if flags.is_plain else None
    return Solve(
        task,
        work,
        results,
        in_batches=not flags.refine,
        spoiled=["a"] if overwrites_a else [],
        shortcut=shortcut,
    )


def _solve_batch(backend: Backend, result: Raw, a: Raw, b: Raw, flags: _Flags) -> None:
    """Does the work of `solve`, for one matrix or for many small ones."""
    if len(a.shape) == 2:
        return _solve_one(backend, result, a, b, flags)
    x, doubtful = batches.solve(
        backend, a, b, flags.stated, flags.lower, flags.transposed, flags.check_finite
    )
    for number in doubtful:
        _solve_one(backend, x.member(number).raw, a.member(number), b.member(number), flags)
    return backend.store(x, result)


def _solve_one(backend: Backend, result: Raw, a: Raw, b: Raw, flags: _Flags) -> None:
    """Does the work of `solve` for one matrix."""
    assumed, transposed, refine = flags.stated or GENERAL, flags.transposed, flags.refine
    x = backend.load(b, result, by_columns=True)
    b_norms = _norms(x, flags.check_finite)
    # Refinement only reads the matrix, so that can stay where it is unless it has to be changed.
    is_read_only = refine and assumed == GENERAL and not flags.overwrites_a
    matrix = backend.load(a, a if flags.overwrites_a or is_read_only else None, by_columns=not refine)
    norms = _completed_norms(matrix, flags)
    source = a if assumed == GENERAL else None  # If there is one, it holds the same values as the matrix.
    if not backend.expect(functools.partial(scaling.is_moderate_system, backend.dtype), norms, b_norms):
        matrix, source = matrix.copy() if is_read_only else matrix, None
        scaling.scale_system(matrix, x, norms().greatest, b_norms().greatest)
        norms = _norms(matrix.T if transposed else matrix)
    found = flags.stated or assumptions.noticed(matrix)
    factors = found.factor(matrix.copy(), matrix.raw) if refine else found.factor(matrix, source)
    factors, sides = factors.T if transposed else factors, x.copy() if refine else x
    factors.solve(x)
    condition.check_by_probe(backend, factors, x.rows, norms)
    if refine:
        refinement.refine(matrix.T if transposed else matrix, sides, x, factors)
    backend.store(x, result)


def _divide(backend: Backend, result: Raw, a: Raw, b: Raw, flags: _Flags) -> None:
    """Does the work of `solve` for an `a` that is one number."""
    number, x = backend.load(a), backend.load(b)
    entries.check_finite(flags.check_finite, number, x)
    one_row = dataclasses.replace(x, rows=1, columns=x.rows * x.columns, across=x.down)
    Triangular(number, lower=True).checked(refuses_zeros=True).solve(one_row)
    backend.store(x, result)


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
    flags = _Flags(
        assumptions.named(assume_a), bool(lower), bool(check_finite), is_plain=not (overwrite_a or assume_a)
    )
    return run_solve(_plan_inverse, (flags,), {"a": a}, resolve(options), {"a": overwrite_a})


def _plan_inverse(operands: Operands, flags: _Flags) -> Solve:
    """Checks the operand of `inv`, and returns its solve."""
    if len(operands.shape("a")) < 2:
        raise ValueError(f"expected a square matrix, but a has shape {operands.shape('a')}")
    task = Gesv(operands.order("a"), operands.order("a"), operands.lapack_type())
    work, results = functools.partial(_invert_batch, flags=flags), [operands.result_like("a", task.dtype)]
    shortcut = functools.partial(_by_scipy, "inv", task) if flags.is_plain else None
    return Solve(task, work, results, shortcut=shortcut)


def _invert_batch(backend: Backend, result: Raw, a: Raw, flags: _Flags) -> None:
    """Does the work of `inv`, for one matrix or for many small ones."""
    if len(a.shape) == 2:
        x = _invert_one(backend, result, a, flags)
    else:
        x, doubtful = batches.solve(backend, a, None, flags.stated, flags.lower, False, flags.check_finite)
        for number in doubtful:
            _invert_one(backend, x.member(number).raw, a.member(number), flags)
    if flags.stated and flags.stated.is_mirrored:
        flags.stated.complete(x, flags.lower)
    backend.store(x, result)


def _invert_one(backend: Backend, result: Raw, a: Raw, flags: _Flags) -> Matrix:
    """Returns one matrix's inverse, in the memory of `result` if that will do."""
    matrix, x, shift = backend.load(a), backend.view(result) or backend.empty(*a.shape), 0
    norms = _completed_norms(matrix, flags)
    entries.set_identity(x)
    if not backend.expect(functools.partial(scaling.is_moderate_system, backend.dtype), norms):
        shift = scaling.scale_system(matrix, x, norms().greatest, 1)
        norms = _norms(matrix)
    is_intact = flags.stated in (None, GENERAL) and not shift and x.address != a.address
    factors = (flags.stated or assumptions.noticed(matrix)).factor(matrix, a if is_intact else None)
    (factors.T if x.by_rows else factors).solve(x.T if x.by_rows else x)
    condition.check_by_inverse(x, norms, shift)
    return x


def _completed_norms(a: Matrix, flags: _Flags) -> Wait[NormRange]:
    """Completes a matrix as its structure says, and returns `_norms` of it or of its transpose."""
    if flags.stated and flags.stated != GENERAL:
        entries.check_finite(flags.check_finite, a)
        flags.stated.complete(a, flags.lower)
    return _norms(a.T if flags.transposed else a, flags.check_finite)


def _norms(a: Matrix, check_finite: bool = False) -> Wait[NormRange]:
    """Measures the columns, and returns a function that gives their range with no further wait."""
    norms = a.backend.start_norm_range(a)
    entries.check_finite(not a.backend.expect(are_of_finite_entries, norms) and check_finite, a)
    return norms


def _by_scipy(routine: str, task: Task, settings: Settings, *values: Array, **keywords: bool) -> Array | None:
    """Returns the result of SciPy's routine of this name, or None if SciPy should not get this call.

    SciPy answers sooner than we could, for host arrays on which we gain nothing.

    It is never allowed to overwrite, which makes some releases crash. Nor does it get huge numbers, for which
    it returns b or the factors in place of the solution, or a diagonal that could lead to a subnormal pivot.
    """
    are_plain = all(
        type(x) is np.ndarray and x.dtype == task.dtype and x.flags.aligned and x.ndim <= 2 for x in values
    )
    if not (_SCIPY_IS_SOUND and are_plain and task.m > 1 and task.n) or gains(task, None, settings):
        return None
    moderate = scaling.Moderate.of(task.dtype)
    total = scipy.linalg.blas.dasum if task.dtype.char in "dD" else scipy.linalg.blas.sasum
    parts = (value.ravel("K").view(real_type(task.dtype)) for value in values)
    is_small = all(len(each) <= MOST_INDICES and total(each) <= moderate.bounds.greatest for each in parts)
    is_safe = is_small and abs(values[0].diagonal()).min() >= moderate.bounds.least
    return getattr(scipy.linalg, routine)(*values, check_finite=False, **keywords) if is_safe else None
