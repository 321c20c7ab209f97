"""The headline: `matmul` at the default accuracy, on square, short and long products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.job import Job, random_matmul_job
from benchmarks.measure import against_native
from validation.device import Device

SHAPES = (
    (1024, 1024),
    (2048, 2048),
    (4096, 4096),
    (8192, 8192),
    (16384, 16384),
    (16384, 1024),
    (2048, 65536),
)
GOALS = {"real": (1, 1, 1.25, 1.6, 1.8, 1, 1.2), "complex": (1, 1.4, 2.5, 3.0, 3.3, 1.5, 2.3)}


def products(settings: Settings) -> Iterator[tuple[str, Callable[[Device], Job], float]]:
    for kind, goals in GOALS.items():
        for shape, goal in zip(SHAPES, goals, strict=True):
            n, k = map(settings.size, shape)
            name = f"{kind} {n}" if n == k else f"{kind} {n}, k = {k}"
            yield name, functools.partial(random_matmul_job, kind=kind, m=n, n=n, k=k), goal


def cases(settings: Settings) -> list[Case]:
    return [against_native(name, build, settings, goal) for name, build, goal in products(settings)]


SUITE = Suite(
    "real and complex products at the default accuracy",
    cases,
    columns.SPEED | columns.GOAL | columns.PLAN | columns.TIME_BY_STAGE | columns.ERROR,
)
