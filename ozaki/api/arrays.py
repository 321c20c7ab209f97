"""NumPy and CuPy arrays at the door: their types, their GPU, and where a result goes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ozaki.operand import Array, on_gpu
from ozaki.report import Report
from ozaki.settings import Settings

DType: TypeAlias = np.dtype[Any]
Gpu: TypeAlias = Any  # a cupy.cuda.Device, or None for the host
Shape: TypeAlias = tuple[int, ...]

EMULATED = frozenset(map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128)))

# What `ozaki.patch` has replaced, by (module name, function name).
UNPATCHED: dict[tuple[str, str], Callable[..., Any]] = {}


def unpatched(module: ModuleType, name: str) -> Callable[..., Any]:
    """A library's own function, even while `ozaki.patch` sends it here."""
    return UNPATCHED.get((module.__name__, name)) or getattr(module, name)


def as_array(value: Any) -> Array:
    if type(value) is np.ndarray or on_gpu(value):
        return value
    if hasattr(value, "__cuda_array_interface__"):
        import cupy

        return cupy.asarray(value)
    return np.asarray(value)


def as_number(name: str, value: Any) -> complex:
    """A Python number, complex only if it has an imaginary part."""
    if type(value) in (float, int):
        return value
    held = value if hasattr(value, "item") else np.asarray(value)
    try:
        number = held.item()
        if not isinstance(number, int):
            number = complex(number)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be one number, not {value!r}") from None
    return number if number.imag else number.real


def gpu_of(*arrays: Any) -> Gpu:
    """The one GPU that holds some of `arrays`, or None."""
    cupy = sys.modules.get("cupy")
    gpu = None
    if cupy is not None:
        for array in arrays:
            if isinstance(array, cupy.ndarray):
                if gpu is None:
                    gpu = array.device
                elif array.device.id != gpu.id:
                    raise on_two_gpus(gpu.id, array.device.id)
    return gpu


def on_two_gpus(first: int, second: int) -> ValueError:
    return ValueError(f"the arrays are on two GPUs, cuda:{first} and cuda:{second}; move them to one")


def library(gpu: Gpu) -> ModuleType:
    return np if gpu is None else sys.modules["cupy"]


def using(gpu: Gpu) -> AbstractContextManager[Any]:
    return nullcontext() if gpu is None else gpu


def empty(shape: Shape, dtype: DType, gpu: Gpu, order: Any = "C") -> Array:
    if gpu is None:
        return np.empty(shape, dtype, order)
    with gpu:
        return sys.modules["cupy"].empty(shape, dtype, order)


def moved(array: Array, gpu: Gpu) -> Array:
    """`array` on `gpu` or on the host, copied only if it is not there."""
    if on_gpu(array):
        return array.get() if gpu is None else array
    if gpu is None:
        return array
    with gpu:
        return sys.modules["cupy"].asarray(array)


def is_aligned(array: Array) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.aligned


def cast(array: Array, dtype: DType) -> Array:
    """`array` as aligned numbers of type `dtype`, copied only if it is not."""
    if array.dtype == dtype and is_aligned(array):
        return array
    with using(gpu_of(array)):
        return array.astype(dtype)


def real_type(dtype: DType) -> DType:
    return np.dtype(dtype.char.lower())


def as_factor(array: Array, dtype: DType) -> Array:
    """`array` as the product routine can read it, for a result of type `dtype`.

    Real numbers stay real and single precision stays single, since encoding widens them for free.
    """
    own = array.dtype
    if own == dtype:
        return array if is_aligned(array) else array.copy()
    widest = real_type(dtype) if own.kind in "biuf" else dtype
    return cast(array, own if own in EMULATED and own.itemsize <= widest.itemsize else widest)


def as_factors(a: Array, b: Array, dtype: DType, gpu: Gpu) -> tuple[Array, Array]:
    """`a` and `b` as the factors of a product of type `dtype` that is wanted on `gpu`."""
    a, b = as_factor(a, dtype), as_factor(b, dtype)
    if a.size <= b.size:
        return completing(a, b, dtype, gpu), b
    return a, completing(b, a, dtype, gpu)


def completing(factor: Array, partner: Array, dtype: DType, gpu: Gpu) -> Array:
    """`factor`, made complex or moved to `gpu` if the result is so and neither factor is.

    A product takes both from its factors, but `out` or an addend may ask for them too.
    """
    if dtype.kind == "c" and factor.dtype.kind != "c" and partner.dtype.kind != "c":
        factor = cast(factor, dtype)
    return factor if gpu is None or on_gpu(factor) or on_gpu(partner) else moved(factor, gpu)


def as_output(out: Any, gpu: Gpu) -> Array:
    """`out` as a plain array that the result of a product on `gpu` may be written to."""
    if on_gpu(out):
        return out
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    if gpu is not None:
        raise TypeError("out is on the host but an operand is on the GPU; pass an out that is on that GPU")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return np.asarray(out)


def can_receive(out: Array | None, shape: Shape, dtype: DType) -> bool:
    """Whether the product routine can write its result straight to `out`."""
    return out is not None and out.shape == shape and out.dtype == dtype and is_aligned(out)


def wrong_output_shape(given: Shape, needed: Shape) -> ValueError:
    return ValueError(f"out has shape {given}, but the result has shape {needed}")


def scalar_if_0d(result: Array) -> Any:
    """NumPy returns scalars for results with no axes; CuPy has none."""
    return result[()] if isinstance(result, np.ndarray) and result.ndim == 0 else result


def unemulated_report(
    shape: tuple[int, int, int], batch: int, dtype: DType, gpu: Gpu, settings: Settings
) -> Report:
    return Report(
        method="native",
        device="cpu" if gpu is None else "cuda",
        shape=shape,
        batch=batch,
        dtype=dtype,
        accuracy=settings.accuracy,
        int8_gemms=0,
        bits=None,
        bound=None,
        native_entries=batch * math.prod(shape[:2]),
        workspace=0,
        reason=f"{dtype} is not emulated",
    )
