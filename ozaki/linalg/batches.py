"""`solve` and `inv` for many small matrices at once, by the libraries' batched routines.

Those give no errors or warnings. So each member that might deserve one is named, to be solved again alone.
"""

import numpy as np
from numpy.typing import NDArray

from ozaki.core.backend import Backend
from ozaki.core.matrix import Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.linalg import condition, entries, getrf, potrf
from ozaki.linalg.assumptions import LOWER, Assumption
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.trsm import Triangular


def solve(
    backend: Backend,
    a: Raw,
    b: Raw | None,
    assumed: Assumption | None,
    lower: bool,
    transposed: bool,
    check_finite: bool,
) -> tuple[Matrix, list[int]]:
    """Returns the solutions in new memory, or with no `b` the inverses, and a list of doubtful members.

    Those may be singular or inaccurate, so the caller must solve each again alone. If nothing is `assumed`,
    triangular matrices are detected.
    """

    def load() -> Matrix:
        matrix = backend.load(a)
        if assumed:
            entries.check_finite(check_finite, matrix)
            assumed.complete(matrix, lower)
        return matrix.T.copy() if transposed else matrix

    order, columns, moderate = a.shape[-1], b.shape[-1] if b else 0, Moderate.for_library_lu(backend)
    # The condition shows in the solution for a probe, or else in the inverse. In single precision, a probe
    # would leave most matrices in doubt.
    for by_probe in (True, False) if b and backend.dtype.char in "dD" else (False,):
        matrix, x = load(), backend.empty(order, columns + (1 if by_probe else order), a.shape[0])
        solutions, evidence = x[:, :columns] if b else x, x[:, columns:]
        if b:
            backend.assign(solutions, b)
        _fill(evidence, condition.probe(order)[:, None] if by_probe else np.eye(order))
        wait_for_norms = backend.start_norm_range(matrix)
        doubtful = _solve_in_place(matrix, x, assumed, transposed)
        wait_for_evidence = backend.start_norm_range(evidence)
        are_finite = not b or backend.are_finite(solutions)
        # Usually the worst norms of the whole batch together are harmless, and no member need be looked at.
        are_harmless = backend.expect(
            condition.range_test(order, backend.dtype, by_probe), wait_for_norms, wait_for_evidence
        )
        if are_harmless and backend.expect(moderate.bounds.covers, wait_for_norms) and are_finite:
            return solutions, doubtful.nonzero()[0].tolist()
        each_norm, each_evidence = backend.one_norms(load()), backend.one_norms(evidence)
        with np.errstate(all="ignore"):
            are_sound = condition.shows_no_harm(order, backend.dtype, by_probe, each_norm, each_evidence)
        if (are_sound | ~np.isfinite(each_evidence)).all():
            break
    doubtful |= ~are_sound | moderate.are_extreme(each_norm) | ~np.isfinite(backend.one_norms(solutions))
    return solutions, doubtful.nonzero()[0].tolist()


def _fill(batch: Matrix, values: NDArray[np.float64]) -> None:
    """Gives every member the same values."""
    shared = batch.backend.empty(batch.rows, batch.columns)
    batch.backend.upload(shared.address, values.T.astype(batch.backend.dtype))
    shared.members, shared.pitch = batch.members, 0
    batch.backend.copy(shared, batch)


def _solve_in_place(a: Matrix, x: Matrix, assumed: Assumption | None, transposed: bool) -> NDArray[np.bool_]:
    """Replaces x by a⁻¹·x, where `a` is already transposed. Returns the members that it may have failed."""
    backend, doubtful = a.backend, np.zeros(a.members, bool)
    if assumed is None:  # LU is substitution for an upper triangle, but would mix a lower one's rows.
        doubtful = entries.are_lower(a)
        if doubtful.all():
            assumed, transposed, doubtful = LOWER, False, ~doubtful
        elif doubtful.any():
            doubtful &= ~entries.are_lower(a.T)
    if assumed and assumed.is_definite:
        doubtful = potrf.factor(a.copy()) != 0
    if assumed and assumed.is_triangular:
        Triangular(a, lower=(assumed.below > 0) != transposed).solve(x)
    else:
        with observed(
            getrf.Getrf(a.rows, a.rows, backend.dtype, a.members), backend.context, backend.settings
        ):
            backend.gesv(a, x)
    return doubtful
