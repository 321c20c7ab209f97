"""McWeeny's purification: the density matrix of an insulator, with no diagonalisation."""

from __future__ import annotations

from typing import Any

from validation.algorithms.geometry import lattice, squared_distances
from validation.device import Array, Matmul

STEPS = 12
HOPPING_RANGE = 4
SITE_ENERGY = 3  # of alternating sign, as in rock salt, which opens a gap around zero


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array]:
    """A tight-binding Hamiltonian on `size` sites, slightly disordered."""
    sites = lattice(xp, size)
    distance = xp.sqrt(squared_distances(sites, sites))
    hopping = xp.where((distance > 0) & (distance <= HOPPING_RANGE), -xp.exp(3 * (1 - distance)), 0.0)
    signs = 1 - 2 * (sites.sum(axis=1) % 2)
    return (hopping + xp.diag(SITE_ENERGY * signs + 0.4 * (rng.random(size) - 0.5)),)


def run(xp: Any, matmul: Matmul, hamiltonian: Array) -> Array:
    """The projector on the states of negative energy."""
    spectral_bound = xp.abs(hamiltonian).sum(axis=1).max()
    p = (xp.eye(len(hamiltonian)) - hamiltonian / spectral_bound) / 2
    for _ in range(STEPS):
        square = matmul(p, p)
        p = 3 * square - 2 * matmul(square, p)
    return p
