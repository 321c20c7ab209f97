"""Passes over a matrix or a batch in NumPy's or CuPy's operations, in strips to keep temporaries small."""

from collections.abc import Iterator
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST
from ozaki.core.epilogue import make_diagonal_real
from ozaki.core.layout import Array
from ozaki.linalg.copies import strips
from ozaki.linalg.matrix import Matrix


def _strips(a: Matrix, most_rows: int = 2**31) -> Iterator[slice]:
    row_bytes = a.members * a.columns * a.backend.dtype.itemsize
    return (slice(run.start, run.stop) for run in strips(a.rows, row_bytes, most_rows))


def _module(a: Matrix) -> ModuleType:
    return a.backend.context.xp


def check_finite(a: Matrix, wanted: bool) -> Matrix:
    """Returns the matrix, unless a check is wanted and it holds an Inf or a NaN."""
    if wanted and not a.backend.is_finite(a):
        raise ValueError("array must not contain infs or NaNs")
    return a


def column_sums(a: Matrix) -> Array:
    """Returns the sums of each column's magnitudes. Call it inside `context.operations()`."""
    if a.by_rows:
        return sum(abs(a[run, :].values).sum(axis=-2) for run in _strips(a))
    return _module(a).concatenate([abs(a[:, run].values).sum(axis=-2) for run in _strips(a.T)], axis=-1)


def one_norms(a: Matrix) -> NDArray[np.float64]:
    """Does `Backend.one_norms`."""
    with a.backend.context.operations():
        norms = HOST.readable(column_sums(a).reshape(a.members, -1).max(axis=1)).astype(float)
        if np.isinf(norms).any():
            norms[~HOST.readable(_module(a).isfinite(a.values).all(axis=(-2, -1)))] = np.nan
    return norms


def are_lower(a: Matrix) -> NDArray[np.bool_]:
    """Returns whether each member is a lower triangle. One entry of each settles that for most matrices."""
    found = a.backend.to_host(a[:1, 1:2]).reshape(-1) == 0 if a.rows > 1 else np.zeros(a.members, bool)
    for run in _strips(a):
        if found.any():
            with a.backend.context.operations():
                found &= ~HOST.readable(_module(a).triu(a[run, :].values, run.start + 1).any(axis=(-2, -1)))
    return found


def set_identity(a: Matrix) -> None:
    with a.backend.context.operations():
        a.values[...] = 0
        a.diagonal.values[...] = 1


def keep_band(a: Matrix, below: int, above: int) -> None:
    """Writes zeros outside so many diagonals below and above the main one."""
    with a.backend.context.operations():
        for run in _strips(a):
            xp, shape = _module(a), (run.stop - run.start, a.columns)
            outside = xp.tri(*shape, run.start - below - 1, bool) | ~xp.tri(*shape, run.start + above, bool)
            xp.copyto(a[run, :].values, 0, where=outside)


def mirror_lower(a: Matrix, hermitian: bool) -> None:
    """Makes the matrix symmetric or Hermitian, from its lower triangle."""
    with a.backend.context.operations():
        xp, is_complex = _module(a), hermitian and a.backend.dtype.kind == "c"
        for run in _strips(a, 1024):
            image, strip = a[run.start :, run].T.values, a[run, run.start :].values
            above = ~xp.tri(*strip.shape[-2:], dtype=bool)
            xp.copyto(strip, image.conj() if is_complex else image.copy(), where=above)
            if is_complex:
                make_diagonal_real(strip)


def swap_rows(a: Matrix, pivots: NDArray[np.integer], backwards: bool) -> None:
    """Swaps each member's first rows with their pivots, which count from 0."""
    order, members = np.tile(np.arange(a.rows), (a.members, 1)), np.arange(a.members)
    for row, pivot in list(enumerate(pivots.T))[:: -1 if backwards else 1]:
        order[members, pivot], order[:, row] = order[:, row].copy(), order[members, pivot]
    with a.backend.context.operations():
        for run in _strips(a.T):
            strip, xp = a[:, run].values, _module(a)
            strip[...] = xp.take_along_axis(strip, xp.asarray(order).reshape(*strip.shape[:-1], 1), -2)
