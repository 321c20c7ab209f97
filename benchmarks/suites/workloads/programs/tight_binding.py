"""One self-consistent step for a cubic lattice of 8000 sites, with a magnetic field and a Hubbard term."""

import math

import torch
from workload import Array, Workload, relative_error, worst

SIDE, REPULSION, TEMPERATURE, MIXING = 20, 2.0, 0.05, 0.3


def build(shrink: int) -> Workload:
    side = max(3, round(SIDE / shrink ** (1 / 3)))
    sites = torch.arange(side**3).reshape(side, side, side)
    hopping = torch.zeros(side**3, side**3, dtype=torch.complex128)
    flux_phase = torch.exp(2j * math.pi / side * (sites // side**2).double())
    for axis in range(3):
        hopping[sites, sites.roll(1, axis)] = -flux_phase if axis == 1 else -1
    hopping = hopping + hopping.mH
    disorder, charges = torch.rand(side**3) - 0.5, 0.4 + 0.2 * torch.rand(side**3)

    def step() -> tuple[Array, ...]:
        hamiltonian = hopping + torch.diag(disorder + REPULSION * (charges - 0.5))
        levels, orbitals = torch.linalg.eigh(hamiltonian)
        density = (orbitals * torch.sigmoid(-levels / TEMPERATURE)) @ orbitals.mH
        new_charges = charges + MIXING * (density.diagonal().real - charges)
        return hamiltonian, levels, orbitals, density, new_charges

    def residual(result: tuple[Array, ...]) -> float:
        hamiltonian, levels, orbitals, density, _ = result
        probe = torch.randn(side**3, dtype=torch.complex128)
        mixture = orbitals @ probe
        return worst(
            relative_error(orbitals.mH @ mixture, probe),
            relative_error(hamiltonian @ mixture, orbitals @ (levels * probe)),
            relative_error(density @ mixture, orbitals @ (torch.sigmoid(-levels / TEMPERATURE) * probe)),
        )

    return Workload(step, residual, lambda result: result[-1][:8])
