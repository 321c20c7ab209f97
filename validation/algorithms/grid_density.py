"""The electron density on a molecular grid, and the matrix of its local exchange potential."""

from __future__ import annotations

import math
from typing import Any

from validation.algorithms.geometry import jittered_lattice, squared_distances
from validation.device import Array, Matmul

# In bohr.
BOND = 2.8
INNERMOST, OUTERMOST = 0.02, 8.0
MOST_DIFFUSE = 0.1  # the smallest exponent; each of an atom's others is 2.5 times the last

GAUSSIANS_PER_ATOM = 8
POINTS_PER_ATOM = 128


def atomic_grids(xp: Any, rng: Any, atoms: Array) -> tuple[Array, Array]:
    """Points and weights. Each atom has one point on each of its shells, and its share of the space there."""
    point = xp.arange(POINTS_PER_ATOM * len(atoms))
    log_step = math.log(OUTERMOST / INNERMOST) / POINTS_PER_ATOM
    radius = INNERMOST * xp.exp(log_step * (point % POINTS_PER_ATOM + 0.5))
    direction = rng.standard_normal((len(point), 3))
    offset = direction * (radius / xp.sqrt((direction**2).sum(axis=1)))[:, None]
    points = atoms[point // POINTS_PER_ATOM] + offset
    share = xp.exp(-2 * radius) / xp.exp(-2 * xp.sqrt(squared_distances(points, atoms))).sum(axis=1)
    return points, 4 * math.pi * radius**3 * log_step * share


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array, Array, Array]:
    """Φ, the values of `size` normalised Gaussians on the grid; the weights; and a density matrix D."""
    atoms = BOND * jittered_lattice(xp, rng, math.ceil(size / GAUSSIANS_PER_ATOM))
    points, weights = atomic_grids(xp, rng, atoms)
    gaussian = xp.arange(size)
    centres = atoms[gaussian // GAUSSIANS_PER_ATOM]
    exponents = MOST_DIFFUSE * 2.5 ** (gaussian % GAUSSIANS_PER_ATOM)
    values = (2 * exponents / math.pi) ** 0.75 * xp.exp(-exponents * squared_distances(points, centres))
    # One localised orbital for each atom, doubly occupied.
    envelopes = xp.exp(-xp.sqrt(squared_distances(centres, atoms)) / 2)
    orbitals = rng.standard_normal(envelopes.shape) * envelopes / math.sqrt(GAUSSIANS_PER_ATOM)
    return values, weights, 2 * orbitals @ orbitals.T


def run(xp: Any, matmul: Matmul, values: Array, weights: Array, density_matrix: Array) -> tuple[Array, Array]:
    """ρ from ΦD, and Φᵀ(wvΦ) for Slater's potential v = −∛(3ρ/π)."""
    density = (matmul(values, density_matrix) * values).sum(axis=1)
    potential = -xp.cbrt(3 / math.pi * density)
    return density, matmul(values.T, (weights * potential)[:, None] * values)
