"""The binding to cuBLAS, through its 64-bit entry points and a handle of our own for each GPU."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from ozaki.core.layout import Sizes, merged
from ozaki.core.site import Action, Frame, OutOfMemory
from ozaki.core.stack import Stack
from ozaki.core.steps import Blas

PLAIN, TRANSPOSED, ADJOINT = 0, 1, 2
_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64}
_SIGNATURES = {
    "Create_v2": "p",
    "SetMathMode": "pi",
    "SetStream_v2": "pp",
    "gemm_v2_64": "piilllpplplppl",
    "gemmStridedBatched_64": "piilllppllpllpplll",
    "syrk_v2_64": "piillpplppl",
    "herk_v2_64": "piillpplppl",
}
_MATH_MODE = 0


class Matrices(NamedTuple):
    """Column-major matrices, as cuBLAS takes them."""

    operation: int
    leading: int
    batch_stride: int


def matrices(stack: Stack, batch: Sizes, natural: bool) -> Matrices | None:
    """The stack as columns × rows if `natural`, else as rows × columns; None if cuBLAS cannot read it so."""
    size, (_, rows, columns) = stack.dtype.itemsize, stack.groups
    steps = merged(zip(batch, (stride * (count > 1) for count, stride in stack.batch_axes), strict=True))
    if len(steps + rows + columns) > 3 or steps[0][1] < 0:
        return None
    first, second = (columns[0], rows[0]) if natural else (rows[0], columns[0])
    choices = (
        [(ADJOINT, second, first)]
        if stack.conjugate
        else [(PLAIN, first, second), (TRANSPOSED, second, first)]
    )
    for operation, (height, step), (width, stride) in choices:
        leading = stride // size if width > 1 else height
        if (step == size or height == 1) and height <= leading:
            return Matrices(operation, leading, steps[0][1] // size)
    return None


def can_write(out: Stack) -> bool:
    found = matrices(out, out.batch_shape, natural=True)
    return found is not None and found.operation == PLAIN


@functools.cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def _routine(name: str, dtype: str = "") -> Any:
    routine = getattr(library(), f"cublas{_PREFIXES.get(dtype, '')}{name}")
    routine.argtypes = [_C_TYPES[code] for code in _SIGNATURES[name]]
    return routine


@functools.cache
def _handle(device: int) -> tuple[int | None, threading.Lock]:
    """Threads take turns with it. The device must be current."""
    handle = ctypes.c_void_p()
    if _routine("Create_v2")(ctypes.byref(handle)):
        # A handle needs a few megabytes, and an array library's cache may hold them all.
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
        if status := _routine("Create_v2")(ctypes.byref(handle)):
            raise OutOfMemory(f"cuBLAS does not start (status {status}); the GPU may have no memory left")
    _routine("SetMathMode")(handle, _MATH_MODE)
    return handle.value, threading.Lock()


def link(step: Blas, device: int) -> Action:
    """cuBLAS is column-major, so it is asked for outᵀ = right · leftᵀ."""
    left, right, out, triangle, hermitian = step
    batch, (count, m, n), k = out.batch_shape, out.whole.shape, left.columns
    a, c = matrices(right, batch, natural=False), matrices(out, batch, natural=True)
    b = a if triangle else matrices(left, batch, natural=True)
    assert a and b and c
    if triangle:
        name, start = "herk_v2_64" if hermitian else "syrk_v2_64", (triangle == "lower", a.operation, m, k)
    else:
        name, start = (
            "gemmStridedBatched_64" if count > 1 else "gemm_v2_64",
            (a.operation, b.operation, n, m, k),
        )  # type: ignore[assignment]
    a_steps, b_steps, c_steps = (each[1 : 2 + (count > 1)] for each in (a, b, c))
    end = (*c_steps, count) if count > 1 else c_steps
    routine, set_stream, (handle, lock) = (
        _routine(name, out.dtype.char),
        _routine("SetStream_v2"),
        _handle(device),
    )
    scalar = _single if out.dtype.char in "fF" else _double

    def multiply(frame: Frame) -> None:
        second = () if triangle else (frame[left.at], *b_steps)
        alpha, beta, a_at, c_at = scalar(frame.alpha), scalar(frame.beta), frame[right.at], frame[out.at]
        with lock:
            status = set_stream(handle, frame.site.stream) or routine(
                handle, *start, alpha, a_at, *a_steps, *second, beta, c_at, *end
            )
        if status:
            raise RuntimeError(f"cuBLAS's {name} failed with status {status}")

    return multiply


def _double(value: complex) -> bytes:
    """Routines that take a real scalar read the first half."""
    return struct.pack("2d", value.real, value.imag)


def _single(value: complex) -> bytes:
    return np.complex64(value).tobytes()
