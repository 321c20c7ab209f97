"""Where an application keeps its arrays: CuPy on a GPU, NumPy on the CPU."""

import os
import re
import sys
import time
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from apps.common.errors import AppError

Array: TypeAlias = Any  # a NumPy or a CuPy array


@dataclass(frozen=True)
class Device:
    name: str  # as ozaki's `device` option spells it
    hardware: str
    xp: Any


CPU = Device("cpu", "CPU", np)


def select_device(name: str) -> Device:
    """Resolves "auto", "cpu", "cuda" or "cuda:N". A GPU becomes CuPy's current device."""
    if name == "cpu":
        return CPU
    match = re.fullmatch(r"auto|cuda(?::(\d+))?", name)
    if not match:
        raise AppError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    try:
        return _select_gpu(int(match[1] or 0))
    except AppError:
        if name == "auto":
            return CPU
        raise


def _select_gpu(index: int) -> Device:
    # These would have cuBLAS emulate the products that we call native, so they go before it loads.
    for name in "CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION":
        os.environ.pop(name, None)
    try:
        import cupy
    except ImportError as error:
        raise AppError("device cuda needs CuPy: install ozaki's cuda12 or cuda13 extra") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise AppError(f"device cuda needs a GPU and its driver: {error}") from error
    if index >= count:
        raise AppError(f"there is no GPU cuda:{index}: this machine has {count}")
    cupy.cuda.Device(index).use()
    return Device(f"cuda:{index}", cupy.cuda.runtime.getDeviceProperties(index)["name"].decode(), cupy)


def namespace(array: Array) -> Any:
    """The library that `array` belongs to."""
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def to_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def clock(xp: Any) -> float:
    """Seconds, read once the GPU has finished what was queued."""
    if xp is not np:
        xp.cuda.get_current_stream().synchronize()
    return time.perf_counter()


def release_cached_memory(xp: Any) -> None:
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()
