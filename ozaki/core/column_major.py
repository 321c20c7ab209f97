"""The translation of a `Blas` step into the arguments of a column-major BLAS, on the host or on a GPU.

A step asks for out = left · rightᵀ, and the rows of `out` are contiguous. A column-major BLAS sees them
as columns, so it is asked for outᵀ = right · leftᵀ.
"""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

from ozaki.core.context import Frame
from ozaki.core.layout import DType, Sizes, merged
from ozaki.core.stack import Address, Stack
from ozaki.core.steps import Blas


class Matrices(NamedTuple):
    """A batch of column-major matrices, as a BLAS routine takes it.

    Attributes:
        at: The address of the first entry.
        operation: "N", "T" or "C", for whether the routine takes a matrix as it is, transposes it, or
            transposes and conjugates it.
        leading: The leading dimension.
        batch_stride: The distance from one matrix to the next, in entries.
    """

    at: Address
    operation: str
    leading: int
    batch_stride: int


class BlasCall(NamedTuple):
    """The arguments of a level-3 routine, without its two scalars.

    The routines take them in the order: flags (one letter each), sizes, alpha, factors, beta, out.
    """

    flags: str
    sizes: Sizes
    factors: tuple[Matrices, ...]
    out: Matrices


def matrices(stack: Stack, batch: Sizes, natural: bool, operations: str = "NTC") -> Matrices | None:
    """Returns how the BLAS can read a stack in place by one of `operations`, or None if it cannot.

    After the operation, the BLAS sees each matrix as columns × rows if `natural` is set, and otherwise as
    rows × columns. `batch` is the batch shape of the result, to which the stack is broadcast.
    """
    itemsize = stack.dtype.itemsize
    _, row_axes, column_axes = stack.groups
    batch_strides = (stride if size > 1 else 0 for size, stride in stack.batch_axes)
    batch_axes = merged(zip(batch, batch_strides, strict=True))
    if len(batch_axes) > 1 or len(row_axes) > 1 or len(column_axes) > 1:
        return None
    ((_, batch_stride),) = batch_axes
    if batch_stride < 0:
        return None
    first, second = (column_axes[0], row_axes[0]) if natural else (row_axes[0], column_axes[0])
    for operation in operations:
        (height, down), (width, across) = (first, second) if operation == "N" else (second, first)
        leading = across // itemsize if width > 1 else height
        has_contiguous_columns = down == itemsize or height == 1
        if stack.conjugate == (operation == "C") and has_contiguous_columns and height <= leading:
            return Matrices(stack.at, operation, leading, batch_stride // itemsize)
    return None


def can_write(out: Stack) -> bool:
    """Returns whether the BLAS can write its result straight into this stack."""
    return matrices(out, out.batch_shape, natural=True, operations="N") is not None


def operations(routine: str, factor: Stack, right: Matrices | None = None) -> str:
    """Returns the letters of the operations that a routine can apply to a factor.

    To ask about the left factor, pass how the `right` one is read: a rank-k update has one flag for both.
    """
    transposing = "C" if routine.startswith("he") else "T"
    if routine == "gemm":
        return "NTC"
    if routine in ("symm", "hemm", "trmm"):
        if not factor.structure:
            return "N"
        return "NTC" if routine == "trmm" else "N" + transposing
    if not right:
        return "N" + transposing
    return transposing if right.operation == "N" else "N"


def call(step: Blas) -> BlasCall | None:
    """Returns the arguments of the step's routine, or None if the BLAS cannot take its stacks as they lie."""
    routine, left, right, out = step.routine, step.left, step.right, step.out
    m, n, k = out.rows, out.columns, left.columns
    batch = out.batch_shape
    # a, b and c are the BLAS's own names, so a is our right factor and b our left.
    a = matrices(right, batch, natural=False, operations=operations(routine, right))
    if routine in ("syrk", "herk"):
        b = a
    else:
        b = matrices(left, batch, natural=True, operations=operations(routine, left, a))
    c = matrices(out, batch, natural=True, operations="N")
    if not (a and b and c):
        return None

    if step.triangle:
        uplo = "U" if step.triangle == "lower" else "L"
        return BlasCall(uplo + a.operation, (m, k), (a,) if b is a else (a, b), c)
    structure = right.structure or left.structure
    if not structure:
        return BlasCall(a.operation + b.operation, (n, m, k), (a, b), c)

    # symm, hemm and trmm take the structured matrix first, whichever side it stands on.
    side = "L" if right.structure else "R"
    structured, general = (a, b) if right.structure else (b, a)
    is_stored_transposed = (side == "R") == (structured.operation == "N")
    uplo = "U" if (structure.triangle == "upper") != is_stored_transposed else "L"
    flags = side + uplo
    if routine == "trmm":
        flags += structured.operation + ("U" if structure.kind == "unit" else "N")
    return BlasCall(flags, (n, m), (structured, general), c)


def scalars(step: Blas, frame: Frame) -> tuple[complex, complex]:
    """Returns the alpha and beta to pass. The second term of a rank-2k update is added to the first."""
    if not step.epilogue.mirrored:
        return frame.alpha, frame.beta
    alpha = frame.alpha.conjugate() if step.epilogue.hermitian else frame.alpha
    return alpha, 1


def packer(dtype: DType) -> Callable[[float, float], bytes]:
    """Returns a function that packs a scalar's real and imaginary parts into bytes of this precision.

    A routine that takes a real scalar reads only the first half.
    """
    if dtype.char in "dD":
        return struct.Struct("2d").pack
    # ctypes turns a number that is too large for a float32 into Inf, where struct would raise an error.
    return lambda *parts: bytes((ctypes.c_float * 2)(*parts))
