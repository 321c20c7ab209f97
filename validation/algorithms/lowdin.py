"""Löwdin's orthogonalisation of a basis of Gaussians, by coupled Newton–Schulz steps."""

from __future__ import annotations

from typing import Any

from validation.algorithms.geometry import jittered_lattice, squared_distances
from validation.device import Array, Matmul

STEPS = 10


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array]:
    """The overlaps of `size` Gaussians. Nothing is cut off, so they decay until they underflow."""
    centres = jittered_lattice(xp, rng, size)
    return (xp.exp(-1.5 * squared_distances(centres, centres)),)


def run(xp: Any, matmul: Matmul, overlap: Array) -> Array:
    """S^(−½). Y tends to the square root of the scaled S, and Z to its inverse."""
    spectral_bound = overlap.sum(axis=1).max()
    y, z = overlap / spectral_bound, xp.eye(len(overlap))
    three_halves = 1.5 * z
    for _ in range(STEPS):
        step = three_halves - 0.5 * matmul(z, y)
        y, z = matmul(y, step), matmul(step, z)
    return z / xp.sqrt(spectral_bound)
