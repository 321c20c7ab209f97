"""The polar decomposition, and the SVD from it: if A = W·P and P = V·Σ·Vᴴ, then A = (W·V)·Σ·Vᴴ.

The method is Nakatsukasa and Higham's (SIAM J. Sci. Comput. 35, 2013). A tall matrix is first reduced by QR.
"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import scipy
from numpy.typing import NDArray

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.context import HOST
from ozaki.core.layout import Array, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options
from ozaki.linalg import algebra, decomposition, decomposition_call, newton_schulz, qr_modes, syevd, underflow
from ozaki.linalg.algebra import combine, frobenius, product, weighted_sum
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import (
    Decomposition,
    NotFinite,
    is_small,
    require,
    require_orthonormal,
)
from ozaki.linalg.decomposition_call import Part, Result, matrix_shape
from ozaki.linalg.operands import Operands

LEAST_ASPECT_TO_REDUCE = 1.25  # From so many rows for each column, a QR first saves more than it costs.
MOST_UNLIKE = 16  # Norms that are within this factor of each other count as alike.
LARGEST_JACOBI = 32  # CuPy gives a batch of matrices up to this size to Jacobi's method, with no reflectors.


class Gesvd(Decomposition):
    """The singular value decomposition of an m × n matrix."""

    name, least_order = "gesvd", 256

    @property
    def multiply_adds(self) -> float:
        return self.order**2 * (3 * max(self.m, self.n) + 8 * self.order)


def has_alike_norms(a: Matrix) -> bool:
    """Returns whether neither the rows nor the columns are graded.

    If they are, LAPACK's gesvd can find tiny singular values to full relative accuracy, which ours cannot.
    """
    ranges = [wait() for wait in [a.backend.start_norm_range(each) for each in (a, a.T)]]
    return all(norms.greatest <= MOST_UNLIKE * norms.least for norms in ranges)


@decomposition.ignoring_flags
def decompose(
    a: Matrix, full: bool, vectors: bool, driver: str = "gesdd"
) -> tuple[Matrix | None, NDArray, Matrix | None]:
    """Returns U, s and V with a = U·diag(s)·Vᴴ. With `full`, U and V are square. Either may be conjugated.

    The `driver` is LAPACK's routine, in case the matrix goes there.
    """

    def by_polar(A: Matrix) -> tuple[Matrix | None, NDArray, Matrix | None]:
        if A.rows < A.columns:
            return by_polar(A.H)[::-1]
        U, s, V = _by_polar(A, full and vectors)
        return (U, s, V) if vectors else (None, s, None)

    def by_library(A: Matrix) -> tuple[Matrix | None, NDArray, Matrix | None]:
        with A.backend.context.operations():
            found = _by_library(A, full, vectors, driver)
            s = HOST.readable(found[1 if vectors else 0])
        if not vectors:
            return None, s, None
        return algebra.adopt(found[0], A.backend), s, algebra.adopt(found[2], A.backend).H

    scaled, factor = decomposition.moderated(a)
    U, s, V = Gesvd(a.rows, a.columns, a.backend.dtype).attempt(scaled, by_polar, by_library)
    return U, decomposition.unscaled(s, [factor], a.backend.dtype), V


def _by_polar(A: Matrix, full: bool) -> tuple[Matrix, NDArray, Matrix]:
    """Returns the checked SVD of a matrix that is not wide."""
    n = A.columns
    needs_qr = _is_reduced(A) or (full and A.rows > n)
    Q, R = qr_modes.decompose(A, A.rows if full else n) if needs_qr else (None, A)
    W, _ = newton_schulz.unitary_factor(R[:n, :] if Q else R)
    P = _hermitian_factor(W, R[: W.rows, :])
    # The eigenvalues of −P come in the wanted order. Sorting their magnitudes moves only those that are
    # rounding errors, so the vectors stay in place, and the residual below checks that.
    values, V = syevd.eigenpairs(combine(P, (-1, P)), vectors=True)
    assert V
    del P, R
    s, U = np.sort(abs(values))[::-1], product(W, V)
    del W
    if Q:
        U = product(Q[:, :n], U)
    require_orthonormal(U)
    require_orthonormal(V)
    residual = product(weighted_sum((0, U), column_weights=s), V.H, algebra.explicit(A), beta=-1)
    require(is_small(frobenius(residual), A, s[0], float(np.linalg.norm(s))))
    if Q and full:
        A.backend.copy(U, Q[:, :n])
    return Q if Q and full else U, s, V


def _is_reduced(A: Matrix) -> bool:
    """Returns whether a matrix is so tall that the iteration should run on its R."""
    return A.rows >= LEAST_ASPECT_TO_REDUCE * A.columns


def _hermitian_factor(W: Matrix, A: Matrix) -> Matrix:
    """Returns the Hermitian part of Wᴴ·A."""
    P = product(W.H, A)
    return combine(P, (0.5, P), (0.5, P.H), hermitian=True)


def _by_library(a: Matrix, full: bool, vectors: bool, driver: str = "gesdd") -> Sequence[Array]:
    """Returns the library's u, s and vh of one matrix, or only s. Call it inside `context.operations()`."""
    if not a.backend.card:
        found = scipy.linalg.svd(a.values, full, vectors, check_finite=False, lapack_driver=driver)
        return found if vectors else (found,)
    found = _by_array_library(a, full, vectors)
    if _has_underflowed(a, found):
        return _by_array_library(underflow.with_noise(a, a.backend.dtype), full, vectors)
    return found


def _batch_by_library(a: Matrix, full: bool, vectors: bool, driver: str = "gesdd") -> Sequence[Array] | None:
    """Does `_by_library` for a batch, or returns None if its members must go there one at a time."""
    if not a.backend.card:  # NumPy has only one driver.
        return _by_array_library(a, full, vectors) if driver == "gesdd" else None
    found = _by_array_library(a, full, vectors)
    return None if max(a.rows, a.columns) > LARGEST_JACOBI and _has_underflowed(a, found) else found


def _by_array_library(a: Matrix, full: bool, vectors: bool) -> Sequence[Array]:
    """Returns NumPy's or CuPy's u, s and vh, or only s, with no check."""
    found = a.backend.context.xp.linalg.svd(a.values, full, vectors)
    return found if vectors else (found,)


def _has_underflowed(a: Matrix, found: Sequence[Array]) -> bool:
    """Returns whether underflow has spoiled cuSOLVER's SVD of a matrix, or of any member of a batch."""
    if a.rows == a.columns:  # Only other shapes may start with a QR.
        return False
    numbers = range(a.members)
    if len(found) == 1:
        values = HOST.readable(found[0]).reshape(a.members, -1)
        return not all(underflow.keeps_norm(a.member(number), values[number]) for number in numbers)
    longer = algebra.adopt(found[0 if a.rows > a.columns else 2], a.backend)
    return not all(underflow.has_unit_norms(longer.member(number), a.backend.dtype) for number in numbers)


def _task_for(operands: Operands) -> Gesvd:
    """Checks the operand of `svd` or `polar`, and returns its task."""
    return Gesvd(*matrix_shape(operands), operands.lapack_type())


@compilable
def svd(
    a: Array,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
    **options: Unpack[Options],
) -> Array | tuple[Array, Array, Array]:
    """Return u, s and vh with a = u·diag(s)·vh, or only s, as `scipy.linalg.svd` does."""

    def carefully(a: Matrix) -> Sequence[Part]:
        try:
            U, s, V = decompose(a, full, vectors, lapack_driver)
        except NotFinite:  # SciPy refuses it even without `check_finite`.
            raise ValueError("A has a NaN entry or an infinite one") from None
        return (U, s, V.H) if V else (s,)

    def plainly(a: Matrix) -> Sequence[Part] | None:
        return (_by_library if a.members == 1 else _batch_by_library)(a, full, vectors, lapack_driver)

    if not isinstance(lapack_driver, str):
        raise TypeError("lapack_driver must be a string")
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(f'lapack_driver must be "gesdd" or "gesvd", not "{lapack_driver}"')
    call, full, vectors = SolverCall(_task_for, options, a=a), bool(full_matrices), bool(compute_uv)
    m, n, order, dtype = call.task.m, call.task.n, call.task.order, call.task.dtype
    results = [Result((order,), real_type(dtype))]
    if vectors:
        left, right = (m, m if full else order), (n if full else order, n)
        results = [Result(left, dtype, is_unitary=True), *results, Result(right, dtype, is_unitary=True)]
    found = decomposition_call.run(call, results, check_finite, carefully, plainly)
    return tuple(found) if vectors else found[0]


def _polar_by_iteration(A: Matrix) -> tuple[Matrix, Matrix]:
    """Returns the checked U and P of A = U·P."""
    tall = A if A.rows >= A.columns else A.H
    Q, R = qr_modes.decompose(tall, tall.columns) if _is_reduced(tall) else (None, tall)
    U, two_norm = newton_schulz.unitary_factor(R)
    U = product(Q, U) if Q else U
    del Q, R
    require_orthonormal(U)
    U = U if tall is A else U.H
    P = _hermitian_factor(U, A)
    residual = product(U, P, algebra.explicit(A), beta=-1)
    require(is_small(frobenius(residual), A, two_norm, frobenius(A)))
    return U, P


def _polar_from_svd(w: Array, s: Array, vh: Array) -> Sequence[Array]:
    """Returns U and P of a = U·P from the library's SVD. Call it inside `context.operations()`."""
    p = (vh.conj().swapaxes(-1, -2) * s[..., None, :]) @ vh
    return w @ vh, (p + p.conj().swapaxes(-1, -2)) / 2


@compilable
def polar(a: Array, side: str = "right", **options: Unpack[Options]) -> tuple[Array, Array]:
    """Return the unitary u and the positive semidefinite p of a = u·p, or with `side="left"` of a = p·u."""

    def by_library(A: Matrix) -> tuple[Matrix, ...]:
        with A.backend.context.operations():
            factors = _polar_from_svd(*_by_library(A, full=False, vectors=True))
            return tuple(algebra.adopt(each, A.backend) for each in factors)

    def carefully(a: Matrix) -> Sequence[Part]:
        scaled, factor = decomposition.moderated(a.T if is_left else a)
        U, P = Gesvd(m, n, dtype).attempt(scaled, _polar_by_iteration, by_library)
        decomposition.unscale(P, factor)
        return (U.T, P.T) if is_left else (U, P)

    def plainly(a: Matrix) -> Sequence[Part] | None:
        library_svd = _by_library if a.members == 1 else _batch_by_library
        if (found := library_svd(a.T if is_left else a, full=False, vectors=True)) is None:
            return None
        return [each.swapaxes(-1, -2) if is_left else each for each in _polar_from_svd(*found)]

    if side not in ("right", "left"):
        raise ValueError("`side` must be either 'right' or 'left'")
    call, is_left = SolverCall(_task_for, options, a=a), side == "left"
    m, n, dtype = call.task.m, call.task.n, call.task.dtype
    results = Result((m, n), dtype), Result((m, m) if is_left else (n, n), dtype)
    u, p = decomposition_call.run(call, results, True, carefully, plainly)
    return u, p
