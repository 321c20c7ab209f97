"""A native step as the call of a column-major BLAS, which is asked for outᵀ = right · leftᵀ."""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

from ozaki.core.context import Frame
from ozaki.core.layout import DType, Sizes, merged
from ozaki.core.stack import Address, Stack
from ozaki.core.steps import Blas


class Matrices(NamedTuple):
    at: Address
    operation: str  # "N", "T" or "C"
    leading: int
    batch_stride: int


class BlasCall(NamedTuple):
    """The arguments, in the order of every routine's: flags, sizes, alpha, factors, beta, out."""

    flags: str
    sizes: Sizes
    factors: tuple[Matrices, ...]
    out: Matrices


def matrices(stack: Stack, batch: Sizes, natural: bool, operations: str = "NTC") -> Matrices | None:
    """The stack as columns × rows if `natural`, else as rows × columns; None if no operation reads it so."""
    size, (_, rows, columns) = stack.dtype.itemsize, stack.groups
    steps = merged(zip(batch, (stride * (count > 1) for count, stride in stack.batch_axes), strict=True))
    if len(steps + rows + columns) > 3 or steps[0][1] < 0:
        return None
    first, second = (columns[0], rows[0]) if natural else (rows[0], columns[0])
    for operation in operations:
        (height, step), (width, stride) = (first, second) if operation == "N" else (second, first)
        leading = stride // size if width > 1 else height
        if stack.conjugate == (operation == "C") and (step == size or height == 1) and height <= leading:
            return Matrices(stack.at, operation, leading, steps[0][1] // size)
    return None


def can_write(out: Stack) -> bool:
    return matrices(out, out.batch_shape, True, "N") is not None


def operations(routine: str, factor: Stack, right: Matrices | None = None) -> str:
    """Those that the routine can apply to a factor. Give the `right` one's to ask about the left."""
    turned = "C" if routine.startswith("he") else "T"
    if routine in ("symm", "hemm", "trmm"):
        return "N" if not factor.structure else "NTC" if routine == "trmm" else "N" + turned
    if routine == "gemm":
        return "NTC"
    return "N" + turned if not right else turned if right.operation == "N" else "N"


def call(step: Blas) -> BlasCall | None:
    """None if the BLAS cannot take the stacks as they lie."""
    routine, left, right, out, triangle, _ = step
    batch, (_, m, n), k = out.batch_shape, out.whole.shape, left.columns
    a, c = matrices(right, batch, False, operations(routine, right)), matrices(out, batch, True, "N")
    b = a if routine in ("syrk", "herk") else matrices(left, batch, True, operations(routine, left, a))
    if not (a and b and c):
        return None
    if triangle:
        flags = ("U" if triangle == "lower" else "L") + a.operation
        return BlasCall(flags, (m, k), (a,) if b is a else (a, b), c)
    if not (structure := right.structure or left.structure):
        return BlasCall(a.operation + b.operation, (n, m, k), (a, b), c)
    side, a, b = ("L", a, b) if right.structure else ("R", b, a)
    is_turned = (side == "R") == (a.operation == "N")
    flags = side + ("U" if (structure.triangle == "upper") != is_turned else "L")
    diagonal = "U" if structure.kind == "unit" else "N"
    return BlasCall(flags + a.operation + diagonal if routine == "trmm" else flags, (n, m), (a, b), c)


def scalars(step: Blas, frame: Frame) -> tuple[complex, complex]:
    """Alpha and beta."""
    if not step.epilogue.mirrored:
        return frame.alpha, frame.beta
    return frame.alpha.conjugate() if step.epilogue.hermitian else frame.alpha, 1


def packer(dtype: DType) -> Callable[[float, float], bytes]:
    """From the parts of a scalar to its bytes. Routines that take a real one read the first half."""
    if dtype.char in "dD":
        return struct.Struct("2d").pack
    return lambda *parts: bytes((ctypes.c_float * 2)(*parts))  # unlike struct, it overflows to Inf
