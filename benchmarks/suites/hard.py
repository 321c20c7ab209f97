"""What harder data and the other accuracies cost."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.job import USUAL_PHI, Job, matmul_job, random_array, random_matmul_job
from benchmarks.measure import against_native
from validation.device import Array, Device

SIZE = 8192
NEARLY_NATIVE = 1 / 1.15  # finding out that emulation cannot help may cost 15%


def one_hard_row(n: int, make_row: Callable[[Device], Array], device: Device) -> Job:
    job = random_matmul_job(device, "real", n, n, n)
    job.operands[0][n // 2] = make_row(device)  # the middle row is always among those checked
    return job


def banded(n: int, device: Device) -> Job:
    position = device.xp.arange(n)
    band = abs(position[:, None] - position) <= 32
    a, b = (random_array(device, (n, n), np.float64, phi=8) * band for _ in range(2))
    return matmul_job(device, a, b)


def normal(n: int, device: Device) -> Job:
    return matmul_job(device, device.rng.standard_normal((n, n)), device.rng.standard_normal((n, n)))


def cases(settings: Settings) -> list[Case]:
    n = settings.size(SIZE)
    case = functools.partial(against_native, settings=settings)

    def spread(phi: float, kind: str = "real") -> Callable[[Device], Job]:
        return functools.partial(random_matmul_job, kind=kind, m=n, n=n, k=n, phi=phi)

    hard_rows: dict[str, Callable[[Device], Array]] = {
        "Inf": lambda device: math.inf,
        "NaN": lambda device: math.nan,
        "wild range": lambda device: random_array(device, (n,), np.float64, phi=40),
    }
    return [
        case("clean", spread(USUAL_PHI)),
        *(
            case(f"one row of {name}", functools.partial(one_hard_row, n, make_row), beside="clean")
            for name, make_row in hard_rows.items()
        ),
        case("phi 1", spread(1), beside="clean"),
        case("phi 2", spread(2), goal=1, beside="clean"),
        case("phi 8", spread(8), goal=NEARLY_NATIVE),
        case("banded, phi 8", functools.partial(banded, n), goal=NEARLY_NATIVE),
        case("exact, normal data", functools.partial(normal, n), goal=0.7, accuracy="exact"),
        case("32 bits", spread(USUAL_PHI), goal=2.2, accuracy=32),
        case("normwise", spread(USUAL_PHI), accuracy="normwise"),
        case("ozaki1", spread(USUAL_PHI), method="ozaki1"),
        case("complex, phi 1", spread(1, "complex")),
        case("complex, phi 2", spread(2, "complex")),
    ]


SUITE = Suite(
    f"wide ranges, special values and the other accuracies, at {SIZE}",
    cases,
    columns.SPEED
    | columns.GOAL
    | {"time over clean": columns.extra_time, "native entries": lambda row: str(row["native_entries"])}
    | columns.PLAN
    | columns.TIME_BY_STAGE
    | columns.ERROR,
)
