"""Householder's QR in LAPACK's format, by halving its columns, and the Q that its reflectors stand for.

The recursion is Elmroth and Gustavson's (IBM J. Res. Dev. 44, 2000). A tall block gets a Cholesky QR, from
which its reflectors are rebuilt (Ballard et al., J. Parallel Distrib. Comput. 85, 2015). Blocks of reflectors
are applied by the UT transform (Joffrain et al., ACM TOMS 32, 2006).
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.backend import Vector, Workspace
from ozaki.core.context import HOST
from ozaki.core.matrix import Matrix
from ozaki.core.sums import LARGEST_SIGNED_LU
from ozaki.linalg import algebra, cholesky_qr, underflow
from ozaki.linalg.algebra import combine, gram, product
from ozaki.linalg.decomposition import (
    NARROWING,
    Decomposition,
    HandOver,
    NotFinite,
    ignoring_flags,
    require,
    unit_factors,
)
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.task import first_half
from ozaki.linalg.trsm import Triangular, solve_recursively
from ozaki.planning.dispatch import Card

LEAST_ASPECT = 2  # A block with so many rows for each column is tall enough for Cholesky QR.
LARGEST_NATIVE = 1024  # Up to this order, the LU that rebuilds reflectors has only native updates.
LEAVES_IN_BLOCK = 4  # Q is formed from blocks of reflectors that are as wide as so many leaves.


class Geqrf(Decomposition):
    """The QR factorization of an m × n matrix, with Q left as reflectors."""

    name, least_order, least_entries = "geqrf", 512, 2**23

    def gains_on(self, card: Card) -> bool:
        return super().gains_on(card) and (card.profile.has_weak_fp64 or self.pays_with_strong_fp64())

    def pays_with_strong_fp64(self) -> bool:
        """Returns whether the shape suits our method. Rebuilding reflectors takes much of what it saves."""
        if self.m > self.order**2 // 2:  # The library is at its best on the very tallest.
            return False
        return self.m >= 4 * self.order or self.dtype.kind == "c" or self.m * self.order**2 >= 2**37

    @property
    def multiply_adds(self) -> float:
        return self.order**2 * (max(self.m, self.n) - self.order / 3)


class Orgqr(Geqrf):
    """The first n columns of a Q of order m, from its reflectors."""

    name = "orgqr"

    def pays_with_strong_fp64(self) -> bool:
        """Returns whether the products are large enough to gain, since the library's way is products too."""
        return self.order >= 2048 and self.multiply_adds >= (2**35 if self.dtype.kind == "c" else 2**37)


class BlockReflector(NamedTuple):
    """The product of some reflectors, I − V·T·Vᴴ. The inverse of T is known without a recurrence."""

    V: Matrix
    T_inverse: Triangular

    @staticmethod
    def of(reflectors: Matrix, tau: NDArray) -> "BlockReflector":
        """Returns the product of the reflectors that lie below a matrix's diagonal."""
        backend, width = reflectors.backend, reflectors.columns
        V, reflects = reflectors.copy(), tau != 0  # A tau of zero stands for the identity.
        backend.clear_above(V[:width, :])
        combine(V.diagonal, (1, algebra.upload(np.ones((1, width)), backend)))
        if not reflects.all():
            combine(V, (0, V), column_weights=reflects)
        lower = gram(V)
        combine(lower.diagonal, (1, algebra.upload(1 / np.where(reflects, tau.conj(), 1)[None], backend)))
        return BlockReflector(V, Triangular(lower, lower=True).H)

    def apply_adjoint(self, C: Matrix) -> None:
        """Computes C = (I − V·T·Vᴴ)ᴴ·C."""
        W = product(self.V.H, C)
        self.T_inverse.H.solve(W)
        C -= self.V @ W


def with_moderate_columns(a: Matrix) -> tuple[Matrix, NDArray | None]:
    """Returns the matrix and None, or if any column is tiny or huge a scaled copy and the factors."""
    backend = a.backend
    norms = backend.start_norm_range(a)()
    if math.isnan(norms.greatest):
        raise NotFinite
    if Moderate.of(backend.dtype, NARROWING).bounds.covers(norms):
        return a, None
    with backend.context.operations():
        factors = unit_factors(HOST.readable(backend.column_sums(a)), backend.dtype)
    return algebra.weighted_sum((0, a), column_weights=factors), factors


@ignoring_flags
def factor(a: Matrix) -> NDArray:
    """Overwrites a column-major matrix with R and the reflectors, and returns tau."""
    return _scaling_columns(a, factor_moderate)


@ignoring_flags
def factor_moderate(a: Matrix, tries_cholesky: bool = True) -> NDArray:
    """Does `factor` for columns that are neither tiny nor huge, as `with_moderate_columns` leaves them."""

    def recursively(A: Matrix) -> NDArray:
        # The recursion works on a copy, since the library needs the matrix whole if memory runs out.
        work, tau = A.copy(), np.zeros(task.order, A.backend.dtype)
        _factor_columns(work, tau, task.leaf_on(A.backend) or task.order)
        A.backend.copy(work, A)
        return tau

    task = Geqrf(a.rows, a.columns, a.backend.dtype)
    return task.attempt(a, recursively, _by_library) if tries_cholesky else _by_library(a)


def _scaling_columns(a: Matrix, method: Callable[[Matrix], NDArray]) -> NDArray:
    """Scales any tiny or huge columns, factors the matrix by `method`, and scales R back."""
    scaled, factors = with_moderate_columns(a)
    tau = method(scaled)
    if factors is not None:
        a.backend.copy(scaled, a)
        combine(scaled, (0, scaled), column_weights=1 / factors)
        a.backend.copy(scaled.T, a.T, lower_only=True)
    return tau


def _by_library(A: Matrix) -> NDArray:
    """Does `factor` by LAPACK or cuSOLVER, for columns that are neither tiny nor huge."""
    backend, order = A.backend, min(A.rows, A.columns)

    def call() -> NDArray:
        tau = backend.empty(order, 1)
        backend.lapack("geqrf", A.rows, A.columns, A, Vector(tau), Workspace(), backend.integers(1))
        return backend.context.download(tau.address, backend.dtype, (order,))

    if not backend.card:
        return call()
    kept, tau = A.copy(), call()
    if np.all((tau == 0) | (abs(algebra.diagonal(A)) >= underflow.least_safe(backend.dtype))):
        return tau
    backend.copy(underflow.with_noise_by_column(kept), A)
    return call()


def _factor_columns(A: Matrix, tau: NDArray, leaf: int, cholesky_works: bool = True) -> bool:
    """Factors a block and fills its tau. Returns whether every Cholesky QR so far has worked.

    After one has failed, the matrix is too near to singular for them, and the library takes each block whole.
    """
    order = len(tau)
    if cholesky_works and A.rows >= LEAST_ASPECT * A.columns and order >= leaf:
        with contextlib.suppress(HandOver):
            tau[:] = _rebuild_reflectors(A, *cholesky_qr.factor(A))
            return True
        cholesky_works = False
    if not cholesky_works or (order == A.columns and order < 2 * leaf):
        tau[:] = _scaling_columns(A, _by_library)
        return cholesky_works
    half = min(first_half(order, leaf), A.rows // LEAST_ASPECT) if order == A.columns else order
    left, right = A[:, :half], A[:, half:]
    cholesky_works = _factor_columns(left, tau[:half], leaf)
    BlockReflector.of(left, tau[:half]).apply_adjoint(right)
    return (
        _factor_columns(right[half:, :], tau[half:], leaf, cholesky_works) if half < order else cholesky_works
    )


def _rebuild_reflectors(A: Matrix, Q: Matrix, R: Matrix) -> NDArray:
    """Writes a QR factorization to A in LAPACK's format and with its signs, and returns tau. It spoils Q.

    The reflectors are the V of Q − S = V·U, where S holds the signs that LAPACK would give R's diagonal.
    """
    backend, width = A.backend, A.columns
    top, rest = Q[:width, :], Q[width:, :]
    _factor_signed(top)
    Triangular(top.T, lower=True).solve(rest.T)  # V2 = Q2·U⁻¹
    backend.copy(Q, A)
    pivots, has_entries_below = _diagonal_and_support(Q)
    # With nothing to reflect, LAPACK's tau is zero. Our reflector would only flip the sign of R's row.
    reflects = has_entries_below | (pivots.imag != 0)
    signs = np.where(reflects, -np.sign(pivots.real), np.sign(pivots.real))
    backend.copy(combine(R, (0, R), row_weights=signs).T, A[:width, :].T, lower_only=True)
    return np.where(reflects, -pivots * signs, 0)


def _diagonal_and_support(V: Matrix) -> tuple[NDArray, NDArray]:
    """Returns the diagonal, and which columns probes find not to be zero below it. It spoils V.

    Both come to the host together, so that a GPU is waited for only once.
    """
    V = V.on(V.backend.native)
    backend, top = V.backend, V[: V.columns, :]
    found = backend.empty(1 + algebra.PROBES, V.columns)
    combine(found[:1, :], (1, top.diagonal))
    backend.clear_above(top)
    combine(top.diagonal)
    product(algebra.probes(backend, V.rows).H, V, found[1:, :])
    values = np.array(backend.to_host(found))
    return values[0], np.count_nonzero(values[1:], axis=0) > 0


def _factor_signed(A: Matrix) -> None:
    """Factors A − S = L·U without pivoting. The signs in S keep each pivot at least 1 from zero."""
    if A.rows <= LARGEST_SIGNED_LU:
        algebra.factor_signed(A)
        return
    A = A.on(A.backend.native) if A.rows <= LARGEST_NATIVE else A
    half = first_half(A.rows, LARGEST_SIGNED_LU)
    A11, A12, A21, A22 = A[:half, :half], A[:half, half:], A[half:, :half], A[half:, half:]
    _factor_signed(A11)
    solve_recursively(1, A11, A12, lower=True, unit=True, leaf=half)  # A12 = L11⁻¹·A12
    solve_recursively(1, A11.T, A21.T, lower=True, unit=False, leaf=half)  # A21 = A21·U11⁻¹
    A22 -= A21 @ A12
    _factor_signed(A22)


@ignoring_flags
def form_q(reflectors: Matrix, tau: NDArray, columns: int) -> Matrix:
    """Returns so many columns of the Q that some reflectors stand for, as LAPACK's orgqr does."""
    backend, count = reflectors.backend, len(tau)
    task = Orgqr(reflectors.rows, columns, backend.dtype)

    def in_blocks(A: Matrix) -> Matrix:
        Q, step = algebra.identity(A.backend, A.rows, columns), LEAVES_IN_BLOCK * (task.leaf_on(backend) or 1)
        for first in reversed(range(0, count, step)):
            last = min(first + step, count)
            V, T_inverse = BlockReflector.of(A[first:, first:last], tau[first:last])
            # The block's own rows and columns of Q are still those of the identity.
            C, width = Q[first:, first:], last - first
            W = A.backend.empty(width, C.columns)
            combine(W[:, :width], (1, V[:width, :].H))
            if last < columns:
                product(V[width:, :].H, C[width:, width:], W[:, width:])
            T_inverse.solve(W)
            C -= V @ W
        require(cholesky_qr.is_orthonormal(Q))
        return Q

    def by_library(A: Matrix) -> Matrix:
        Q, name = backend.empty(A.rows, columns), "ungqr" if backend.dtype.kind == "c" else "orgqr"
        if count < columns:
            combine(Q[:, count:])
        backend.copy(A[:, :count], Q[:, :count])
        factors = Vector(algebra.upload(tau[:, None], backend))
        backend.lapack(name, Q.rows, columns, count, Q, factors, Workspace(), backend.integers(1))
        return Q

    if not count:
        return algebra.identity(backend, reflectors.rows, columns)
    return task.attempt(reflectors, in_blocks, by_library)
