"""The native product of host arrays: by SciPy's BLAS where they lie, or else by NumPy."""

import ctypes
import functools
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cython_blas

from ozaki.core import column_major, epilogue
from ozaki.core.context import Action, Bytes, Frame
from ozaki.core.stack import View
from ozaki.core.steps import Blas
from ozaki.core.windows import in_triangle
from ozaki.cpu import panels

TYPE_LETTERS = {"f": "s", "d": "d", "F": "c", "D": "z"}
_pointer = ctypes.c_void_p.from_param


def link(step: Blas) -> Action:
    call, out = column_major.call(step), step.out
    fits = call and out.count == 1 and step.left.dtype == step.right.dtype == out.dtype
    if not (call and fits) or step.routine == "syrkx":  # which only cuBLAS has
        return _by_numpy(step)
    if max(*call.sizes, *(each.leading for each in (*call.factors, call.out))) >= 2**31:
        return _by_numpy(step)
    by_blas = _by_blas(step, call)
    if step.routine != "gemm":
        return by_blas
    # NumPy may have a BLAS and threads of its own, which a plain product should share with its caller.
    by_numpy = _by_numpy(step)
    return lambda frame: (by_numpy if column_major.scalars(step, frame) == (1, 0) else by_blas)(frame)


@functools.cache
def routine(module: ModuleType, name: str) -> Any:
    """A Fortran routine of SciPy's `cython_blas` or `cython_lapack`."""
    capsule, api, object_ = module.__pyx_capi__[name], ctypes.pythonapi, ctypes.py_object
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, object_)(("PyCapsule_GetName", api))(capsule)
    read = ctypes.PYFUNCTYPE(ctypes.c_void_p, object_, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None)(read(capsule, signature))


def _by_blas(step: Blas, call: column_major.BlasCall) -> Action:
    """Fortran takes addresses, as which ctypes passes bytes. Little-endian integers suit either width."""
    letter, is_trmm = step.out.dtype.char, step.routine == "trmm"
    function, scalar = (
        routine(cython_blas, TYPE_LETTERS[letter] + step.routine),
        column_major.packer(step.out.dtype),
    )
    start = *(flag.encode() for flag in call.flags), *(size.to_bytes(8, "little") for size in call.sizes)
    stacks = [(each.at, each.leading.to_bytes(8, "little")) for each in (*call.factors, call.out)]

    def multiply(frame: Frame) -> None:
        alpha, beta = column_major.scalars(step, frame)
        arrays = [x for at, leading in stacks for x in (_pointer(frame[at]), leading)]
        result = (
            () if is_trmm else (scalar(beta.real, beta.imag), *arrays[-2:])
        )  # trmm's is its second factor
        function(*start, scalar(alpha.real, alpha.imag), *arrays[:-2], *result)

    return multiply


def _by_numpy(step: Blas) -> Action:
    stacks, dtype = (step.left, step.right.transposed(), step.out), step.out.dtype
    arrays = [(*stack.layout[:3], stack.at, stack.layout.reach.start) for stack in stacks]
    direct = [each.dtype == dtype and not each.conjugate and _suits_blas(*each.layout[:3]) for each in stacks]
    is_structured, is_hermitian = any(each.structure for each in stacks), step.routine in ("herk", "her2k")

    def multiply(frame: Frame) -> None:
        a, b, out = [
            np.ndarray(shape, own, Bytes.from_address(frame.addresses[name] + offset + low), -low, strides)
            for shape, strides, own, (name, offset), low in arrays
        ]
        if is_structured:
            a, b = (panels.values(View(each, each.whole), frame)[0] for each in stacks[:2])
        else:
            a = a if direct[0] else _converted(a, dtype, step.left.conjugate)
            b = b if direct[1] else _converted(b, dtype, step.right.conjugate)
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


def _suits_blas(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    """Before 2.3, NumPy answers strides that the BLAS cannot take with a slow loop of its own."""
    small, large = sorted(strides[-2:])
    return small == dtype.itemsize < large or 1 in shape[-2:]


def _converted(array: NDArray[Any], dtype: np.dtype[Any], conjugate: bool) -> NDArray[Any]:
    return np.conjugate(array, dtype=dtype) if conjugate else np.array(array, dtype)
