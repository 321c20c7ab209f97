"""The Hermitian eigenproblem, standard and generalized.

With strong FP64 nothing beats the library. With weak FP64, the library solves the matrix in single precision,
and emulated products refine that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from scipy.linalg import LinAlgWarning

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.context import HOST
from ozaki.core.layout import Array, DType, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options
from ozaki.linalg import algebra, decomposition, eigen_refinement, underflow
from ozaki.linalg.algebra import weighted_sum
from ozaki.linalg.call import Operands, SolverCall
from ozaki.linalg.decomposition import Decomposition, Part, Result
from ozaki.linalg.eigen_refinement import Eigenpairs
from ozaki.linalg.generalized import Metric
from ozaki.planning.dispatch import Card
from ozaki.report import warn_caller

_DRIVERS = "ev", "evd", "evr", "evx", "gv", "gvd", "gvx"


class Syevd(Decomposition):
    """The eigenvalues and eigenvectors of a Hermitian matrix of order m."""

    name, least_order = "syevd", 1024

    @property
    def multiply_adds(self) -> float:
        return 7 * self.m**3 / 3

    def gains_on(self, card: Card) -> bool:
        return card.profile.has_weak_fp64 and super().gains_on(card)


def decompose(
    a: Matrix, vectors: bool, b: Matrix | None = None, kind: int = 1, refine: bool = False
) -> tuple[NDArray, Matrix | None]:
    """Returns the ascending eigenvalues, and perhaps the vectors. Only lower triangles are read."""
    backend = a.backend.using(Syevd(a.rows, a.rows, a.backend.dtype).update_settings(a.backend.settings))
    A, factors, metric = standard_form(a.on(backend), b, kind)
    values, X = _refined(A, *factors) if refine else eigenpairs(A, vectors)
    if not (vectors and X):
        return decomposition.unscaled(values, factors, backend.dtype), None
    return decomposition.unscaled(values, factors, backend.dtype), metric.vectors_from(X) if metric else X


def standard_form(a: Matrix, b: Matrix | None, kind: int) -> tuple[Matrix, tuple[float, ...], Metric | None]:
    """Returns a problem as a whole, moderate matrix, with the factors that have scaled it, and any metric."""
    A = weighted_sum((1, a), hermitian=True)
    if not b:
        A, factor = decomposition.moderated(A)
        return A, (factor,), None
    metric = Metric.of(b.on(a.backend), kind)
    return *metric.standard_form(A), metric


def eigenpairs(A: Matrix, vectors: bool) -> tuple[NDArray[np.float64], Matrix | None]:
    """Does `decompose` for a whole Hermitian matrix that needs no scaling."""

    def by_library(A: Matrix) -> tuple[NDArray[np.float64], Matrix | None]:
        return _solved_as(A.backend.dtype, A) if vectors else (_values_of(A), None)

    return Syevd(A.rows, A.rows, A.backend.dtype).attempt(A, _from_single_precision, by_library)


def _from_single_precision(A: Matrix, negligible: float = 0) -> Eigenpairs:
    """Returns checked eigenpairs, by refining those that the library finds in single precision."""
    factor = float(decomposition.unit_factors(A.backend.one_norm(A), A.backend.dtype))
    A = weighted_sum((factor, A))
    start = _solved_as(np.dtype("F" if A.backend.dtype.kind == "c" else "f"), A)
    values, X = eigen_refinement.converge(A, start, _from_single_precision, factor * negligible)
    return values / factor, X


def _refined(A: Matrix, scaling: float) -> Eigenpairs:
    """Returns eigenpairs that are right to their last bits, or else warns. A has been scaled by `scaling`."""
    converged = []

    def polished(A: Matrix, negligible: float = 0) -> Eigenpairs:
        factor = float(decomposition.unit_factors(A.backend.one_norm(A), A.backend.dtype))
        A = weighted_sum((factor, A))
        start = _solved_as(A.backend.dtype, A)
        (values, X), has_converged = eigen_refinement.polish(A, start, polished, factor * negligible)
        converged.append(has_converged)
        return values / factor, X

    values, X = polished(A)
    lost = abs(decomposition.unscaled(values, [scaling], A.backend.dtype) * np.float64(scaling) - values)
    u = float(np.finfo(A.backend.dtype).eps) / 2
    if not all(converged):
        warn_caller("refinement did not converge: the eigenpairs may not be accurate", LinAlgWarning)
    elif not np.all(lost <= u * abs(values) + 1e5 * u * u * abs(values).max()):
        warn_caller("some eigenvalues overflow or underflow, and so are not accurate", LinAlgWarning)
    return values, X


def _solved_as(dtype: DType, A: Matrix) -> Eigenpairs:
    """Returns the library's eigenpairs of the matrix rounded to a type."""
    backend = A.backend

    def solved(A: Matrix) -> Eigenpairs:
        with backend.context.operations():
            values, vectors = _by_library(backend.context.xp, A.values.astype(dtype, copy=False), True, True)
            return HOST.readable(values).astype(float), algebra.adopt(vectors, backend)

    values, X = solved(A)
    if backend.card and not underflow.has_unit_norms(X, dtype):
        return solved(underflow.with_noise(A, dtype, hermitian=True))
    return values, X


def _values_of(A: Matrix) -> NDArray[np.float64]:
    """Returns the library's eigenvalues."""
    backend = A.backend

    def solved(A: Matrix) -> NDArray[np.float64]:
        with backend.context.operations():
            return HOST.readable(_by_library(backend.context.xp, A.values, True, False)[0]).astype(float)

    values = solved(A)
    if backend.card and not (underflow.keeps_norm(A, values) and underflow.keeps_trace(A, values)):
        return solved(underflow.with_noise(A, backend.dtype, hermitian=True))
    return values


def _by_library(xp: Array, a: Array, lower: bool, vectors: bool) -> Sequence[Array]:
    """Returns the library's eigenvalues, and perhaps its vectors, for one of `xp`'s arrays."""
    if xp is np and a.ndim == 2:
        found = scipy.linalg.eigh(a, lower=lower, eigvals_only=not vectors, check_finite=False, driver="evd")
    else:
        found = (xp.linalg.eigh if vectors else xp.linalg.eigvalsh)(a, "L" if lower else "U")
    return found if vectors else (found,)


def checked_order(operands: Operands) -> int:
    """Returns the order of a and of any b, or raises SciPy's error."""
    for name in operands.layouts:
        shape = operands.shape(name)
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ValueError(f'expected square "{name}" matrix, but it has shape {shape}')
    if "b" in operands.layouts and operands.shape("b")[-1] != operands.shape("a")[-1]:
        raise ValueError(f"wrong b dimensions {operands.shape('b')}, should be {operands.shape('a')}")
    return operands.shape("a")[-1]


def _task_for(operands: Operands) -> Syevd:
    """Checks the operands of `eigh`, and returns its task."""
    return Syevd(checked_order(operands), checked_order(operands), operands.lapack_type())


def _check_keywords(driver: str | None, is_generalized: bool, kind: int, has_subset: bool) -> None:
    """Raises SciPy's error if `eigh`'s keywords do not go together."""
    if is_generalized and kind not in (1, 2, 3):
        raise ValueError('"type" keyword only accepts 1, 2, and 3.')
    if driver is None:
        return
    if driver not in _DRIVERS:
        raise ValueError(f'"{driver}" is unknown. Possible values are None and {", ".join(_DRIVERS)}.')
    if driver.startswith("g") and not is_generalized:
        raise ValueError(
            f"{driver} requires input b array to be supplied for generalized eigenvalue problems."
        )
    if driver.startswith("e") and is_generalized:
        raise ValueError(f'"{driver}" does not accept input b array for standard eigenvalue problems.')
    if has_subset and driver[-1] in "vd":
        raise ValueError(f'"{driver}" cannot compute subsets of eigenvalues')


class _Subset(NamedTuple):
    """The eigenvalues that are wanted: those with these indices that are above `low` and up to `high`."""

    indices: range
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(by_index: Sequence[int] | None, by_value: Sequence[float] | None, order: int) -> "_Subset":
        """Returns the subset that SciPy's keywords name, or raises SciPy's error."""
        if by_index is not None and by_value is not None:
            raise ValueError("Either index or value subset can be requested.")
        if by_index is not None and order:
            first, last = map(int, by_index)
            if not 0 <= first <= last < order:
                raise ValueError(
                    f"Requested eigenvalue indices are not valid. Valid range is [0, {order - 1}] and "
                    f"start <= end, but start={first}, end={last} is given"
                )
            return _Subset(range(first, last + 1))
        low, high = (-math.inf, math.inf) if by_value is None else by_value
        if not low < high:
            raise ValueError(
                "Requested eigenvalue bounds are not valid. Valid range is (-inf, inf) and low < high, but "
                f"low={low}, high={high} is given"
            )
        return _Subset(range(order), low, high)

    def among(self, values: NDArray) -> slice:
        """Returns where the wanted ones lie among all the eigenvalues."""
        start = np.searchsorted(values, self.low, "right") if self.low > -math.inf else self.indices.start
        stop = np.searchsorted(values, self.high, "right") if self.high < math.inf else self.indices.stop
        return slice(int(start), int(stop))


@compilable
def eigh(
    a: Array,
    b: Array = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    driver: str | None = None,
    refine: bool = False,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]:
    """Return the eigenvalues w and eigenvectors v of a·v = b·v·diag(w), as `scipy.linalg.eigh` does.

    With `refine`, the eigenpairs are right to their last bit or two, or there is a warning.
    """

    def carefully(a: Matrix, b: Matrix | None = None) -> Sequence[Part]:
        a, b = (a, b) if lower else (a.H, b and b.H)
        values, X = decompose(a, not eigvals_only, b, type, refine)
        wanted = subset.among(values)
        return (values[wanted], X[:, wanted]) if X else (values[wanted],)

    def plainly(a: Matrix, b: Matrix | None = None) -> Sequence[Part] | None:
        is_checked = a.backend.card and a.members == 1
        if refine or (is_checked and eigvals_only):
            return None
        if not (b or has_subset or driver):
            found = _by_library(a.backend.context.xp, a.values, lower, not eigvals_only)
            is_sound = not is_checked or underflow.has_unit_norms(algebra.adopt(found[1], a.backend), dtype)
            return found if is_sound else None
        if a.backend.card or a.members > 1:
            return None
        by_index = None if subset_by_index is None else (subset.indices[0], subset.indices[-1])
        chosen = {
            "subset_by_index": by_index,
            "subset_by_value": subset_by_value,
            "driver": driver,
            "type": type,
        }
        found = scipy.linalg.eigh(
            a.values, b and b.values, lower=lower, eigvals_only=eigvals_only, check_finite=False, **chosen
        )
        if eigvals_only:
            return (found,)
        # LAPACK's routines for subsets can leave close eigenvalues' vectors far from orthogonal.
        vectors = algebra.adopt(found[1], a.backend) if found[0].size and not b else None
        is_sound = not vectors or algebra.distance_from_identity(algebra.gram(vectors)) < decomposition.bound(
            a
        )
        return found if is_sound else None

    has_subset = subset_by_index is not None or subset_by_value is not None
    _check_keywords(driver, b is not None, type, has_subset)
    if refine and b is not None:
        raise ValueError("refine=True is for the standard problem, and does not take b")
    call = SolverCall(_task_for, options, a=a) if b is None else SolverCall(_task_for, options, a=a, b=b)
    if subset_by_value is not None and call.operands.batch:
        raise ValueError(
            "subset_by_value takes no batch, whose members could have different numbers of values"
        )
    order, dtype = call.task.order, call.task.dtype
    subset = _Subset.of(subset_by_index, subset_by_value, order)
    results = [Result((len(subset.indices),), real_type(dtype)), Result((order, len(subset.indices)), dtype)]
    found = decomposition.run(call, results[: 1 if eigvals_only else 2], check_finite, carefully, plainly)
    return found[0] if eigvals_only else (found[0], found[1])
