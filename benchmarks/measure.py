"""Measures a job against its native call: what ran, its error, its time and the time of each stage."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import ozaki
from benchmarks.case import Case, Settings
from benchmarks.check import check
from benchmarks.job import Job
from validation.device import Array, Device
from validation.output import Row
from validation.timing import sustained


def against_native(
    name: str,
    build: Callable[[Device], Job],
    settings: Settings,
    goal: float | None = None,
    beside: str | None = None,
    **options: Any,
) -> Case:
    def measure(device: Device) -> Iterator[Row]:
        job = build(device)
        ours = functools.partial(job.ours, **options)
        yield {"flops": job.flops, "multiply_adds": job.multiply_adds, "options": options}
        outcome = run_and_check(job, job.native(), device, **options)
        yield outcome
        yield {"native_seconds": sustained(job.native, device, settings.seconds)}
        seconds = sustained(ours, device, settings.seconds)
        yield {"seconds": seconds}
        if outcome["method"] != "native" or outcome["int8_gemms"]:
            yield {"stages": stage_seconds(ours, device, min(20, 1 + int(settings.seconds / 10 / seconds)))}

    return Case(name, measure, goal, beside)


def run_and_check(job: Job, native: Array, device: Device, **options: Any) -> Row:
    with ozaki.record() as log:
        result = job.ours(**options)
    report = log[0]
    outcome = {
        "method": report.method,
        "int8_gemms": report.int8_gemms,
        "bits": report.bits,
        "native_entries": report.native_entries,
        "workspace": report.workspace,
        "reason": report.reason,
        "estimate": report.speedup,
    }
    if report.workspace > options.get("workspace", report.workspace):
        outcome["failure"] = f"used {report.workspace} bytes of workspace, over the cap"
    accuracy = options.get("accuracy", report.accuracy)
    return outcome | check(job, result, native, device, accuracy, report.native_entries)


def stage_seconds(call: Callable[[], object], device: Device, count: int = 1) -> dict[str, float]:
    """The mean time of each stage's kernels. Timing them slows the call, so it is a run of its own."""
    if not device.is_gpu:
        return {}
    from ozaki.cuda import cublas, driver

    cuda, timeline = device.xp.cuda, []

    def timed(start: Callable[..., None], stage_of: Callable[..., str]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            before = cuda.get_current_stream().record(cuda.Event())
            start(*arguments)
            timeline.append((stage_of(*arguments), before, cuda.get_current_stream().record(cuda.Event())))

        return run

    def kernel_stage(function: int, *_: int) -> str:
        kernel = driver.kernel_names[function]
        return "measure" if kernel in ("screen", "select_precision") else kernel.partition("_")[0]

    def cublas_stage(_site: Any, function: Any, *_: Any) -> str:
        return "multiply" if function.__name__.startswith("cublasGemm") else "native"

    with (
        mock.patch.object(driver, "launch_configured", timed(driver.launch_configured, kernel_stage)),
        mock.patch.object(cublas.CUBLAS, "invoke", timed(cublas.CUBLAS.invoke, cublas_stage)),
    ):
        for _ in range(count):
            call()
    device.synchronize()
    seconds: dict[str, float] = defaultdict(float)
    for stage, before, after in timeline:
        seconds[stage] += cuda.get_elapsed_time(before, after) / 1e3 / count
    return dict(seconds)
