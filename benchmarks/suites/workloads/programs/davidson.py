"""One iteration of block Davidson, for 1024 bands on 43,500 plane waves."""

import torch
from workload import Array, Workload, relative_error, worst

PLANE_WAVES, BANDS, GRID = 43500, 1024, 64


def build(shrink: int) -> Workload:
    bands = max(2, BANDS // shrink)
    waves = PLANE_WAVES * bands // BANDS
    side = round(GRID * (bands / BANDS) ** (1 / 3))
    squares = torch.fft.fftfreq(side, 1 / side) ** 2
    on_grid = (squares[:, None, None] + squares[:, None] + squares).reshape(-1) / 2
    sphere = on_grid.argsort(stable=True)[:waves]
    kinetic, potential = on_grid[sphere], 4 * torch.randn(side, side, side)
    # Each row is a band, which starts near one of the lowest plane waves.
    noise = torch.randn(bands, waves, dtype=torch.complex128) / (1 + kinetic)
    start = torch.eye(bands, waves) + 0.1 * noise

    def apply_hamiltonian(block: Array) -> Array:
        boxes = torch.zeros(len(block), side**3, dtype=torch.complex128)
        boxes[:, sphere] = block
        in_space = torch.fft.ifftn(boxes.reshape(-1, side, side, side), dim=(1, 2, 3))
        in_space *= potential
        return kinetic * block + torch.fft.fftn(in_space, dim=(1, 2, 3)).reshape(len(block), -1)[:, sphere]

    def rayleigh_ritz(basis: Array, applied: Array) -> tuple[Array, Array, Array]:
        lower = torch.linalg.cholesky(basis.conj() @ basis.T)
        half = torch.linalg.solve_triangular(lower, basis.conj() @ applied.T, upper=False)
        energies, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(lower, half.mH, upper=False))
        rotation = torch.linalg.solve_triangular(lower.mH, vectors[:, :bands], upper=True).T
        return energies[:bands], rotation @ basis, rotation @ applied

    def step() -> tuple[Array, Array, Array]:
        energies, states, applied = rayleigh_ritz(start, apply_hamiltonian(start))
        corrections = (applied - energies[:, None] * states) / (1 + (kinetic - energies[:, None]).abs())
        corrections -= (corrections @ states.mH) @ states
        corrections /= torch.linalg.vector_norm(corrections, dim=1, keepdim=True)
        basis = torch.cat([states, corrections])
        return rayleigh_ritz(basis, torch.cat([applied, apply_hamiltonian(corrections)]))

    def residual(result: tuple[Array, Array, Array]) -> float:
        """Checks that the new states are orthonormal, and that the Hamiltonian is diagonal in them."""
        energies, states, _ = result
        probe = torch.randn(bands, dtype=torch.complex128)
        mixture = states.T @ probe
        return worst(
            relative_error(states.conj() @ mixture, probe),
            relative_error(states.conj() @ apply_hamiltonian(mixture[None])[0], energies * probe),
        )

    return Workload(step, residual, lambda result: result[0][-8:])
