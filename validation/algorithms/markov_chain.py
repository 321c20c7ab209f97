"""A random walk between near neighbours in the unit square, taken far ahead by repeated squaring."""

from __future__ import annotations

import math
from typing import Any

from validation.algorithms.geometry import squared_distances
from validation.device import Array, Matmul

SQUARINGS = 12
NEIGHBOURS = 16  # on average


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array]:
    """The probabilities of one step among `size` points. Nearer points are likelier, and a walk may stay."""
    points = rng.random((size, 2))
    squared_reach = NEIGHBOURS / (math.pi * size)
    relative = squared_distances(points, points) / squared_reach
    weights = xp.where(relative < 1, xp.exp(-relative), 0.0)
    return (weights / weights.sum(axis=1, keepdims=True),)


def run(xp: Any, matmul: Matmul, transitions: Array) -> Array:
    """The probabilities after 2¹² steps."""
    for _ in range(SQUARINGS):
        transitions = matmul(transitions, transitions)
    return transitions
