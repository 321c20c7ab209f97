"""Which GPUs there are; and if none can be used, what is missing."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, NamedTuple

from ozaki.planning import dispatch

INSTALL = 'in a checkout of ozaki, run pip install ".[cuda13]" (or ".[cuda12]" for a driver before 580)'
OLDEST_CUPY = 13
_NO_DRIVER, _NO_DEVICE = 35, 100  # the CUDA runtime's error codes


class _Problem(NamedTuple):
    message: str
    broken: bool


def missing() -> str | None:
    """Why no GPU is usable, in one sentence."""
    problem = _problem()
    return problem.message if problem else None


def broken() -> bool:
    """Whether CUDA is installed, yet does not work."""
    problem = _problem()
    return bool(problem and problem.broken)


def _cupy() -> Any:
    if problem := missing():
        raise RuntimeError(f"ozaki cannot use a GPU: {problem}")
    return sys.modules["cupy"]


def current() -> int:
    return _cupy().cuda.runtime.getDevice()


@functools.cache
def card(number: int) -> dispatch.Card:
    cuda = _cupy().cuda
    if number >= (count := cuda.runtime.getDeviceCount()):
        raise ValueError(
            f'device="cuda:{number}" does not exist: {count} GPU{"s are" if count > 1 else " is"} visible'
        )
    properties, attributes = cuda.runtime.getDeviceProperties(number), cuda.Device(number).attributes
    capability = properties["major"], properties["minor"]
    bandwidth = 2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8
    profile = dispatch.profile(
        capability, properties["multiProcessorCount"], 1e3 * attributes["ClockRate"], bandwidth
    )
    gemm = "multiply_hopper" if capability == (9, 0) else "multiply_ampere"
    return dispatch.Card(
        number, properties["name"].decode(), capability, properties["totalGlobalMem"], profile, gemm
    )


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error.__cause__ or error).splitlines() if line.strip(" =")]
    return lines[0] if lines else type(error).__name__


@functools.cache
def _problem() -> _Problem | None:
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return _Problem(f"CuPy is not installed; {INSTALL}", False)
        return _Problem(f"CuPy is installed but does not import ({first_line(error)}); {INSTALL}", True)
    try:
        if not cupy.cuda.runtime.getDeviceCount():
            return _Problem("no CUDA GPU is visible", False)
    except Exception as error:
        status = getattr(error, "status", None)
        if status == _NO_DEVICE:
            return _Problem("no CUDA GPU is visible", False)
        if status == _NO_DRIVER and not os.path.exists("/proc/driver/nvidia"):
            return _Problem("there is no NVIDIA driver, so no CUDA GPU is visible", False)
        return _Problem(f"CUDA does not start ({first_line(error)}); {INSTALL}", True)
    if int(cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
        return _Problem(
            f"CuPy {cupy.__version__} is too old: {OLDEST_CUPY} or later is needed; {INSTALL}", True
        )
    return _missing_library()


def _missing_library() -> _Problem | None:
    from ozaki.cuda import compiler, cublas

    for name, load in ("NVRTC", compiler.nvrtc_version), ("cuBLAS", cublas.library):
        try:
            load()
        except Exception as error:
            return _Problem(f"{name} does not load ({first_line(error)}); {INSTALL}", True)
    return None
