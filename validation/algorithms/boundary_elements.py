"""Sound scattered by a sphere: the unknowns of one hemisphere are eliminated from the other's equations."""

from __future__ import annotations

import cmath
import math
from typing import Any

from validation.algorithms.geometry import squared_distances
from validation.device import Array, Matmul

ELEMENTS_PER_WAVELENGTH = 8
GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def single_layer(xp: Any, rng: Any, count: int) -> Array:
    """e^(ikr)/4πr between elements of equal area, on a jittered spiral from pole to pole."""
    area, element = 4 * math.pi / count, xp.arange(count)
    spacing = math.sqrt(area)
    wavenumber = 2 * math.pi / (ELEMENTS_PER_WAVELENGTH * spacing)
    height = 1 - (2 * element + 1) / count
    radius = xp.sqrt(1 - height**2)
    angle = GOLDEN_ANGLE * element + 0.2 * spacing * (rng.random(count) - 0.5)
    centres = xp.stack([radius * xp.cos(angle), radius * xp.sin(angle), height], axis=1)
    distance = xp.sqrt(squared_distances(centres, centres)) + xp.eye(count)
    matrix = xp.exp(1j * wavenumber * distance) / (count * distance)
    # An element acts on itself as a disc of its area, over which the singular kernel has an integral.
    xp.fill_diagonal(matrix, (cmath.exp(1j * wavenumber * math.sqrt(area / math.pi)) - 1) / (2j * wavenumber))
    return matrix


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array, Array, Array, Array]:
    """A⁻¹, B, C and D of the matrix [[A, B], [C, D]], with `size` elements to a hemisphere."""
    matrix, halves = single_layer(xp, rng, 2 * size), (slice(size), slice(size, None))
    a, b, c, d = (matrix[rows, columns].copy() for rows in halves for columns in halves)
    return xp.linalg.inv(a), b, c, d


def run(xp: Any, matmul: Matmul, a_inverse: Array, b: Array, c: Array, d: Array) -> Array:
    """The Schur complement D − C(A⁻¹B)."""
    return d - matmul(c, matmul(a_inverse, b))
