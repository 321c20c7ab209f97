"""Implements `ozaki check`, which tests that this installation multiplies correctly, and times it."""

import math
import os
import platform
import sys
from types import ModuleType
from typing import NamedTuple

import numpy as np
import scipy

import ozaki
from ozaki.cli.calibrate import (
    comparison_table,
    describe_card,
    fitting_size,
    labelled_rates,
    measure_profile,
    seconds_per_call,
)
from ozaki.cli.compile import fill_cache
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
_GPU_BYTES_PER_ENTRY = 200  # This covers two complex operands, the result and the workspace, and more.
_SAMPLED_LINES = 8  # The error is measured where so many rows cross as many columns.
_GPU_SECONDS = 0.5  # Timing takes this long, since a card's first calls run at a clock it cannot hold.
_MISMATCH = 1.5  # If a rate and the profile's differ by more than this factor, plans may be poor.


class _UnusableGpu(Exception):
    """A GPU was asked for or is half installed, and cannot be used."""


class _Measurement(NamedTuple):
    """Holds what the check found out about one product. The error and its bound are in units of u·|A||B|."""

    report: Report
    error: float
    bound: float
    seconds: float


def check(device: str, size: int | None) -> int:
    """Names the hardware, checks and times products on the device, and returns the exit status."""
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
    """Runs the check on a GPU if one is wanted and usable, or else on the CPU. Returns the problems found."""
    if device != "cpu":
        if (missing := availability.missing()) is None:
            _, _, index = device.partition(":")
            return _check_gpu(int(index or 0), size)
        if device != "auto" or availability.broken():
            raise _UnusableGpu(missing)
        print(f"GPU: none usable ({missing.rstrip('.')})")
    print("On the CPU, emulation is a NumPy reference for the GPU's kernels, and far slower than native.")
    return _check_products(np, "cpu", size or _CPU_SIZE)


def _check_gpu(index: int, size: int | None) -> list[str]:
    """Checks products on one GPU, and compares its rates with its profile. Returns the problems found."""
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise _UnusableGpu(f"there is no cuda:{index}; the last GPU here is cuda:{count - 1}")
    card = availability.card(index).planned_as(resolve({}).profile)
    print(describe_card(card))
    # The products below decide the check, since they work without a cache and without any rare kernel.
    if problem := fill_cache(card, resolve({})):
        print(f"Warning: {problem}")
    with cupy.cuda.Device(index) as gpu:
        free_bytes, _ = gpu.mem_info
        fitting = fitting_size(free_bytes, _GPU_BYTES_PER_ENTRY)
        problems = _check_products(cupy, f"cuda:{index}", size or min(fitting, _LARGEST_GPU_SIZE))
    if not problems:
        stages = [stage for stage, gemm in GEMMS.items() if gemm == card.gemm]
        try:
            print(describe_mismatch(measure_profile(card, stages, _GPU_SECONDS / 2), card.profile))
        except (MemoryError, RuntimeError) as error:
            print(f"The card is not compared with its profile: {error}")
    return problems


def describe_mismatch(found: Profile, assumed: Profile) -> str:
    """Returns text that says whether the measured rates are near the profile's, and what to do if not."""
    expected = labelled_rates(assumed)
    ratios = [rate / expected.get(label, rate) for label, rate in labelled_rates(found).items()]
    if (worst := max(max(ratios), 1 / min(ratios))) <= _MISMATCH:
        return f"The card's rates are within {_MISMATCH}× of its profile."
    return (
        f"{comparison_table(found, assumed)}\n\n"
        f"The card and its profile differ by {worst:.1f}×, so plans may be slow.\n"
        "If nothing else is using it, run `ozaki calibrate FILE` and set OZAKI_PROFILE=FILE."
    )


def _check_products(xp: ModuleType, device: str, size: int) -> list[str]:
    """Prints the errors and times of a real and a complex product, both native and emulated.

    `xp` is NumPy or CuPy. Returns the problems found.
    """
    print(f"\nm = n = k = {size}, standard normal entries, errors in units of u·|A||B|", flush=True)
    x, y = xp.asarray(np.random.default_rng(0).standard_normal((2, size, size)))
    lines = [("", "method", "error", "bound", "INT8 GEMMs", "ms", "GFLOPS", "against native")]
    problems = []
    for kind, flops in (("real", 2 * size**3), ("complex", 8 * size**3)):
        a, b = (x, y) if kind == "real" else (x + 1j * y[::-1], y + 1j * x[::-1])
        native = _measure_product(a, b, "native", device)
        emulated = _measure_product(a, b, "ozaki2", device)
        if emulated.report.method == "native":
            problems.append(f"the {kind} product was not emulated: {emulated.report.reason}")
        for report, error, bound, seconds in native, emulated:
            speed = (
                f"{seconds * 1e3:.2f}",
                f"{flops / seconds / 1e9:,.1f}",
                f"{native.seconds / seconds:#.3g}×",
            )
            lines += [(kind, report.method, f"{error:.2f}", f"{bound:.0f}", f"{report.int8_gemms}", *speed)]
            if not error <= bound:  # Written this way, the test also fails for a NaN.
                product = f"the {kind} {report.method} product"
                problems.append(f"{product} is off by {error:.3g}, past its bound of {bound:.0f}")
    print(format_table(lines, "<<>>>>>>") + "\n", flush=True)
    return problems


def _measure_product(a: Array, b: Array, method: Method, device: str) -> _Measurement:
    """Multiplies two square matrices by one method, times that, and finds the error of a sample."""

    def multiply() -> Array:
        c = ozaki.matmul(a, b, accuracy="entrywise", method=method, max_bits=None, device=device)
        if on_gpu(c):
            c.device.synchronize()
        return c

    size = len(a)
    with ozaki.record() as log:
        c = multiply()
    report = log[0]
    sample = np.linspace(0, size - 1, _SAMPLED_LINES).astype(int)
    error = largest_error(*map(HOST.readable, (a[sample], b[:, sample], c[sample][:, sample])))
    del c
    blas_bound = (size + 2) * (math.sqrt(2) if a.dtype.kind == "c" else 1)
    bound = blas_bound if method == "native" or report.native_entries else 4 * math.sqrt(size)
    seconds = seconds_per_call(multiply, _GPU_SECONDS if on_gpu(a) else 0.05)
    return _Measurement(report, error, bound, seconds)


def largest_error(rows: Array, columns: Array, computed: Array) -> float:
    """Returns the largest error of `computed` as the product `rows @ columns`, in units of u·|A||B|.

    The true product is found with Python's integers. Entries must be of ordinary size, so that scaling by
    2²⁰⁰ makes them whole.
    """
    if not np.isfinite(computed).all():
        return math.nan

    def scaled_parts(x: Array, bits: int) -> Array:
        """Returns the real and imaginary parts of x·2^bits, as Python integers."""
        return np.frompyfunc(int, 1, 1)(np.ldexp([x.real, x.imag], bits))

    a_real, a_imag = scaled_parts(rows, 200)
    b_real, b_imag = scaled_parts(columns, 200)
    c_real, c_imag = scaled_parts(computed, 400)
    real_errors = a_real @ b_real - a_imag @ b_imag - c_real
    imag_errors = a_real @ b_imag + a_imag @ b_real - c_imag
    errors = np.hypot(real_errors.astype(float), imag_errors.astype(float))
    return float(np.max(np.ldexp(errors, 53 - 400) / (abs(rows) @ abs(columns))))
