"""Eleven whole programs that never import ozaki, run alone and under `ozaki run`, from empty caches."""

from __future__ import annotations

import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from validation.device import Device
from validation.output import Row

MAIN = Path(__file__).parent / "programs" / "main.py"
GOALS = {
    "tensor_network": 6,
    "tall_qr": 1.3,
    "gaussian_process": 1.4,
    "spin_chain": 1.7,
    "boundary_elements": 1.65,
    "davidson": 1.35,
    "green_functions": 1.35,
    "k_points": 0.98,
    "tight_binding": 0.99,
    "jax_gaussian_process": 1.2,
    "jax_product": 2.7,
}
PYTORCH = [name for name in GOALS if not name.startswith("jax_")]
TOGETHER = "the PyTorch programs in one process"
AGREEMENT = 1e-8  # The answers with and without ozaki may differ by this share of their largest number.
CACHE_VARIABLES = "OZAKI_CACHE_DIR", "CUPY_CACHE_DIR", "PYTORCH_KERNEL_CACHE_PATH"


def run_programs(
    names: Sequence[str],
    settings: Settings,
    device: Device,
    caches: Path,
    *ozaki_options: str,
    like: Sequence[Row] = (),
) -> list[Row]:
    """Runs programs in one new process, with its kernel caches in a folder.

    With any `ozaki_options`, that is under `ozaki run`. They repeat their steps `like` any given runs.
    """
    environment = dict(os.environ)
    for variable in CACHE_VARIABLES:
        (caches / variable).mkdir(parents=True, exist_ok=True)
        environment[variable] = str(caches / variable)
    launcher = [sys.executable, "-m", "ozaki", "run", *ozaki_options] if ozaki_options else []
    options = f"--device={device.kind}", f"--shrink={settings.shrink}", f"--seconds={settings.seconds}"
    steps = json.dumps({run["name"]: run["steps"] for run in like})
    command = [*launcher, sys.executable, str(MAIN), *options, f"--steps={steps}", *names]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, encoding="utf-8", env=environment)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def fault(alone: Row, ours: Row) -> str | None:
    """Returns what is wrong with a program's two results, if anything is."""
    for run, label in (alone, "without"), (ours, "with"):
        if not run["residual"] <= run["tolerance"]:
            return f"{run['name']} has a residual of {run['residual']:.3g} {label} ozaki"
    right, found = np.array(alone["answer"]), np.array(ours["answer"])
    if not abs(found - right).max() <= AGREEMENT * abs(right).max():
        return f"{ours['name']} answers {found}, but {right} without ozaki"
    return None


def verdicts(alone: Sequence[Row], ours: Sequence[Row], summary: Row) -> Row:
    """Returns what the run said that it saved, and the measured differences, with compiling set aside.

    That of the whole programs is for `saved_seconds`. That of their warm steps is for the forecast, which
    leaves out what happens only once.
    """
    pairs = list(zip(alone, ours, strict=True))
    whole = sum(before["whole_seconds"] - after["whole_seconds"] for before, after in pairs)
    warm = sum((before["steps"] + 1) * (before["seconds"] - after["seconds"]) for before, after in pairs)
    return {
        "saved": summary["saved_seconds"],
        "whole_difference": whole + summary["compile_seconds"],
        "warm_difference": warm,
    }


def measure(names: Sequence[str], settings: Settings, device: Device) -> Iterator[Row]:
    """Times the first steps from empty caches, and then runs the programs again on the filled ones.

    Only those later runs time the warm steps, since a first run compiles on other cores all the while.
    """

    def total(runs: list[Row], key: str) -> float:
        return sum(run[key] for run in runs)

    with tempfile.TemporaryDirectory() as folder:
        summary_file = Path(folder, "summary.json")
        run_alone = functools.partial(run_programs, names, settings, device, Path(folder, "alone"))
        run_with_ozaki = functools.partial(
            run_programs, names, settings, device, Path(folder, "ours"), f"--summary={summary_file}"
        )
        once = [{"name": name, "steps": 1} for name in names]
        yield {"native_first": total(run_alone(like=once), "first_seconds")}
        yield {"cold_first": total(run_with_ozaki(like=once), "first_seconds")}
        yield {"compile_seconds": json.loads(summary_file.read_bytes())["compile_seconds"]}

        alone = run_alone()
        ours = run_with_ozaki(like=alone)
        run_summary = json.loads(summary_file.read_bytes())
        yield {"native_seconds": total(alone, "seconds"), "seconds": total(ours, "seconds")}
        yield {"cached_first": total(ours, "first_seconds")}
        yield {"alone": alone, "ours": ours, "summary": run_summary}
        if faults := list(filter(None, map(fault, alone, ours))):
            yield {"failure": "; ".join(faults)}
        yield verdicts(alone, ours, run_summary)

        run_with_ozaki("--dry-run", like=alone)
        accuracy = os.environ.get("OZAKI_ACCURACY", "entrywise")
        yield {"forecast": json.loads(summary_file.read_bytes())["forecast"].get(accuracy, math.nan)}


def cases(settings: Settings) -> list[Case]:
    apart = [Case(name, functools.partial(measure, [name], settings), goal) for name, goal in GOALS.items()]
    return [*apart, Case(TOGETHER, functools.partial(measure, PYTORCH, settings))]


def summary(rows: Sequence[Row]) -> str:
    """Gives the mean speed-up. A program that ran in no process of its own counts with its shared run."""
    gains: dict[str, float] = {}
    lines = ["A first step includes making the program's data, but not importing its framework."]
    for row in rows:
        pairs = zip(row.get("alone", ()), row.get("ours", ()), strict=True)
        found = {alone["name"]: alone["seconds"] / ours["seconds"] for alone, ours in pairs}
        if len(found) > 1:
            lines.append(f"In one process: {', '.join(f'{n} {gain:.2f}×' for n, gain in found.items())}.")
        gains = found | gains
    if gains:
        mean = statistics.geometric_mean(gains.values())
        lines.append(f"The geometric mean of {len(gains)} of the {len(GOALS)} programs is {mean:.2f}×.")
    return "\n".join(lines)


SUITE = Suite(
    "whole programs in PyTorch and JAX under `ozaki run`, warm and from an empty kernel cache",
    cases,
    {
        "alone, s": lambda row: f"{row['native_seconds']:.3g}",
        "with ozaki, s": lambda row: f"{row['seconds']:.3g}",
        "speed-up": columns.SPEED["speed-up"],
        **columns.GOAL,
        "first step alone, s": lambda row: f"{row['native_first']:.3g}",
        "with an empty cache, s": lambda row: f"{row['cold_first']:.3g}",
        "of which compiling, s": lambda row: f"{row['compile_seconds']:.3g}",
        "with a filled cache, s": lambda row: f"{row['cached_first']:.3g}",
        "saved in all, s": lambda row: f"{row['whole_difference']:.3f}",
        "saved_seconds": lambda row: f"{row['saved']:.3f}",
        "saved by warm steps, s": lambda row: f"{row['warm_difference']:.3f}",
        "forecast, s": lambda row: f"{row['forecast']:.3f}",
        "residual": lambda row: f"{max(run['residual'] for run in row['ours']):.0e}",
    },
    summary,
)
