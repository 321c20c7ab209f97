"""Refines approximate eigenvectors of a Hermitian matrix by products alone.

A step is Ogita and Aishima's (Japan J. Indust. Appl. Math. 35, 2018): first-order perturbation theory, which
about doubles the digits. It cannot separate close eigenvalues, so each cluster of those is shifted to zero
and solved again as a matrix of its own (the same authors, 36, 2019).
"""

import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST
from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra
from ozaki.linalg.algebra import combine, frobenius, gram, product, weighted_sum
from ozaki.linalg.decomposition import HandOver, is_small, require, roundoff

MOST_STEPS = 10
WISHED_MARGIN = 4  # Errors that are not so many times under their bounds get another step.
GAP_OVER_COUPLING = 64  # Eigenvalues are apart if their gap is so many times the largest coupling.
LARGEST_ON_HOST = 256  # Clusters up to this size, or a quarter of the matrix, are solved by LAPACK.
# With exact residuals, eigenvalues that are so many u of the norm apart are in different clusters.
EXACT_GAP = 4500
LARGEST_ON_HOST_IF_EXACT = 8  # In a larger cluster, LAPACK's own errors could show.

Eigenpairs: TypeAlias = tuple[NDArray[np.float64], Matrix]
# It gets a cluster's matrix, and the size of the errors that no longer matter.
ClusterSolver: TypeAlias = Callable[[Matrix, float], Eigenpairs]


def converge(A: Matrix, start: Eigenpairs, solve_cluster: ClusterSolver, negligible: float = 0) -> Eigenpairs:
    """Returns checked eigenpairs, from rough ones, or hands over. A residual of `negligible` is enough."""
    (values, X), u, size = start, roundoff(A.backend), frobenius(A)
    margin = WISHED_MARGIN
    for _ in range(MOST_STEPS):
        norm = float(abs(values).max())
        residual = product(A, X, weighted_sum((0, X), column_weights=values), beta=-1)
        error, excess = frobenius(residual), gram(X)
        loss = algebra.distance_from_identity(excess)  # This leaves XᴴX − I in `excess`.
        if error <= negligible:
            error = 0
        if is_small(margin * error, A, norm, size) and is_small(margin * loss, X, 1, math.sqrt(X.columns)):
            return _sorted(values, X)
        if is_small(error, A, norm, size) and is_small(loss, X, 1, math.sqrt(X.columns)):
            margin = 1  # One more step brings the errors as low as the products allow.
        if not error:  # Only the orthogonality is left to mend.
            combine(X, (1, X), (-0.5, product(X, excess, residual)))
            continue
        coupling = _coupling(X, residual)
        del residual
        shifts = _take_diagonal(coupling)
        # The least gap keeps the squares of corrections that are only rounding errors below u.
        gap = max(GAP_OVER_COUPLING * _largest_entry(coupling), 4 * math.sqrt(u) * norm)
        clusters = _Clusters(values, shifts, gap, min(LARGEST_ON_HOST, A.rows // 4))
        values = clusters.solve(X, coupling, excess, solve_cluster, max(negligible / 8, u * size), norm)
        _correct(X, coupling, excess, values, clusters.labels)
    raise HandOver


def polish(
    A: Matrix, start: Eigenpairs, solve_cluster: ClusterSolver, negligible: float = 0
) -> tuple[Eigenpairs, bool]:
    """Returns eigenpairs refined by exactly rounded residuals, and whether their last bits have settled."""
    (values, X), backend = start, A.backend
    settings = backend.settings._replace(accuracy="exact", max_bits=None)
    exact = backend.using(settings._replace(method="auto") if settings.method == "native" else settings)
    u, norm = roundoff(exact), float(abs(values).max())
    # A cluster must be much narrower than the spectrum, or solving it again would never end.
    gap = min(EXACT_GAP * u, 0.25 / A.rows) * norm
    for _ in range(MOST_STEPS):
        coupling = _coupling(X, _exact_residual(A.on(exact), X, values))
        excess = product(X.H.on(exact), X, algebra.identity(backend, A.rows, A.rows), beta=-1)
        clusters = _Clusters(values, _take_diagonal(coupling), gap, LARGEST_ON_HOST_IF_EXACT)
        found = clusters.solve(
            X, coupling, excess, solve_cluster, max(negligible, 1000 * u * u * norm), math.inf
        )
        values = found.astype(np.finfo(backend.dtype).dtype).astype(float)
        correction = _correct(X, coupling, excess, values, clusters.labels)
        with backend.context.operations():
            changes = HOST.readable(backend.context.xp.linalg.norm(correction.values, axis=0))
        is_alone = np.bincount(clusters.labels)[clusters.labels] == 1
        if np.all(changes <= np.where(is_alone, 4, 1000) * u):
            return _sorted(values, X), True
    return _sorted(values, X), False


def _exact_residual(A: Matrix, X: Matrix, values: NDArray) -> Matrix:
    """Returns A·X − X·Λ to all its digits, for an A whose products are exactly rounded."""
    # X·Λ is split into its rounded value and the exact rest.
    residual = weighted_sum((0, X), column_weights=values)
    spectrum = combine(X.backend.empty(A.rows, A.rows))
    combine(spectrum.diagonal, (1, algebra.upload(values[None], X.backend)))
    rest = product(X.on(A.backend), spectrum, residual.copy(), beta=-1)
    return combine(residual, (1, product(A, X, residual, beta=-1)), (-1, rest))


def _coupling(X: Matrix, residual: Matrix) -> Matrix:
    """Returns the Hermitian part of Xᴴ·(A·X − X·Λ). To first order, that is A − Λ in X's basis."""
    coupling = product(X.H, residual)
    return combine(coupling, (0.5, coupling), (0.5, coupling.H), hermitian=True)


def _take_diagonal(a: Matrix) -> NDArray[np.float64]:
    """Returns a Hermitian matrix's diagonal, and leaves zeros in its place."""
    diagonal = algebra.diagonal(a).real.astype(float)
    combine(a.diagonal)
    return diagonal


def _largest_entry(a: Matrix) -> float:
    """Returns the greatest magnitude among a matrix's entries."""
    with a.backend.context.operations():
        return max(float(abs(a[:, run].values).max()) for run in a.T.strips())


class _Clusters:
    """The runs of eigenvalues that are within `gap` of a neighbor. Each is a value plus a shift."""

    def __init__(self, values: NDArray, shifts: NDArray, gap: float, largest_on_host: int) -> None:
        self.values, self.shifts, self.largest_on_host = values, shifts, largest_on_host
        estimates = values + shifts  # They need not be quite in order.
        gaps = np.minimum.accumulate(estimates[::-1])[-2::-1] - np.maximum.accumulate(estimates)[:-1]
        self.labels = np.cumsum(np.r_[0, gaps > gap])
        edges = np.r_[0, np.flatnonzero(gaps > gap) + 1, len(values)].tolist()
        self.runs = [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop - start > 1]

    def solve(
        self,
        X: Matrix,
        coupling: Matrix,
        excess: Matrix,
        solver: ClusterSolver,
        negligible: float,
        norm: float,
    ) -> NDArray[np.float64]:
        """Diagonalizes each cluster's block, turns the three matrices with it, and returns the values."""
        backend, found = X.backend, self.values + self.shifts

        def turn(run: slice, W: Matrix) -> None:
            for matrix in X, coupling, excess:
                backend.copy(product(matrix[:, run], W), matrix[:, run])
            for matrix in coupling, excess:
                backend.copy(product(W.H.on(backend), matrix[run, :]), matrix[run, :])

        small = [run for run in self.runs if run.stop - run.start <= self.largest_on_host]
        for run in (run for run in self.runs if run.stop - run.start > self.largest_on_host):
            if frobenius(coupling[run, run]) > negligible:
                center, diagonal = self._centered(run)
                require(abs(diagonal).max() <= norm / 2)  # Otherwise solving it again would gain no digit.
                block = coupling[run, run].copy()
                combine(block.diagonal, (1, algebra.upload(diagonal[None], backend)))
                offsets, W = solver(block, negligible)
                found[run] = center + offsets
                turn(run, W)
        # Small clusters that lie near each other cross to the host together.
        for _, together in itertools.groupby(small, lambda run: run.start // LARGEST_ON_HOST):
            runs = list(together)
            span = slice(runs[0].start, runs[-1].stop)
            blocks = backend.to_host(coupling[span, span])
            rotation = np.eye(span.stop - span.start, dtype=backend.dtype)
            for run in runs:
                own = slice(run.start - span.start, run.stop - span.start)
                center, diagonal = self._centered(run)
                offsets, rotation[own, own] = np.linalg.eigh(blocks[own, own] + np.diag(diagonal))
                found[run] = center + offsets
            turn(span, algebra.upload(rotation, backend))
        return found

    def _centered(self, run: slice) -> tuple[float, NDArray[np.float64]]:
        """Returns a cluster's center, which is 0 for one near zero, and its eigenvalues' offsets from it."""
        low, high = self.values[run].min(), self.values[run].max()
        center = (low + high) / 2 if high - low < min(abs(low), abs(high)) else 0
        return center, self.values[run] - center + self.shifts[run]


def _correct(X: Matrix, coupling: Matrix, excess: Matrix, values: NDArray, labels: NDArray) -> Matrix:
    """Adds X·E to X, and returns E in the coupling's memory.

    E mixes vectors of different clusters by their coupling over their gap, and takes half the excess away.
    """
    context = X.backend.context
    with context.operations():
        xp = context.xp
        levels, clusters = xp.asarray(values), xp.asarray(labels)
        for run in coupling.T.strips():
            gaps = xp.where(clusters[:, None] == clusters[run], math.inf, levels[run] - levels[:, None])
            coupling[:, run].values[...] *= 1 / gaps
    combine(coupling, (1, coupling), (-0.5, excess))
    combine(X, (1, X), (1, product(X, coupling, excess)))
    return coupling


def _sorted(values: NDArray[np.float64], X: Matrix) -> Eigenpairs:
    """Returns eigenpairs in ascending order."""
    order = np.argsort(values, kind="stable")
    if (moved := np.flatnonzero(order != np.arange(len(order)))).size:
        with X.backend.context.operations():
            xp = X.backend.context.xp
            X.values[:, xp.asarray(moved)] = X.values[:, xp.asarray(order[moved])]
    return values[order], X
