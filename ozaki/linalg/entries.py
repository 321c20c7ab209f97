"""Checks and fills the entries of a matrix or a batch, in NumPy's or CuPy's operations."""

from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST
from ozaki.core.epilogue import make_diagonal_real
from ozaki.core.layout import Array
from ozaki.core.matrix import Matrix


def check_finite(wanted: bool, *matrices: Matrix) -> None:
    """Raises SciPy's error if a check is wanted and any of the matrices holds an Inf or a NaN."""
    if wanted and not matrices[0].backend.are_finite(*matrices):
        raise ValueError("array must not contain infs or NaNs")


def are_lower(a: Matrix) -> NDArray[np.bool_]:
    """Returns whether each member is a lower triangle. One entry of each settles that for most matrices."""
    context = a.backend.context
    none_is = a.rows > 1 and a.backend.expect(
        lambda corners: corners.least > 0, a.backend.start_norm_range(a[:1, 1:2])
    )
    found = np.full(a.members, not none_is)
    for run in a.strips():
        if found.any():
            with context.operations():
                found &= ~HOST.readable(context.xp.triu(a[run, :].values, run.start + 1).any(axis=(-2, -1)))
    return found


def set_identity(a: Matrix) -> None:
    """Writes ones on the diagonal, and zeros everywhere else."""
    a.backend.compute(fill, a, 0)
    a.backend.compute(fill, a.diagonal, 1)


def fill(values: Array, number: complex) -> None:
    """Writes a number to every entry of an array."""
    values[...] = number


def keep_band(a: Matrix, below: int, above: int) -> None:
    """Writes zeros outside so many diagonals below and above the main one."""
    if above < a.columns - 1:
        a.backend.clear_above(a[: a.rows - above, above:])
    if below < a.rows - 1:
        a.backend.clear_above(a.T[: a.rows - below, below:])


def conjugate(values: Array) -> None:
    """Conjugates a complex array in place. It flips bits, since CuPy's arithmetic loses subnormal floats."""
    bits = values.imag.view(f"i{values.itemsize // 2}")
    bits ^= np.iinfo(bits.dtype).min


def mirror_lower(a: Matrix, hermitian: bool) -> None:
    """Makes the matrix symmetric or Hermitian, from its lower triangle."""
    for run in a.strips(1024):
        a.backend.compute(
            _mirror_strip, a.backend.context.xp, a[run.start :, run].T, a[run, run.start :], hermitian
        )


def _mirror_strip(xp: ModuleType, original: Array, strip: Array, hermitian: bool) -> None:
    """Writes the part of a strip of rows that lies above the diagonal, from the transposed columns."""
    image = original.copy()
    if hermitian and strip.dtype.kind == "c":
        conjugate(image)
        make_diagonal_real(strip)
    xp.copyto(strip, image, where=~xp.tri(*strip.shape[-2:], dtype=bool))
