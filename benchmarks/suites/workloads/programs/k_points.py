"""Orthonormalizes 400 bands on 4000 plane waves, at each of 64 k-points, by Cholesky of their overlaps."""

import torch
from workload import Array, Workload, relative_error

K_POINTS, PLANE_WAVES, BANDS = 64, 4000, 400


def build(shrink: int) -> Workload:
    points, bands = max(2, K_POINTS // shrink), max(4, BANDS // shrink)
    waves = PLANE_WAVES * bands // BANDS
    decay = 1 / (1 + torch.arange(waves) / bands)
    states = decay[:, None] * torch.randn(points, waves, bands, dtype=torch.complex128)

    def step() -> Array:
        lower = torch.linalg.cholesky(states.mH @ states)
        return torch.linalg.solve_triangular(lower.mH, states, upper=True, left=False)

    def residual(orthonormal: Array) -> float:
        probe = torch.randn(points, bands, 1, dtype=torch.complex128)
        return relative_error(orthonormal.mH @ (orthonormal @ probe), probe)

    return Workload(step, residual, lambda orthonormal: torch.view_as_real(orthonormal[:, 0, -1]))
