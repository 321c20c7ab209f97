"""The native product of host arrays, by SciPy's BLAS where that can take them, and otherwise by NumPy."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ozaki.core import column_major, epilogue
from ozaki.core.context import Action, Bytes, Frame
from ozaki.core.layout import DType
from ozaki.core.stack import Stack, View
from ozaki.core.steps import Blas
from ozaki.core.windows import in_triangle
from ozaki.cpu import panels

# This maps NumPy's character for a type to the letter that starts the names of its BLAS routines.
TYPE_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_pointer = ctypes.c_void_p.from_param


def link(step: Blas) -> Action:
    """Returns the function that carries out a Blas step on the host, given a call's addresses and scalars."""
    call = column_major.call(step)
    if not (call and _scipy_takes(step, call)):
        return _by_numpy(step)
    if step.routine != "gemm":
        return _by_blas(step, call)
    # NumPy may have a BLAS and threads of its own, which a plain product should share with its caller.
    by_numpy = _by_numpy(step)
    link_blas = functools.cache(lambda: _by_blas(step, call))  # So plain products never import SciPy's.
    return lambda frame: (by_numpy if column_major.scalars(step, frame) == (1, 0) else link_blas())(frame)


def _scipy_takes(step: Blas, call: column_major.BlasCall) -> bool:
    """Returns whether one call of SciPy's BLAS, with its 32-bit integers, can carry out the step."""
    return (
        step.routine != "syrkx"  # Only cuBLAS has this routine.
        and step.out.count == 1
        and step.left.dtype == step.right.dtype == step.out.dtype
        and max(*call.sizes, *(each.leading for each in (*call.factors, call.out))) < 2**31
    )


@functools.cache
def routine(library: Literal["blas", "lapack"], name: str) -> Callable[..., None]:
    """Returns a routine of SciPy's `cython_blas` or `cython_lapack`. It takes its arguments by address."""
    # Cython exports each function's address in a capsule, which opens only when it is given its own name.
    capsule = importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[name]
    name_getter = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_getter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule_name = name_getter(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = pointer_getter(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, capsule_name)
    return ctypes.CFUNCTYPE(None)(address)


def _by_blas(step: Blas, call: column_major.BlasCall) -> Action:
    """Returns a function that carries out the step by one call of SciPy's BLAS."""
    function = routine("blas", TYPE_LETTERS[step.out.dtype.char] + step.routine)
    pack_scalar = column_major.packer(step.out.dtype)
    # Fortran takes every argument by address, which is how ctypes passes bytes. A little-endian integer of
    # 8 bytes reads the same whether the library expects 4 or 8.
    flags = [flag.encode() for flag in call.flags]
    sizes = [size.to_bytes(8, "little") for size in call.sizes]
    factors = [(each.at, each.leading.to_bytes(8, "little")) for each in call.factors]
    out_at, out_leading = call.out.at, call.out.leading.to_bytes(8, "little")
    # trmm overwrites its second factor, and takes neither beta nor a result.
    takes_out = step.routine != "trmm"

    def multiply(frame: Frame) -> None:
        alpha, beta = column_major.scalars(step, frame)
        arguments: list[object] = [*flags, *sizes, pack_scalar(alpha.real, alpha.imag)]
        for at, leading in factors:
            arguments += _pointer(frame[at]), leading
        if takes_out:
            arguments += pack_scalar(beta.real, beta.imag), _pointer(frame[out_at]), out_leading
        function(*arguments)

    return multiply


def _by_numpy(step: Blas) -> Action:
    """Returns a function that carries out the step with `numpy.matmul`, which takes any batch and strides."""
    left, right, dtype = step.left, step.right.transposed(), step.out.dtype
    # The layouts are taken apart once, so that a small product spends little time on making its arrays.
    arrays = [
        (stack.layout.shape, stack.layout.strides, stack.dtype, stack.at, stack.layout.byte_range.start)
        for stack in (left, right, step.out)
    ]
    copies_left, copies_right = _needs_copy(left, dtype), _needs_copy(right, dtype)
    is_structured = bool(left.structure or right.structure or step.out.structure)
    is_hermitian = step.routine in ("herk", "her2k")

    def multiply(frame: Frame) -> None:
        a, b, out = [
            np.ndarray(shape, own, Bytes.from_address(frame.addresses[name] + offset + low), -low, strides)
            for shape, strides, own, (name, offset), low in arrays
        ]
        if is_structured:
            a, b = (panels.values(View(each, each.whole), frame)[0] for each in (left, right))
        else:
            a = _copy(a, dtype, left.conjugate) if copies_left else a
            b = _copy(b, dtype, right.conjugate) if copies_right else b
        alpha, beta = column_major.scalars(step, frame)
        if alpha == 1 and beta == 0 and not step.triangle:
            np.matmul(a, b, out=out)
            return
        product = np.matmul(a, b)
        values = epilogue.combined(alpha, product, beta, out if beta else None)
        if step.routine.endswith("2k"):
            values = values + epilogue.mirrored(alpha, product, is_hermitian).mT
        if is_hermitian:
            epilogue.make_diagonal_real(values)
        np.copyto(out, values, where=in_triangle(step.out.whole, step.triangle))

    return multiply


def _needs_copy(factor: Stack, dtype: DType) -> bool:
    """Returns whether a factor must be copied before `numpy.matmul`, for its type, conjugation or strides."""
    if factor.dtype != dtype or factor.conjugate:
        return True
    # Before version 2.3, NumPy answers strides that the BLAS cannot take with a slow loop of its own.
    layout = factor.layout
    small, large = sorted(layout.strides[-2:])
    return not (small == dtype.itemsize < large or 1 in layout.shape[-2:])


def _copy(array: NDArray[np.inexact], dtype: DType, conjugate: bool) -> NDArray[np.inexact]:
    """Returns a contiguous copy of the array in this type, conjugated if asked."""
    return np.conjugate(array, dtype=dtype) if conjugate else np.array(array, dtype)
