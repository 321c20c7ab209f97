"""The binding to cuBLAS, through its 64-bit entry points and a handle of our own for each GPU."""

import ctypes
import functools
import os
import re
import threading
from pathlib import Path
from typing import Any

from ozaki.core import column_major
from ozaki.core.site import Action, Frame, OutOfMemory
from ozaki.core.steps import Blas
from ozaki.cuda.int8_calls import Gemm

_FLAGS = {"N": 0, "T": 1, "C": 2, "L": 0, "U": 1, "R": 1}  # its enumerations agree where they share a letter
_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
# Declared argument types would be converted anew by each call. ctypes takes a bare int for a C int.
_pointer, _long = ctypes.c_void_p.from_param, ctypes.c_int64.from_param
_EMULATION_SWITCHES = "CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"
_PEDANTIC_MATH = 2  # the one mode that overrides those variables; it makes DGEMM a fifth slower
_INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 3, 10, 72, -1
HANDLE_BYTES = 2**28  # more than a handle takes

_handles: dict[int, tuple[Any, threading.Lock]] = {}  # by device; threads take turns with each


@functools.cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def routine(name: str, dtype: str = "") -> Any:
    return library()[f"cublas{_PREFIXES.get(dtype, '')}{name}"]


def _new_handle(site: Any) -> tuple[Any, threading.Lock]:
    """Ours; or on a card too full to make one, that of the array library, if it has the same cuBLAS."""
    made, has_room = ctypes.c_void_p(), site.free() - site.pool.free_bytes() > HANDLE_BYTES
    if has_room and not routine("Create_v2")(ctypes.byref(made)):
        if any(os.environ.get(name, "0") != "0" for name in _EMULATION_SWITCHES):
            routine("SetMathMode")(made, _PEDANTIC_MATH)
        return _handles.setdefault(site.device, (made, threading.Lock()))
    if len(set(re.findall(r"/\S*libcublas\.so\S*", Path("/proc/self/maps").read_text(errors="replace")))) > 1:
        raise OutOfMemory("the GPU has too little memory free to start cuBLAS")
    return _pointer(site.blas_handle()), threading.Lock()


def handle(site: Any) -> tuple[Any, threading.Lock]:
    """Hold the lock from setting its stream to the end of the call."""
    return _handles.get(site.device) or _new_handle(site)


def invoke(site: Any, function: Any, *arguments: Any) -> None:
    """The benchmarks time each call here."""
    own, lock = handle(site)
    with lock:
        routine("SetStream_v2")(own, _pointer(site.stream()))
        status = function(own, *arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with status {status}")


def link(step: Blas) -> Action:
    call, count, dtype = column_major.call(step), step.out.count, step.out.dtype
    assert call and (count == 1 or step.routine == "gemm")
    name = "gemmStridedBatched" if count > 1 else step.routine + "_v2" * (step.routine != "syrkx")
    function, scalar = routine(f"{name}_64", dtype.char), column_major.packer(dtype)
    start, end = (*map(_FLAGS.get, call.flags), *map(_long, call.sizes)), (_long(count),) * (count > 1)
    (a, a_steps), (b, b_steps), (c, c_steps) = (
        (each.at, tuple(map(_long, (each.leading, each.batch_stride)[: 1 + (count > 1)])))
        for each in (call.factors[0], call.factors[-1], call.out)
    )
    has_b, has_beta = len(call.factors) == 2, step.routine != "trmm"

    def multiply(frame: Frame) -> None:
        alpha, beta = column_major.scalars(step, frame)
        first = scalar(alpha.real, alpha.imag), _pointer(frame[a]), *a_steps
        second = (_pointer(frame[b]), *b_steps) if has_b else ()
        third = (scalar(beta.real, beta.imag),) if has_beta else ()
        invoke(frame.site, function, *start, *first, *second, *third, _pointer(frame[c]), *c_steps, *end)

    return multiply


def link_int8(gemm: Gemm) -> Action:
    """Being column-major, cuBLAS is asked for outᵀ = right · leftᵀ."""
    (m, n, k), batched = gemm.sizes, gemm.matrices > 1
    function = routine("GemmStridedBatchedEx_64" if batched else "GemmEx_64")
    a, b, c = (
        (kind, *map(_long, (each.pitch, each.stride)[: 1 + batched]))
        for kind, each in ((_INT8, gemm.right), (_INT8, gemm.left), (_INT32, gemm.out))
    )
    alpha, beta = (bytes(ctypes.c_int32(each)) for each in (1, gemm.adds))
    start = _FLAGS["T"], _FLAGS["N"], *map(_long, (n, m, k)), alpha
    end = *c, *[_long(gemm.matrices)] * batched, _COMPUTE_INT32, _DEFAULT_ALGORITHM

    def multiply(frame: Frame) -> None:
        left, right, out = (_pointer(frame[each.at]) for each in (gemm.left, gemm.right, gemm.out))
        invoke(frame.site, function, *start, right, *a, left, *b, beta, out, *end)

    return multiply
