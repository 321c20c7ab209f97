"""A two-site step of time-evolving block decimation, on a spin chain at bond dimension 1024."""

import torch
from workload import Array, Workload, relative_error, worst

BOND, SCHMIDT_DECADES, TIME_STEP = 1024, 5, 0.1


def build(shrink: int) -> Workload:
    bond = max(8, BOND // shrink)
    schmidt = torch.logspace(0, -SCHMIDT_DECADES, bond)
    left, right = torch.randn(2, bond, 2, bond, dtype=torch.complex128)
    # The Heisenberg coupling swaps the two spins, up to a constant.
    identity = torch.eye(4, dtype=torch.complex128)
    angle = torch.tensor(TIME_STEP)
    gate = (angle.cos() * identity - 1j * angle.sin() * identity[[0, 2, 1, 3]]).reshape(2, 2, 2, 2)

    def step() -> tuple[Array, ...]:
        pair = torch.tensordot(schmidt[:, None, None] * left * schmidt, right * schmidt, 1)
        theta = torch.einsum("stuv,auvb->astb", gate, pair).reshape(2 * bond, 2 * bond)
        u, values, vh = torch.linalg.svd(theta, full_matrices=False)
        kept = values[:bond] / values[:bond].norm()
        return theta, u, values, vh, kept

    def residual(result: tuple[Array, ...]) -> float:
        theta, u, values, vh, _ = result
        probe = torch.randn(2 * bond, dtype=torch.complex128)
        return worst(
            relative_error(u @ (values * (vh @ probe)), theta @ probe),
            relative_error(u.mH @ (u @ probe), probe),
            relative_error(vh @ (vh.mH @ probe), probe),
        )

    return Workload(step, residual, lambda result: result[-1][:: bond // 8])
