"""`ozaki check`: does this installation multiply correctly, and how fast?"""

from __future__ import annotations

import math
import os
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

import ozaki
from ozaki.cli.exact_error import largest_error
from ozaki.cli.table import format_table
from ozaki.core.layout import Array, on_gpu
from ozaki.core.settings import Method
from ozaki.report import Report

_CPU_SIZE = 256
_LARGEST_GPU_SIZE = 8192
_GPU_BYTES_PER_ENTRY = 200  # two complex operands, the result and the workspace, with room to spare
_SAMPLED_LINES = 8  # rows, and as many columns
_GPU_SECONDS = 0.5  # a card's first calls run at a clock that it cannot hold


class _UnusableGpu(Exception):
    """A GPU was asked for or is half installed, and cannot be used."""


@dataclass(frozen=True, slots=True)
class _Outcome:
    report: Report
    error: float  # in units of u·|A||B|
    bound: float
    seconds: float


def check(device: str, size: int | None) -> int:
    """Print the check, and return the exit status."""
    print(
        f"ozaki {ozaki.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, SciPy {scipy.__version__}\n"
        f"CPU: {platform.machine()}, {os.cpu_count()} cores",
        flush=True,
    )
    try:
        index = _chosen_gpu(device)
        problems = _check_cpu(size) if index is None else _check_gpu(index, size)
    except (_UnusableGpu, MemoryError) as error:
        hint = "Try a smaller --size." if isinstance(error, MemoryError) else "--device cpu needs no GPU."
        problems = [f"{str(error).rstrip('.')}. {hint}"]
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    if not problems:
        print("Passed: every sampled entry is within its bound.")
    return 1 if problems else 0


def _chosen_gpu(device: str) -> int | None:
    if device == "cpu":
        return None
    from ozaki.cuda import availability

    missing = availability.missing()
    if missing is None:
        return int(device.partition(":")[2] or 0)
    if device != "auto" or availability.broken():
        raise _UnusableGpu(missing)
    print(f"GPU: none usable ({missing.rstrip('.')})")
    return None


def _check_cpu(size: int | None) -> list[str]:
    print("On the CPU, emulation is a NumPy reference for the GPU's kernels, and far slower than native.")
    return _check_products(np, "cpu", size or _CPU_SIZE)


def _check_gpu(index: int, size: int | None) -> list[str]:
    import cupy

    from ozaki.cuda.availability import card

    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise _UnusableGpu(f"there is no cuda:{index}; the last GPU here is cuda:{count - 1}")
    with cupy.cuda.Device(index) as gpu:
        free, total = gpu.mem_info
        print(
            f"GPU: {card(index).name} (cuda:{index}, sm_{gpu.compute_capability}, {total / 2**30:.0f} GiB), "
            f"CuPy {cupy.__version__}\nA first run also compiles the kernels."
        )
        fitting = 1 << (math.isqrt(free // _GPU_BYTES_PER_ENTRY).bit_length() - 1)
        return _check_products(cupy, f"cuda:{index}", size or min(fitting, _LARGEST_GPU_SIZE))


def _check_products(xp: Any, device: str, size: int) -> list[str]:
    print(f"\nm = n = k = {size}, standard normal entries, errors in units of u·|A||B|", flush=True)
    x, y = xp.asarray(np.random.default_rng(0).standard_normal((2, size, size)))
    lines = [("", "method", "error", "bound", "INT8 GEMMs", "ms", "GFLOPS", "against native")]
    problems = []
    for kind, flops in (("real", 2 * size**3), ("complex", 8 * size**3)):
        a, b = (x, y) if kind == "real" else (x + 1j * y[::-1], y + 1j * x[::-1])
        native, emulated = _measure(a, b, "native", device), _measure(a, b, "ozaki2", device)
        if emulated.report.method == "native":
            problems.append(f"the {kind} product was not emulated: {emulated.report.reason}")
        for outcome in (native, emulated):
            lines.append(
                (
                    kind,
                    outcome.report.method,
                    f"{outcome.error:.2f}",
                    f"{outcome.bound:.0f}",
                    str(outcome.report.int8_gemms),
                    f"{outcome.seconds * 1e3:.2f}",
                    f"{flops / outcome.seconds / 1e9:,.1f}",
                    f"{native.seconds / outcome.seconds:#.3g}×",
                )
            )
            if not outcome.error <= outcome.bound:  # a NaN fails too
                problems.append(
                    f"the {kind} {outcome.report.method} product is off by {outcome.error:.3g}, "
                    f"past its bound of {outcome.bound:.0f}"
                )
    print(format_table(lines, "<<>>>>>>") + "\n", flush=True)
    return problems


def _measure(a: Array, b: Array, method: Method, device: str) -> _Outcome:
    def multiply() -> Array:
        c = ozaki.matmul(a, b, accuracy="entrywise", method=method, max_bits=None, device=device)
        if on_gpu(c):
            c.device.synchronize()
        return c

    size = len(a)
    with ozaki.record() as log:
        c = multiply()
    sample = np.linspace(0, size - 1, _SAMPLED_LINES).astype(int)
    rows, columns, entries = (
        part.get() if on_gpu(part) else part for part in (a[sample], b[:, sample], c[sample][:, sample])
    )
    del c
    blas_bound = (size + 2) * (math.sqrt(2) if a.dtype.kind == "c" else 1)
    return _Outcome(
        report=log[0],
        error=largest_error(rows, columns, entries),
        bound=blas_bound if method == "native" or log[0].native_entries else 4 * math.sqrt(size),
        seconds=_seconds_per_call(multiply, _GPU_SECONDS if on_gpu(a) else 0.05),
    )


def _seconds_per_call(call: Callable[[], object], duration: float) -> float:
    """The mean over the second half of calls made back to back for `duration`."""
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < duration:
        call()
        stamps.append(time.perf_counter())
    timed = len(stamps) // 2
    return (stamps[-1] - stamps[-1 - timed]) / timed
