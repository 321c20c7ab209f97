"""Runs the chosen suites, printing each row and saving the results as they come."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import tables
from benchmarks.case import Case, Settings
from benchmarks.columns import tflops
from benchmarks.suites import SUITES
from validation import cublas
from validation.device import Device, NoGpuError
from validation.output import Row, write_json
from validation.worker import PATIENCE, GpuTask, Worker, on_gpu


def select(cases: Sequence[Case], only: Sequence[str]) -> list[Case]:
    """The cases whose name holds any of these strings, and those that they are compared with."""
    wanted = [case for case in cases if not only or any(text in case.name for text in only)]
    names = {case.name for case in wanted} | {case.beside for case in wanted}
    return [case for case in cases if case.name in names]


def run(chosen: Mapping[str, Sequence[Case]], settings: Settings, json_path: Path | None) -> list[Row]:
    worker = Worker(on_gpu, PATIENCE + 4 * settings.seconds)
    try:
        machine = worker.run(_describe)
        if "card" not in machine:
            raise NoGpuError(machine["failure"])
        print(tables.caption(machine, asdict(settings)), flush=True)
        rows: list[Row] = []
        for suite, cases in chosen.items():
            print(tables.head(suite), flush=True)
            for row in _run_suite(worker, suite, cases, settings):
                rows.append(row)
                print(tables.line(row), flush=True)
                if json_path:
                    write_json(json_path, {"machine": machine, "settings": asdict(settings), "rows": rows})
            print(tables.foot(suite, [row for row in rows if row["suite"] == suite]), end="", flush=True)
        return rows
    finally:
        worker.close()


def _run_suite(
    worker: Worker[GpuTask], suite: str, cases: Sequence[Case], settings: Settings
) -> Iterator[Row]:
    done: dict[str | None, Row] = {}
    for case in cases:
        start = time.perf_counter()
        row: Row = {"suite": suite, "name": case.name, "goal": case.goal}
        row |= worker.run(functools.partial(_measure, suite, case.name, settings))
        row["wall_seconds"] = time.perf_counter() - start
        if "seconds" in done.get(case.beside, ()):
            row["beside_tflops"] = tflops(done[case.beside])
        done[case.name] = row
        yield row


# The rest runs in the worker.


def _describe(device: Device) -> Iterator[Row]:
    yield {"card": device.name, "cupy": device.xp.__version__}
    yield {"cublas": cublas.version()}


def _measure(suite: str, name: str, settings: Settings, device: Device) -> Iterator[Row]:
    # Cases hold closures, which cannot be pickled, so the worker makes its own.
    return next(case for case in SUITES[suite].cases(settings) if case.name == name).measure(device)
