"""What cuBLAS itself gets from the INT8 tensor cores: its FP64 emulation, and its plain INT8 product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.check import check
from benchmarks.job import Job
from benchmarks.suites.shapes import products
from validation.cublas import Cublas, EmulatingCublas
from validation.device import Device
from validation.output import Row
from validation.timing import sustained

INT8_SIZES = (4096, 8192, 16384)


def measure_emulation(build: Callable[[Device], Job], seconds: float, device: Device) -> Iterator[Row]:
    cublas = EmulatingCublas(device)
    job = build(device)
    emulated = functools.partial(cublas.matmul, *job.operands)
    native = job.native()
    # cuBLAS claims the accuracy of native FP64, so every entry is held to the BLAS's bound.
    yield check(job, emulated(), native, device, "entrywise", native_entries=native.size)
    yield {"flops": job.flops, "bits": cublas.bits_used() or "native"}
    yield {"native_seconds": sustained(job.native, device, seconds)}
    yield {"seconds": sustained(emulated, device, seconds)}


def measure_int8(size: int, seconds: float, device: Device) -> Iterator[Row]:
    # Random bytes, like residues: zeros would draw less power and run faster.
    a, b = ((device.rng.random((size, size)) * 256.0 - 128.0).astype(np.int8).T for _ in range(2))
    multiply = functools.partial(Cublas(device).int8_gemm, a, b)
    expected = device.to_host(a[:, -1]).astype(np.int64) @ device.to_host(b[:, 0]).astype(np.int64)
    if (computed := multiply()[-1, 0].item()) != expected:
        yield {"failure": f"the last row begins with {computed}, not {expected}"}
    yield {"int8_operations": 2 * size**3, "seconds": sustained(multiply, device, seconds)}


def cases(settings: Settings) -> list[Case]:
    return [
        Case(name, functools.partial(measure_emulation, build, settings.seconds))
        for name, build, _ in products(settings)
    ] + [
        Case(f"INT8 {size}", functools.partial(measure_int8, size, settings.seconds))
        for size in map(settings.size, INT8_SIZES)
    ]


SUITE = Suite(
    "cuBLAS's own FP64 emulation, choosing its bits, and its INT8 product",
    cases,
    columns.SPEED
    | {
        "bits": lambda row: str(row["bits"]),
        "INT8 TOPS": lambda row: f"{row['int8_operations'] / row['seconds'] / 1e12:.0f}",
    }
    | columns.ERROR,
)
