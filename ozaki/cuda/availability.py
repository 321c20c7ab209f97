"""Whether a GPU can be used, and if not, what is missing."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

INSTALL = 'in a checkout of ozaki, run pip install ".[cuda13]" (or ".[cuda12]" for a driver before 580)'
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
    return _missing_library()


def _missing_library() -> _Problem | None:
    from ozaki.cuda import compiler, cublas

    for name, load in ("NVRTC", compiler.nvrtc_version), ("cuBLAS", cublas.library):
        try:
            load()
        except Exception as error:
            return _Problem(f"{name} does not load ({first_line(error)}); {INSTALL}", True)
    return None
