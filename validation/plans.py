"""The trials of a quick run and of a full one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from validation.contenders import line_up
from validation.device import Array, Device
from validation.families import FAMILIES, Draw, Family, Pair, spread_family
from validation.random_matrices import DTYPES, generator_for, spread
from validation.trial import Trial

FAMILY_BITS = (32, 55)
SWEPT_BITS = (8, 16, 24, 32, 40, 48, 55, 64, 80, 106)
TIMED_BITS = (24, 32, 40, 48, 55)


@dataclass(frozen=True)
class Size:
    m: int
    n: int
    k: int
    sample_side: int


@dataclass(frozen=True)
class Plan:
    families: Size  # off the tile grid on purpose
    timed: Size
    long_k: Size | None = None
    decomposition_order: int = 18  # Every entry of their residuals goes to mpmath, so this is small.


QUICK = Plan(Size(61, 52, 256, 14), timed=Size(192, 192, 192, 14))
QUICK_ON_GPU = Plan(QUICK.families, timed=Size(4096, 4096, 4096, 6))
FULL = Plan(
    Size(300, 270, 1024, 24),
    timed=Size(8192, 8192, 8192, 8),
    long_k=Size(132, 70, 16384, 7),
    decomposition_order=36,
)


def trials(plan: Plan, device: Device, seed: int) -> Iterator[Trial]:
    def drawn(group: str, kind: str, family: Family, size: Size, bit_counts: tuple[int, ...]) -> Trial:
        name = f"{kind} {family.name}" + ("" if group == "families" else f", {group}")
        operands = functools.partial(_draw, family, DTYPES[kind], size, seed)
        contenders = line_up(device, bit_counts)
        return Trial(name, group, operands, contenders, size.sample_side, family.phi, family.error_free)

    # First, while the other cores are idle, and because their references take longest.
    for kind, dtype in DTYPES.items():
        yield Trial(
            f"{kind} phi 0.5, speed",
            "speed",
            functools.partial(_draw_on_device, dtype, plan.timed),
            line_up(device, TIMED_BITS),
            plan.timed.sample_side,
            timing_seconds=0.1 if device.is_gpu else 0.01,
        )
    for kind in DTYPES:
        if plan.long_k:
            for phi in (0.5, 1.5, 2):
                yield drawn("long k", kind, spread_family(phi), plan.long_k, FAMILY_BITS)
        for phi in (0.5, 2):
            yield drawn("bits", kind, spread_family(phi), plan.families, SWEPT_BITS)
        for family in FAMILIES:
            if kind in family.kinds:
                yield drawn("families", kind, family, plan.families, FAMILY_BITS)


def _draw(family: Family, dtype: np.dtype[Any], size: Size, seed: int, device: Device) -> Pair:
    # Drawn on the host and seeded by name, so that a family gets the same matrices in any run.
    rng = generator_for(family.name, seed)
    return family.make(Draw(rng, dtype, size.m, size.n, size.k))


def _draw_on_device(dtype: np.dtype[Any], size: Size, device: Device) -> tuple[Array, Array]:
    a, b = (
        spread(device.rng, shape, 0.5, dtype, device.xp) for shape in ((size.m, size.k), (size.k, size.n))
    )
    return a, b
