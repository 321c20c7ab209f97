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
# Finding out that emulation cannot help may cost 3%; or 15%, if the sample misses the cause.
NEARLY_NATIVE, FOOLED = 1 / 1.03, 1 / 1.15


def one_hard_row(n: int, make_row: Callable[[Device], Array], device: Device) -> Job:
    job = random_matmul_job(device, "real", n, n, n)
    job.operands[0][n // 2] = make_row(device)  # the middle row is always among those checked
    return job


def masked(n: int, keep: Callable[[Array, Array], Array], phi: float, both: bool, device: Device) -> Job:
    """Zero where `keep(row, column)` is not, in the left factor or in both."""
    position = device.xp.arange(n)
    a, b = (random_array(device, (n, n), np.float64, phi) for _ in range(2))
    mask = keep(position[:, None], position)
    return matmul_job(device, a * mask, b * mask if both else b)


def sparse(n: int, density: float, device: Device) -> Job:
    a, b = (
        random_array(device, (n, n), np.float64) * (device.rng.random((n, n)) < density) for _ in range(2)
    )
    return matmul_job(device, a, b)


def unprovable_rows(n: int, kind: str, rows: slice, device: Device) -> Job:
    """Their one huge entry meets only zeros, and leaves the rest no bits."""
    job = random_matmul_job(device, kind, n, n, n)
    job.operands[0][rows, 0], job.operands[1][0] = 1e100, 0
    return job


def normal(n: int, device: Device) -> Job:
    return matmul_job(device, device.rng.standard_normal((n, n)), device.rng.standard_normal((n, n)))


def cases(settings: Settings) -> list[Case]:
    n = settings.size(SIZE)
    case = functools.partial(against_native, settings=settings)

    def spread(phi: float, kind: str = "real") -> Callable[[Device], Job]:
        return functools.partial(random_matmul_job, kind=kind, m=n, n=n, k=n, phi=phi)

    def structured(
        keep: Callable[[Array, Array], Array], phi: float = USUAL_PHI, both: bool = False
    ) -> Callable[[Device], Job]:
        return functools.partial(masked, n, keep, phi, both)

    def unprovable(kind: str, rows: slice) -> Callable[[Device], Job]:
        return functools.partial(unprovable_rows, n, kind, rows)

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
        case("phi 2", spread(2), goal=1.2, beside="clean"),
        *(case(f"phi {phi}", spread(phi), goal=NEARLY_NATIVE) for phi in (3, 4, 8)),
        case("sparse, 1%", functools.partial(sparse, n, 0.01), goal=NEARLY_NATIVE),
        case("banded, phi 8", structured(lambda i, j: abs(i - j) <= 32, 8, both=True), goal=NEARLY_NATIVE),
        case("triangular by dense", structured(lambda i, j: i <= j), goal=2.3),
        case("eight blocks by dense", structured(lambda i, j: 8 * i // n == 8 * j // n), goal=4),
        case("every 100th row unprovable", unprovable("real", slice(0, n, 100)), goal=FOOLED),
        case("complex, a quarter unprovable", unprovable("complex", slice(n // 4))),
        case("exact, normal data", functools.partial(normal, n), goal=0.7, accuracy="exact"),
        case("32 bits", spread(USUAL_PHI), goal=2.2, accuracy=32),
        case("normwise", spread(USUAL_PHI), accuracy="normwise"),
        case("ozaki1", spread(USUAL_PHI), method="ozaki1"),
        case("complex, phi 1", spread(1, "complex")),
        case("complex, phi 2", spread(2, "complex")),
    ]


SUITE = Suite(
    f"wide ranges, zeros, special values and the other accuracies, at {SIZE}",
    cases,
    columns.SPEED
    | columns.GOAL
    | {"time over clean": columns.extra_time, "native entries": lambda row: str(row["native_entries"])}
    | columns.PLAN
    | columns.TIME_BY_STAGE
    | columns.ERROR,
)
