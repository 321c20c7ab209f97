"""Points in space, one to a row."""

from __future__ import annotations

import math
from typing import Any

from validation.device import Array


def lattice(xp: Any, count: int) -> Array:
    """The first sites of the smallest cube that holds so many, plane by plane, a unit apart."""
    side, site = math.ceil(math.cbrt(count - 0.5)), xp.arange(count)
    return xp.stack([site // side**2, site // side % side, site % side], axis=1).astype(xp.float64)


def jittered_lattice(xp: Any, rng: Any, count: int) -> Array:
    return lattice(xp, count) + 0.2 * (rng.random((count, 3)) - 0.5)


def squared_distances(x: Array, y: Array) -> Array:
    return sum((x[:, axis, None] - y[:, axis]) ** 2 for axis in range(x.shape[1]))
