"""The few cuBLAS routines that native products need. CuPy wraps only some, and copies around them."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import numpy as np

PLAIN, TRANSPOSED, ADJOINT = 0, 1, 2
_PREFIXES = {"f": "S", "d": "D", "F": "C", "D": "Z"}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_longlong}
_SIGNATURES = {
    "SetStream_v2": "pp",
    "gemm_v2": "piiiiippipippi",
    "gemmStridedBatched": "piiiiippilpilppili",
    "syrk_v2": "piiiippippi",
    "herk_v2": "piiiippippi",
}


class Matrices(NamedTuple):
    """Column-major matrices, as cuBLAS takes them."""

    operation: int
    address: int
    leading: int
    batch_stride: int


@functools.cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def _routine(name: str, dtype: str = "") -> Any:
    routine = getattr(library(), f"cublas{_PREFIXES.get(dtype, '')}{name}")
    routine.argtypes = [_C_TYPES[code] for code in _SIGNATURES[name]]
    return routine


def _call(name: str, dtype: np.dtype[Any], *arguments: Any) -> None:
    import cupy

    handle, stream = cupy.cuda.device.get_cublas_handle(), cupy.cuda.get_current_stream().ptr
    if status := _routine("SetStream_v2")(handle, stream) or _routine(name, dtype.char)(handle, *arguments):
        raise RuntimeError(f"cuBLAS's {name} failed with status {status}")


def _scalar(value: complex, dtype: np.dtype[Any]) -> bytes:
    """Routines that take a real scalar read the first half."""
    return np.complex64(value).tobytes() if dtype.char in "fF" else struct.pack("2d", value.real, value.imag)


def gemm(
    dtype: np.dtype[Any],
    sizes: tuple[int, ...],
    alpha: complex,
    a: Matrices,
    b: Matrices,
    beta: complex,
    c: Matrices,
) -> None:
    """`sizes` are the batch, m, n and k."""
    start = a.operation, b.operation, *sizes[1:], _scalar(alpha, dtype)
    if sizes[0] == 1:
        _call("gemm_v2", dtype, *start, *a[1:3], *b[1:3], _scalar(beta, dtype), *c[1:3])
    else:
        _call("gemmStridedBatched", dtype, *start, *a[1:], *b[1:], _scalar(beta, dtype), *c[1:], sizes[0])


def rank_k(
    name: str,
    dtype: np.dtype[Any],
    upper: bool,
    n: int,
    k: int,
    alpha: complex,
    a: Matrices,
    beta: complex,
    c: Matrices,
) -> None:
    """`name` is "syrk" or "herk"."""
    _call(
        f"{name}_v2",
        dtype,
        upper,
        a.operation,
        n,
        k,
        _scalar(alpha, dtype),
        *a[1:3],
        _scalar(beta, dtype),
        *c[1:3],
    )
