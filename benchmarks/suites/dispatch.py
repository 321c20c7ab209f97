"""Whether `method="auto"` picks the fastest way, over a sweep of random shapes."""

from __future__ import annotations

import functools
import math
import operator
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from benchmarks.case import Case, Column, Settings, Suite
from benchmarks.job import random_matmul_job
from benchmarks.measure import run_and_check, stage_seconds
from validation.device import Device
from validation.output import Row
from validation.timing import seconds_per_call

# The ranges of m, n, k and the batch. A square product takes its m for all three.
FAMILIES = {
    "square": ((192, 8192), (1, 1), (1, 1), (1, 1)),
    "skinny": ((2048, 32768), (16, 2048), (2048, 16384), (1, 1)),
    "short k": ((2048, 16384), (2048, 16384), (32, 2048), (1, 1)),
    "long k": ((128, 3072), (128, 3072), (8192, 131072), (1, 1)),
    "batched": ((96, 3072), (96, 3072), (96, 4096), (2, 128)),
}
SHAPES_PER_FAMILY = 22
MOST_FLOPS, MOST_BYTES = 1.2e12, 2**31  # keeps the sweep short; emulation wins clearly beyond these
METHODS = ("auto", "native", "ozaki2", "ozaki1")
RIVALS = ("cublas", "ozaki2", "ozaki1")
ROUNDS = 9
SLACK_FACTOR, SLACK_SECONDS = 1.05, 20e-6


@dataclass(frozen=True)
class Shape:
    kind: str
    m: int
    n: int
    k: int
    batch: int

    def __str__(self) -> str:
        stack = f"{self.batch} of " if self.batch > 1 else ""
        return f"{stack}{self.kind} {self.m}×{self.n}×{self.k}"

    def is_affordable(self) -> bool:
        parts = 2 if self.kind == "complex" else 1
        flops = 2 * parts**2 * self.batch * self.m * self.n * self.k
        entries = self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)
        return flops <= MOST_FLOPS and 8 * parts * entries <= MOST_BYTES


def draw_shapes(family: str, rng: np.random.Generator) -> list[Shape]:
    """Log-uniform sizes, real and complex by turns; every other pair is on a grid of 64."""
    shapes: list[Shape] = []
    while len(shapes) < SHAPES_PER_FAMILY:
        m, n, k, batch = (round(math.exp(rng.uniform(*np.log(span)))) for span in FAMILIES[family])
        if family == "square":
            n = k = m
        elif rng.random() < 0.5:
            m, n = n, m
        if len(shapes) % 4 < 2:
            m, n, k = (64 * math.ceil(size / 64) for size in (m, n, k))
        shape = Shape("complex" if len(shapes) % 2 else "real", m, n, k, batch)
        if shape.is_affordable() and shape not in shapes:
            shapes.append(shape)
    return shapes


def measure(shape: Shape, settings: Settings, device: Device) -> Iterator[Row]:
    job = random_matmul_job(device, **asdict(shape))
    native = job.native()
    calls: dict[str, Callable[[], object]] = {"cublas": job.native}
    outcomes: Row = {}
    yield {**asdict(shape), "flops": job.flops}
    for method in METHODS:
        call = functools.partial(job.ours, method=method)
        try:
            outcome = outcomes[method] = run_and_check(job, native, device, method=method)
            if method in RIVALS:
                outcome["stages"] = stage_seconds(call, device)
            calls[method] = call
        except Exception as error:  # the other methods can still be timed
            outcome = {"failure": repr(error)}
        if "failure" in outcome:
            yield {"failure": f"{method}: {outcome['failure']}"}
    yield {"methods": outcomes}
    if "auto" not in calls:
        return
    rounds = time_in_turns(calls, device, settings.seconds / 70)
    yield {"rounds": rounds, "times": typical_times(rounds)}


def time_in_turns(
    calls: dict[str, Callable[[], object]], device: Device, turn_seconds: float
) -> dict[str, list[float]]:
    """Seconds per call in each round. A call inherits the card's clock from the last, so the order varies."""
    once = {name: seconds_per_call(call, device) for name, call in calls.items()}
    hopeless = 2 * min(once.values()) + 200e-6
    rounds: dict[str, list[float]] = {name: [] for name in calls if name == "auto" or once[name] < hopeless}
    shuffler = random.Random(0)
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(rounds), len(rounds)):
            rounds[name].append(seconds_per_call(calls[name], device, math.ceil(turn_seconds / once[name])))
    return {name: rounds.get(name, [once[name]]) for name in calls}


def typical_times(rounds: dict[str, list[float]]) -> dict[str, float]:
    """Each is compared with auto round by round, so that a step in the clock between rounds cancels."""
    auto = rounds["auto"]
    return {
        name: statistics.median(auto) * statistics.median(map(operator.truediv, times, auto))
        for name, times in rounds.items()
    }


def fastest_rival(row: Row) -> str:
    return min((name for name in RIVALS if name in row["times"]), key=row["times"].get)


def loss(row: Row) -> float:
    return row["times"]["auto"] / row["times"][fastest_rival(row)] - 1


def is_close_enough(row: Row) -> bool:
    best = row["times"][fastest_rival(row)]
    return row["times"]["auto"] <= max(best * SLACK_FACTOR, best + SLACK_SECONDS)


def summary(rows: Sequence[Row]) -> str:
    timed = [row for row in rows if "auto" in row.get("times", ())]
    slow = [row for row in timed if not is_close_enough(row)]
    text = (
        f"auto is within {SLACK_FACTOR - 1:.0%} or {SLACK_SECONDS * 1e6:.0f} µs of the fastest "
        f"on {len(timed) - len(slow)} of {len(timed)} shapes."
    )
    if slow:
        worst = max(slow, key=loss)
        misjudged = sum(
            row["methods"]["auto"]["method"] != fastest_rival(row).replace("cublas", "native") for row in slow
        )
        text += (
            f" On {misjudged} of the others it chose a slower method."
            f" The worst is {worst['name']}, at {loss(worst):+.0%}."
        )
    return text


def cases(settings: Settings) -> list[Case]:
    rng = np.random.default_rng(settings.seed)
    found = {}
    for family in FAMILIES:
        for full in draw_shapes(family, rng):
            m, n, k = map(settings.size, (full.m, full.n, full.k))
            shape = Shape(full.kind, m, n, k, full.batch)
            found[f"{family}: {shape}"] = functools.partial(measure, shape, settings)
    return [Case(name, run) for name, run in found.items()]


def _microseconds(name: str) -> Column:
    return lambda row: f"{row['times'][name] * 1e6:.0f}"


SUITE = Suite(
    'method="auto" against the fastest of native cuBLAS and the two schemes',
    cases,
    {f"{name} µs": _microseconds(name) for name in (*RIVALS, "auto")}
    | {
        "chose": lambda row: row["methods"]["auto"]["method"],
        "over the fastest": lambda row: f"{loss(row):+.0%}" + ("" if is_close_enough(row) else " slow"),
    },
    summary,
)
