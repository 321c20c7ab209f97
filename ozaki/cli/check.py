"""`ozaki check`: does this installation multiply correctly, and how fast?"""

import math
import os
import platform
import sys
from typing import Any

import numpy as np
import scipy

import ozaki
from ozaki.cli.calibrate import comparison, description, measured, rates, seconds_per_call
from ozaki.cli.table import format_table
from ozaki.core.context import HOST
from ozaki.core.layout import Array, on_gpu
from ozaki.core.profile import Profile
from ozaki.core.settings import Method, resolve
from ozaki.cuda import availability
from ozaki.planning.dispatch import GEMMS
from ozaki.report import Report

_CPU_SIZE = 256
_LARGEST_GPU_SIZE = 8192
_GPU_BYTES_PER_ENTRY = 200  # two complex operands, the result and the workspace, with room to spare
_SAMPLED_LINES = 8  # rows, and as many columns
_GPU_SECONDS = 0.5  # a card's first calls run at a clock that it cannot hold
_MISMATCH = 1.5  # between a rate and the profile's, past which plans may be poor


class _UnusableGpu(Exception):
    """A GPU was asked for or is half installed, and cannot be used."""


def check(device: str, size: int | None) -> int:
    """Print the check, and return the exit status."""
    print(
        f"ozaki {ozaki.__version__}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, SciPy {scipy.__version__}\n"
        f"CPU: {platform.machine()}, {os.cpu_count()} cores",
        flush=True,
    )
    try:
        problems = _check_device(device, size)
    except (_UnusableGpu, MemoryError) as error:
        hint = "Try a smaller --size." if isinstance(error, MemoryError) else "--device cpu needs no GPU."
        problems = [f"{str(error).rstrip('.')}. {hint}"]
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    if not problems:
        print("Passed: every sampled entry is within its bound.")
    return 1 if problems else 0


def _check_device(device: str, size: int | None) -> list[str]:
    if device != "cpu":
        if (missing := availability.missing()) is None:
            return _check_gpu(int(device.partition(":")[2] or 0), size)
        if device != "auto" or availability.broken():
            raise _UnusableGpu(missing)
        print(f"GPU: none usable ({missing.rstrip('.')})")
    print("On the CPU, emulation is a NumPy reference for the GPU's kernels, and far slower than native.")
    return _check_products(np, "cpu", size or _CPU_SIZE)


def _check_gpu(index: int, size: int | None) -> list[str]:
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise _UnusableGpu(f"there is no cuda:{index}; the last GPU here is cuda:{count - 1}")
    card = availability.card(index).planned_as(resolve({}).profile)
    print(description(card))
    with cupy.cuda.Device(index) as gpu:
        fitting = 1 << (math.isqrt(gpu.mem_info[0] // _GPU_BYTES_PER_ENTRY).bit_length() - 1)
        problems = _check_products(cupy, f"cuda:{index}", size or min(fitting, _LARGEST_GPU_SIZE))
    if not problems:
        stages = [stage for stage, gemm in GEMMS.items() if gemm == card.gemm]
        try:
            print(mismatch(measured(card, stages, _GPU_SECONDS / 2), card.profile))
        except (MemoryError, RuntimeError) as error:
            print(f"The card is not compared with its profile: {error}")
    return problems


def mismatch(found: Profile, assumed: Profile) -> str:
    expected = rates(assumed)
    ratios = [rate / expected.get(name, rate) for name, rate in rates(found).items()]
    if (worst := max(max(ratios), 1 / min(ratios))) <= _MISMATCH:
        return f"The card's rates are within {_MISMATCH}× of its profile."
    return (
        f"{comparison(found, assumed)}\n\nThe card and its profile differ by {worst:.1f}×, so plans may be "
        "slow.\nIf nothing else is using it, run `ozaki calibrate FILE` and set OZAKI_PROFILE=FILE."
    )


def _check_products(xp: Any, device: str, size: int) -> list[str]:
    print(f"\nm = n = k = {size}, standard normal entries, errors in units of u·|A||B|", flush=True)
    x, y = xp.asarray(np.random.default_rng(0).standard_normal((2, size, size)))
    lines = [("", "method", "error", "bound", "INT8 GEMMs", "ms", "GFLOPS", "against native")]
    problems = []
    for kind, flops in (("real", 2 * size**3), ("complex", 8 * size**3)):
        a, b = (x, y) if kind == "real" else (x + 1j * y[::-1], y + 1j * x[::-1])
        native, emulated = _measure(a, b, "native", device), _measure(a, b, "ozaki2", device)
        if emulated[0].method == "native":
            problems.append(f"the {kind} product was not emulated: {emulated[0].reason}")
        for report, error, bound, seconds in native, emulated:
            speed = f"{seconds * 1e3:.2f}", f"{flops / seconds / 1e9:,.1f}", f"{native[-1] / seconds:#.3g}×"
            lines += [(kind, report.method, f"{error:.2f}", f"{bound:.0f}", f"{report.int8_gemms}", *speed)]
            if not error <= bound:  # a NaN fails too
                product = f"the {kind} {report.method} product"
                problems.append(f"{product} is off by {error:.3g}, past its bound of {bound:.0f}")
    print(format_table(lines, "<<>>>>>>") + "\n", flush=True)
    return problems


def _measure(a: Array, b: Array, method: Method, device: str) -> tuple[Report, float, float, float]:
    """The product's report, its error and bound in units of u·|A||B|, and its seconds."""

    def multiply() -> Array:
        c = ozaki.matmul(a, b, accuracy="entrywise", method=method, max_bits=None, device=device)
        if on_gpu(c):
            c.device.synchronize()
        return c

    size = len(a)
    with ozaki.record() as log:
        c = multiply()
    sample = np.linspace(0, size - 1, _SAMPLED_LINES).astype(int)
    error = largest_error(*map(HOST.readable, (a[sample], b[:, sample], c[sample][:, sample])))
    del c
    blas_bound = (size + 2) * (math.sqrt(2) if a.dtype.kind == "c" else 1)
    bound = blas_bound if method == "native" or log[0].native_entries else 4 * math.sqrt(size)
    return log[0], error, bound, seconds_per_call(multiply, _GPU_SECONDS if on_gpu(a) else 0.05)


def largest_error(rows: Array, columns: Array, computed: Array) -> float:
    """That of `computed` as `rows @ columns`, by Python's integers. Entries must be of ordinary size."""
    if not np.isfinite(computed).all():
        return math.nan

    def integers(x: Array, bits: int) -> Array:
        return np.frompyfunc(int, 1, 1)(np.ldexp([x.real, x.imag], bits))

    (a, b), (c, d), (real, imag) = integers(rows, 200), integers(columns, 200), integers(computed, 400)
    errors = np.hypot(*np.array([a @ c - b @ d - real, a @ d + b @ c - imag], float))
    return float(np.max(np.ldexp(errors, 53 - 400) / (abs(rows) @ abs(columns))))
