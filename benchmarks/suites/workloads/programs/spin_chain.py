"""The propagator of a Heisenberg chain of 12 spins in a random field, by `matrix_exp`."""

import torch
from workload import Array, Workload, relative_error

SPINS, DISORDER, TIME = 12, 2.0, 1.0
SUBSTEPS, TAYLOR_TERMS = 16, 20  # The check evolves one state with these.


def build(shrink: int) -> Workload:
    spins = max(2, SPINS + 1 - shrink.bit_length())
    states = torch.arange(2**spins)
    z = ((states[:, None] >> torch.arange(spins)) & 1) - 0.5
    fields = DISORDER * (2 * torch.rand(spins) - 1)
    hamiltonian = torch.diag((z[:, :-1] * z[:, 1:]).sum(1) + (z * fields).sum(1))
    for site in range(spins - 1):
        opposed = states[z[:, site] != z[:, site + 1]]
        hamiltonian[opposed, opposed ^ (3 << site)] = 0.5
    exponent = -1j * TIME * hamiltonian

    def residual(propagator: Array) -> float:
        state = evolved = torch.randn(len(states), dtype=torch.complex128)
        for _ in range(SUBSTEPS):
            term = evolved
            for power in range(1, TAYLOR_TERMS):
                term = exponent @ term / (SUBSTEPS * power)
                evolved = evolved + term
        return relative_error(propagator @ state, evolved)

    return Workload(
        lambda: torch.linalg.matrix_exp(exponent),
        residual,
        lambda propagator: torch.view_as_real(propagator.diagonal()[:8]),
    )
