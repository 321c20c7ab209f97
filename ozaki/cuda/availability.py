"""Finds which GPUs there are, and if none can be used, what is missing."""

import functools
import os
import sys
from types import ModuleType

from ozaki.core import cards
from ozaki.core.interruptions import is_interruption
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.cuda import compiler, cublas
from ozaki.planning.dispatch import GEMMS, Card

INSTALL = 'in a checkout of ozaki, run pip install ".[cuda13]" (or ".[cuda12]" for a driver before 580)'
OLDEST_CUPY = 13
_NO_DRIVER, _NO_DEVICE = 35, 100  # These are the CUDA runtime's error codes.
_NOT_INSTALLED = f"CuPy is not installed; {INSTALL}"
_NO_GPU = "no CUDA GPU is visible"

_started_in: list[int] = []  # This holds the process in which ozaki started CUDA.


def broken() -> bool:
    """Returns whether CUDA is installed, yet does not work."""
    return not (missing() or _NO_GPU).endswith((_NOT_INSTALLED, _NO_GPU))


def unusable() -> str | None:
    """Returns why this process cannot use a GPU. Unlike `missing`, the answer changes in a forked child."""
    if _started_in and _started_in[0] != os.getpid():
        return "this process was forked after CUDA had started, so it cannot use the GPU"
    return missing()


def found_missing() -> str | None:
    """Returns what `missing` has found, without being the one to start CUDA."""
    return missing() if missing.cache_info().currsize else None


def _cuda() -> ModuleType:
    """Returns `cupy.cuda`, or raises an error that says why no GPU can be used."""
    if problem := unusable():
        raise RuntimeError(f"ozaki cannot use a GPU: {problem}")
    return sys.modules["cupy"].cuda


def current() -> int:
    """Returns the number of this thread's current GPU."""
    return _cuda().runtime.getDevice()


@functools.cache
def card(number: int) -> Card:
    """Returns the GPU of this number, with its own profile."""
    cuda = _cuda()
    count = cuda.runtime.getDeviceCount()
    if number >= count:
        visible = f"{count} GPU{'s are' if count > 1 else ' is'} visible"
        raise ValueError(f'device="cuda:{number}" does not exist: {visible}')
    properties, attributes = cuda.runtime.getDeviceProperties(number), cuda.Device(number).attributes
    name, capability = properties["name"].decode(), (properties["major"], properties["minor"])
    multiprocessors, memory = properties["multiProcessorCount"], properties["totalGlobalMem"]
    bandwidth = 2e-6 * attributes.get("MemoryClockRate", 0) * attributes["GlobalMemoryBusWidth"] / 8
    rates = 1e-6 * attributes.get("ClockRate", 0), bandwidth
    ratio = attributes.get("SingleToDoublePrecisionPerfRatio")
    own = cards.profile_of(cards.Attributes(name, capability, multiprocessors, *rates, memory / 2**30, ratio))
    return Card(number, name, capability, memory, own, GEMMS["mma"], multiprocessors).planned_as(own)


def profile_for(settings: Settings) -> Profile | None:
    """Returns the profile that the options name, or else that of the GPU which host arrays would go to."""
    if settings.profile or settings.device == "cpu" or unusable():
        return settings.profile
    return card(int(settings.device[5:] or current())).profile


def first_line(error: BaseException) -> str:
    """Returns the first line of the message of an error's cause, to quote in a message of ours."""
    lines = [line.strip() for line in str(error.__cause__ or error).splitlines() if line.strip(" =")]
    return lines[0] if lines else type(error).__name__


@functools.cache
def missing() -> str | None:
    """Returns in one sentence why no GPU is usable, or None if one is. The first call starts CUDA."""
    failure = "CuPy is installed but does not import"
    try:
        import cupy

        failure = "CUDA does not start"
        if not cupy.cuda.runtime.getDeviceCount():
            return _NO_GPU
        _started_in.append(os.getpid())
        if int(cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
            return f"CuPy {cupy.__version__} is too old: {OLDEST_CUPY} or later is needed; {INSTALL}"
        failure = "NVRTC does not load"
        compiler.nvrtc_version()
        failure = "cuBLAS does not load"
        cublas.CUBLAS.library  # noqa: B018 (reading it loads it)
    except Exception as error:
        if is_interruption(error):
            raise
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return _NOT_INSTALLED
        if (status := getattr(error, "status", None)) == _NO_DEVICE:
            return _NO_GPU
        if status == _NO_DRIVER and not os.path.exists("/proc/driver/nvidia"):
            return f"there is no NVIDIA driver, so {_NO_GPU}"
        return f"{failure} ({first_line(error)}); {INSTALL}"
    return None
