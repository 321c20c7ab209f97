"""What a call costs besides its product: on tiny device arrays, and on NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.job import matmul_job, random_array
from benchmarks.measure import run_and_check
from validation.device import Device, cpu
from validation.output import Row
from validation.timing import sustained

TINY = 64  # so that the GPU keeps up with the host
HOST_SIZES = (64, 256, 1024, 1536, 2048, 4096)


def measure(size: int, on_host: bool, seconds: float, device: Device, **options: str) -> Iterator[Row]:
    a, b = (random_array(device, (size, size), float) for _ in range(2))
    where = cpu() if on_host else device
    job = matmul_job(where, *map(device.to_host, (a, b))) if on_host else matmul_job(where, a, b)
    yield run_and_check(job, job.native(), where, **options)
    yield {"native_seconds": sustained(job.native, where, seconds)}
    yield {"seconds": sustained(functools.partial(job.ours, **options), where, seconds)}


def cases(settings: Settings) -> list[Case]:
    def case(name: str, size: int, on_host: bool, **options: Any) -> Case:
        timing = functools.partial(measure, settings.size(size), on_host, settings.seconds, **options)
        return Case(f"{name} {size}", timing)

    on_device = [case("CuPy", TINY, False), case("CuPy, emulated,", TINY, False, method="ozaki2")]
    return on_device + [case("NumPy", size, True) for size in HOST_SIZES]


SUITE = Suite(
    "the host's time in a call, and NumPy operands against NumPy",
    cases,
    {
        "library's µs": lambda row: f"{row['native_seconds'] * 1e6:.0f}",
        "ozaki's µs": lambda row: f"{row['seconds'] * 1e6:.0f}",
        "speed-up": columns.SPEED["speed-up"],
        "method": columns.PLAN["method"],
    },
)
