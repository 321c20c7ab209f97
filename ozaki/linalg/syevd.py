"""The Hermitian eigenproblem, standard and generalized.

With strong FP64 nothing beats the library. With weak FP64, the library solves the matrix in single precision,
and emulated products refine that.
"""

from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import NDArray

from ozaki.core.backend import Vector, Workspace
from ozaki.core.context import HOST
from ozaki.core.layout import Array, DType, real_type
from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra, decomposition, eigen_refinement, underflow
from ozaki.linalg.algebra import weighted_sum
from ozaki.linalg.decomposition import Decomposition
from ozaki.linalg.eigen_refinement import Eigenpairs
from ozaki.linalg.generalized import Metric
from ozaki.linalg.operands import Operands
from ozaki.planning.dispatch import Card
from ozaki.report import warn_caller


class Syevd(Decomposition):
    """The eigenvalues and eigenvectors of a Hermitian matrix of order m."""

    name, least_order = "syevd", 1024

    @property
    def multiply_adds(self) -> float:
        return 7 * self.m**3 / 3

    def gains_on(self, card: Card) -> bool:
        return card.profile.has_weak_fp64 and super().gains_on(card)


@decomposition.ignoring_flags
def decompose(
    a: Matrix, vectors: bool, b: Matrix | None = None, kind: int = 1, refine: bool = False
) -> tuple[NDArray, Matrix | None]:
    """Returns the ascending eigenvalues, and perhaps the vectors. Only lower triangles are read."""
    backend = a.backend.using(Syevd(a.rows, a.rows, a.backend.dtype).update_settings(a.backend.settings))
    A, factors, metric = standard_form(a.on(backend), b, kind)
    values, X = _refined(A, *factors) if refine else eigenpairs(A, vectors)
    values = decomposition.unscaled(values, factors, backend.dtype)
    if not (vectors and X):
        return values, None
    return values, metric.vectors_from(X) if metric else X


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
        warn_caller(
            "refinement did not converge: the eigenpairs may not be accurate", scipy.linalg.LinAlgWarning
        )
    elif not np.all(lost <= u * abs(values) + 1e5 * u * u * abs(values).max()):
        warn_caller(
            "some eigenvalues overflow or underflow, and so are not accurate", scipy.linalg.LinAlgWarning
        )
    return values, X


def _solved_as(dtype: DType, A: Matrix) -> Eigenpairs:
    """Returns the library's eigenpairs of the matrix rounded to a type."""
    backend = A.backend

    def solved(A: Matrix) -> Eigenpairs:
        if backend.card and dtype == backend.dtype:
            return _by_cusolver(A, vectors=True)
        with backend.context.operations():
            values, vectors = library_eigh(backend.context.xp, A.values.astype(dtype, copy=False), True, True)
            return HOST.readable(values).astype(float), algebra.adopt(vectors, backend)

    values, X = solved(A)
    if backend.card and not underflow.has_unit_norms(X, dtype):
        return solved(underflow.with_noise(A, dtype, hermitian=True))
    return values, X


def _values_of(A: Matrix) -> NDArray[np.float64]:
    """Returns the library's eigenvalues."""
    backend = A.backend

    def solved(A: Matrix) -> NDArray[np.float64]:
        if backend.card:
            return _by_cusolver(A, vectors=False)[0]
        with backend.context.operations():
            return HOST.readable(library_eigh(backend.context.xp, A.values, True, False)[0]).astype(float)

    values = solved(A)
    if backend.card and not (underflow.keeps_norm(A, values) and underflow.keeps_trace(A, values)):
        return solved(underflow.with_noise(A, backend.dtype, hermitian=True))
    return values


def _by_cusolver(A: Matrix, vectors: bool) -> Eigenpairs:
    """Returns cuSOLVER's eigenvalues, and a copy of A that any `vectors` have replaced.

    CuPy's `eigh` calls the same routine, but first imports much of SciPy and compiles kernels of its own.
    """
    backend, X, order = A.backend, A.copy(), A.rows
    job, values, info = "V" if vectors else "N", backend.empty(order, 1), backend.integers(1)
    backend.lapack("syevd", job, "L", order, X, Vector(values, is_real=True), Workspace(), info)
    return backend.context.download(values.address, real_type(backend.dtype), (order,)).astype(float), X


def library_eigh(xp: Array, a: Array, lower: bool, vectors: bool) -> Sequence[Array]:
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
