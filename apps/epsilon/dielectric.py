"""The sum over transitions, and the dielectric matrix that follows from it."""

import numpy as np

import ozaki
from apps.common.device import Array, namespace
from apps.epsilon.crystal import CELL_VOLUME, squared_length
from apps.epsilon.transitions import Transitions


def polarizability(transitions: Transitions, routine: str = "zherk") -> Array:
    """χ = −4/(Nₖ Ω) · MᴴM. Only the upper triangle can be relied on."""
    m, weight = transitions.m, -4 / (transitions.k_count * CELL_VOLUME)
    if routine == "zherk":
        return ozaki.zherk(weight, m, trans=2)
    return ozaki.zgemm(weight, m, m, trans_a=2)


def dielectric_matrix(transitions: Transitions, chi: Array) -> Array:
    """ε[G,G′] = δ − 8π/|q+G|² · χ[G,G′], from the upper triangle of χ."""
    xp = namespace(chi)
    coulomb = xp.asarray(8 * np.pi / squared_length(transitions.q + transitions.g_vectors))
    return xp.eye(len(chi)) - coulomb[:, None] * (xp.triu(chi) + xp.triu(chi, 1).conj().T)


def heads(transitions: Transitions, epsilon: Array) -> tuple[float, float]:
    """ε₀₀ and (ε⁻¹)₀₀, which are real."""
    xp, head = namespace(epsilon), transitions.head
    unit = xp.zeros(len(epsilon), dtype=complex)
    unit[head] = 1
    return float(epsilon[head, head].real), float(xp.linalg.solve(epsilon, unit)[head].real)
