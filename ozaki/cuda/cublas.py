"""The few cuBLAS routines that native products need. CuPy wraps only some, and copies around them."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Gemm: TypeAlias = Callable[[complex, int, int, complex, int], None]  # alpha, a, b, beta, c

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
    cuda = sys.modules["cupy"].cuda
    handle, stream = cuda.device.get_cublas_handle(), cuda.get_current_stream().ptr
    if status := _routine("SetStream_v2")(handle, stream) or _routine(name, dtype.char)(handle, *arguments):
        raise RuntimeError(f"cuBLAS's {name} failed with status {status}")


def _scalar(value: complex, dtype: np.dtype[Any]) -> bytes:
    """Routines that take a real scalar read the first half."""
    return np.complex64(value).tobytes() if dtype.char in "fF" else struct.pack("2d", value.real, value.imag)


def gemm(dtype: np.dtype[Any], sizes: tuple[int, ...], a: Matrices, b: Matrices, c: Matrices) -> Gemm:
    """The product of matrices laid out like these. `sizes` are the batch, m, n and k."""
    start, batch = (a.operation, b.operation, *sizes[1:]), sizes[:1] * (sizes[0] > 1)
    name = "gemmStridedBatched" if batch else "gemm_v2"
    a_steps, b_steps, c_steps = (each[2 : 3 + len(batch)] for each in (a, b, c))

    def call(alpha: complex, a_at: int, b_at: int, beta: complex, c_at: int) -> None:
        factors = _scalar(alpha, dtype), a_at, *a_steps, b_at, *b_steps
        _call(name, dtype, *start, *factors, _scalar(beta, dtype), c_at, *c_steps, *batch)

    return call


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
