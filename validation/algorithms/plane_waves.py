"""The products of one subspace iteration in a basis of plane waves."""

from __future__ import annotations

from typing import Any

from validation.device import Array, Matmul

WAVES_PER_BAND = 16
CUTOFF = 10  # the highest kinetic energy, in units of that over which a coefficient falls by e


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array, Array, Array]:
    """ψ of `size` bands, the kinetic energies that make up H, and a unitary U.

    U is random: the eigenvectors that a real code takes would cost more than the products.
    """

    def complex_normal(rows: int) -> Array:
        return rng.standard_normal((rows, 2 * size)).view(xp.complex128)

    waves = WAVES_PER_BAND * size
    energies = CUTOFF * (xp.arange(waves) / waves) ** (2 / 3)  # the waves fill a ball, from its centre
    envelope = xp.exp(-energies)
    psi = complex_normal(waves) * (envelope / xp.sqrt(2 * (envelope**2).sum()))[:, None]
    return psi, energies, xp.linalg.qr(complex_normal(size))[0]


def run(xp: Any, matmul: Matmul, psi: Array, energies: Array, rotation: Array) -> tuple[Array, Array, Array]:
    """ψᴴψ, ψᴴ(Hψ) and ψU."""
    adjoint = psi.conj().T
    return matmul(adjoint, psi), matmul(adjoint, energies[:, None] * psi), matmul(psi, rotation)
