"""The propagator of a chain of spins, by a Taylor series for a short time and then repeated squaring."""

from __future__ import annotations

from typing import Any

from validation.device import Array, Matmul

TIME = 1.0
TAYLOR_ORDER = 8
SQUARINGS = 8


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array]:
    """The Ising Hamiltonian −ΣZᵢZᵢ₊₁ − ΣXᵢ − ΣhᵢZᵢ with random hᵢ, of the fewest spins with `size` states."""
    spins = max(1, (size - 1).bit_length())
    state = xp.arange(2**spins)
    z = 1.0 - 2 * ((state[:, None] >> xp.arange(spins)) & 1)
    fields = rng.random(spins) - 0.5
    hamiltonian = xp.diag(-(z[:, :-1] * z[:, 1:]).sum(axis=1) - (z * fields).sum(axis=1))
    for spin in range(spins):
        hamiltonian[state, state ^ (1 << spin)] = -1.0
    return (hamiltonian,)


def run(xp: Any, matmul: Matmul, hamiltonian: Array) -> Array:
    """e^(−iHt)."""
    term = exponent = hamiltonian * (-1j * TIME / 2**SQUARINGS)
    u = xp.eye(len(hamiltonian)) + term
    for order in range(2, TAYLOR_ORDER + 1):
        term = matmul(term, exponent) / order
        u += term
    for _ in range(SQUARINGS):
        u = matmul(u, u)
    return u
