"""The binding to cuBLAS, through its 64-bit entry points and a handle of our own for each GPU."""

import ctypes
import functools
import os
import re
import struct
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ozaki.core.layout import Sizes, merged
from ozaki.core.site import Action, Frame, OutOfMemory
from ozaki.core.stack import Stack
from ozaki.core.steps import Blas

PLAIN, TRANSPOSED, ADJOINT = 0, 1, 2
_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
# Declared argument types would be converted anew by each call. ctypes takes a bare int for a C int.
_pointer, _long = ctypes.c_void_p.from_param, ctypes.c_int64.from_param
_EMULATION_SWITCHES = "CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"
_PEDANTIC_MATH = 2  # the one mode that overrides those variables; it makes DGEMM a fifth slower
HANDLE_BYTES = 2**28  # more than a handle takes

_handles: dict[int, tuple[Any, threading.Lock]] = {}  # by device; threads take turns with each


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
    for operation in (ADJOINT,) if stack.conjugate else (PLAIN, TRANSPOSED):
        (height, step), (width, stride) = (first, second) if operation == PLAIN else (second, first)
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
    return library()[f"cublas{_PREFIXES.get(dtype, '')}{name}"]


def _handle(site: Any) -> tuple[Any, threading.Lock]:
    """Ours; or on a card too full to make one, that of the array library, if it has the same cuBLAS."""
    handle, has_room = ctypes.c_void_p(), site.free() - site.pool.free_bytes() > HANDLE_BYTES
    if has_room and not _routine("Create_v2")(ctypes.byref(handle)):
        if any(os.environ.get(name, "0") != "0" for name in _EMULATION_SWITCHES):
            _routine("SetMathMode")(handle, _PEDANTIC_MATH)
        return _handles.setdefault(site.device, (handle, threading.Lock()))
    if len(set(re.findall(r"/\S*libcublas\.so\S*", Path("/proc/self/maps").read_text(errors="replace")))) > 1:
        raise OutOfMemory("the GPU has too little memory free to start cuBLAS")
    return _pointer(site.blas_handle()), threading.Lock()


def _single_precision(*parts: float) -> bytes:
    return bytes((ctypes.c_float * 2)(*parts))  # unlike struct, it overflows to Inf


def link(step: Blas) -> Action:
    """cuBLAS is column-major, so it is asked for outᵀ = right · leftᵀ."""
    left, right, out, triangle, hermitian = step
    batch, (count, m, n), k = out.batch_shape, out.whole.shape, left.columns
    a, c = matrices(right, batch, natural=False), matrices(out, batch, natural=True)
    b = a if triangle else matrices(left, batch, natural=True)
    assert a and b and c
    name = "herk_v2" if hermitian else "syrk_v2" if triangle else "gemm_v2"
    flags = (triangle == "lower", a.operation) if triangle else (a.operation, b.operation)
    start = *flags, *map(_long, (m, k) if triangle else (n, m, k))
    a_steps, b_steps, c_steps = (tuple(map(_long, each[1 : 2 + (count > 1)])) for each in (a, b, c))
    if count > 1:
        name, c_steps = "gemmStridedBatched", (*c_steps, _long(count))
    routine, set_stream = _routine(f"{name}_64", out.dtype.char), _routine("SetStream_v2")
    (a_name, a_offset), (b_name, b_offset), (c_name, c_offset) = right.at, left.at, out.at
    # Routines that take a real scalar read the first half.
    scalar: Any = struct.Struct("2d").pack if out.dtype.char in "dD" else _single_precision

    def multiply(frame: Frame) -> None:
        site, at, alpha, beta = frame.site, frame.addresses, frame.alpha, frame.beta
        handle, lock = _handles.get(site.device) or _handle(site)
        first = handle, *start, scalar(alpha.real, alpha.imag), _pointer(at[a_name] + a_offset), *a_steps
        second = () if triangle else (_pointer(at[b_name] + b_offset), *b_steps)
        third = scalar(beta.real, beta.imag), _pointer(at[c_name] + c_offset), *c_steps
        with lock:
            set_stream(handle, _pointer(site.stream()))
            status = routine(*first, *second, *third)
        if status:
            raise RuntimeError(f"cuBLAS's {name} failed with status {status}")

    return multiply
