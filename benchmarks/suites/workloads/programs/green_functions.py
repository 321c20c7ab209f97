"""The local density of states of a disordered wire, by recursive Green's functions on blocks of 2025."""

import math

import torch
from workload import Array, Workload, relative_error, worst

SIDE, SLICES = 45, 16
ENERGY, LEAD_BROADENING = 0.5 + 0.01j, 0.5j


def build(shrink: int) -> Workload:
    side = max(2, round(SIDE / math.sqrt(shrink)))
    sites = torch.arange(side**2)
    x, y = (sites // side).double(), (sites % side).double()
    squared_distance = (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2
    # Hopping falls off exponentially, within a slice and from one slice to the next.
    within = -torch.exp(2 - 2 * squared_distance.sqrt()).fill_diagonal_(0)
    hopping = -torch.exp(2 - 2 * (squared_distance + 1).sqrt()).to(torch.complex128)
    onsite = ENERGY - (torch.rand(SLICES, side**2) - 0.5)
    onsite[[0, -1]] += LEAD_BROADENING
    blocks = [torch.diag(energies) - within for energies in onsite]

    def step() -> tuple[list[Array], Array, Array]:
        left_connected = [torch.linalg.inv(blocks[0])]
        for block in blocks[1:]:
            left_connected.append(torch.linalg.inv(block - hopping @ left_connected[-1] @ hopping))
        full = left_connected[-1]
        densities = [-full.diagonal().imag.sum()]
        for part in left_connected[-2::-1]:
            full = part + part @ hopping @ full @ hopping @ part
            densities.append(-full.diagonal().imag.sum())
        return left_connected, full, torch.stack(densities) / math.pi

    def residual(result: tuple[list[Array], Array, Array]) -> float:
        """Solves for a source in the first slice, and puts the solution back into the wire's equations."""
        left_connected, first_block, _ = result
        sources = torch.zeros(SLICES, side**2, dtype=torch.complex128)
        sources[0] = torch.randn(side**2, dtype=torch.complex128)
        wave = torch.zeros(SLICES + 2, side**2, dtype=torch.complex128)  # Its first and last rows stay zero.
        for i, part in enumerate(left_connected):
            wave[i + 1] = part @ (sources[i] + hopping @ wave[i])
        for i in reversed(range(SLICES)):
            wave[i + 1] += left_connected[i] @ (hopping @ wave[i + 2])
        found = [block @ wave[i + 1] - hopping @ (wave[i] + wave[i + 2]) for i, block in enumerate(blocks)]
        return worst(
            relative_error(torch.stack(found), sources), relative_error(first_block @ sources[0], wave[1])
        )

    return Workload(step, residual, lambda result: result[2])
