"""`solve` and `inv` for many small matrices at once, by the libraries' batched routines.

Those give no errors or warnings. So each member that might deserve one is named, to be solved again alone.
"""

import numpy as np
from numpy.typing import NDArray

from ozaki.arrays.raw_pointers import Raw
from ozaki.core.observers import observed
from ozaki.linalg import condition, entries, getrf, potrf
from ozaki.linalg.backend import Backend
from ozaki.linalg.matrix import Matrix
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.structure import LOWER, Structure
from ozaki.linalg.trsm import Triangular


def solve(
    backend: Backend,
    a: Raw,
    b: Raw | None,
    structure: Structure | None,
    lower: bool,
    transposed: bool,
    check_finite: bool,
) -> tuple[Matrix, NDArray[np.intp]]:
    """Returns the solutions in new memory, or with no `b` the inverses, and the numbers of doubtful members.

    With no `structure`, triangles are noticed.
    """
    # In single precision, a probe would leave most matrices in doubt. Their inverses settle that.
    for by_probe in (True, False) if b and backend.dtype.char in "dD" else (False,):
        matrix = backend.load(a)
        if structure:
            structure.complete(entries.check_finite(matrix, check_finite), lower)
        matrix = matrix.T.copy() if transposed else matrix
        order, columns = matrix.rows, b.shape[-1] if b else 0
        x = backend.empty(order, columns + (1 if by_probe else order), matrix.members)
        if b:
            backend.assign(x[:, :columns], b)
        _fill(extra := x[:, columns:], condition.probe(order)[:, None] if by_probe else np.eye(order))
        norms, doubtful = backend.one_norms(matrix), _solve_in_place(matrix, x, structure, transposed)
        with np.errstate(all="ignore"):
            extra_norms, moderate = backend.one_norms(extra), Moderate.of(backend.dtype)
            is_sound = norms * extra_norms < 0.5 / np.finfo(backend.dtype).eps
            if by_probe:
                is_sound = condition.probe_shows_no_harm(extra_norms, norms, order, backend.dtype)
        if (is_sound | ~np.isfinite(extra_norms)).all():
            break
    doubtful |= ~is_sound | moderate.are_extreme(norms)
    if b:
        doubtful |= ~np.isfinite(backend.one_norms(x[:, :columns]))
    return x[:, :columns] if b else x, doubtful.nonzero()[0]


def _fill(batch: Matrix, values: NDArray[np.float64]) -> None:
    """Gives every member the same values."""
    shared = batch.backend.empty(batch.rows, batch.columns)
    batch.backend.context.upload(shared.address, values.T.astype(batch.backend.dtype))
    shared.members, shared.pitch = batch.members, 0
    batch.backend.copy(shared, batch)


def _solve_in_place(a: Matrix, x: Matrix, structure: Structure | None, transposed: bool) -> NDArray[np.bool_]:
    """Replaces x by a⁻¹·x, where `a` is already transposed. Returns the members that it may have failed."""
    doubtful = np.zeros(a.members, bool)
    if structure is None:  # LU is substitution for an upper triangle, but would mix a lower one's rows.
        doubtful = entries.are_lower(a)
        if doubtful.all():
            structure, transposed, doubtful = LOWER, False, ~doubtful
        elif doubtful.any():
            doubtful &= ~entries.are_lower(a.T)
    if structure and structure.is_definite:
        doubtful = potrf.factor(a.copy(), clean=True) != 0
    if structure and structure.is_triangular:
        Triangular(a, lower=(structure.below > 0) != transposed).solve(x)
    else:
        with observed(
            getrf.Getrf(a.rows, a.rows, a.backend.dtype, a.members), a.backend.context, a.backend.settings
        ):
            a.backend.gesv(a, x)
    return doubtful
