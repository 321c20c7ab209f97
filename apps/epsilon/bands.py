"""Band energies and wavefunctions of the pseudopotential model, which is that of BerkeleyGW's silicon test.

H(G,G′) = |k+G|² δ + V(|G−G′|²) · cos(2π Σ(G−G′)/8),    where Σ adds the three coordinates
V(x) = 0.53706 (x − 2.19104) / (2.05716 exp(0.48716 x) − 1),    V(0) = 0
"""

from typing import Any, NamedTuple

import numpy as np

from apps.common.device import Array
from apps.common.errors import AppError
from apps.epsilon.crystal import cube, sphere, squared_length

OCCUPIED_BANDS = 4
# The model defines its constants in single precision.
FORM_FACTOR = np.array([0.53706, 2.19104, 2.05716, 0.48716], dtype=np.float32).astype(float)
# About the bond centre everything is real. This origin, in lattice vectors, lies on no symmetry element,
# which makes the wavefunctions complex as they are in most crystals. ε₀₀ and (ε⁻¹)₀₀ do not depend on it.
ORIGIN = np.array([0.1372, 0.0519, 0.2903])


class Bands(NamedTuple):
    plane_waves: np.ndarray  # [G,3]
    energies: Array  # [band]
    coefficients: Array  # [G,band]


def potential(g: np.ndarray) -> np.ndarray:
    """V(|G|²) times the structure factor, about the bond centre."""
    strength, node, weight, decay = FORM_FACTOR
    x = squared_length(g)
    falloff = np.exp(-decay * x)  # the usual exp(+decay·x) overflows at large cutoffs
    form_factor = strength * (x - node) * falloff / (weight - falloff)
    return np.where(x == 0, 0.0, form_factor) * np.cos(2 * np.pi * g.sum(axis=-1) / 8)


def solve_bands(k: np.ndarray, cutoff: float, count: int, xp: Any) -> Bands:
    """The lowest `count` eigenstates of H[G,G′] = |k+G|² δ + V(G − G′), over |k+G|² < cutoff."""
    g = sphere(k, cutoff)
    if len(g) < count:
        raise AppError(
            f"a wavefunction cutoff of {cutoff:g} Ry gives {len(g)} plane waves, too few for {count} bands: "
            "raise --wavefunction-cutoff"
        )
    # V is tabulated on a cube, where the position of G − G′ is the difference of two positions.
    reach = int(np.ptp(g, axis=0).max())
    table, positions = xp.asarray(potential(cube(reach)).ravel()), xp.asarray(cube_offsets(g, reach))
    hamiltonian = table[len(table) // 2 + positions[:, None] - positions]
    hamiltonian += xp.diag(xp.asarray(squared_length(k + g)))
    energies, vectors = xp.linalg.eigh(hamiltonian)
    phases = xp.asarray(np.exp(2j * np.pi * (g @ ORIGIN)))
    return Bands(g, energies[:count], phases[:, None] * vectors[:, :count])


def cube_offsets(g: np.ndarray, reach: int) -> np.ndarray:
    """How far each G lies from the centre of the flattened `cube(reach)`."""
    side = 2 * reach + 1
    return g @ np.array([side**2, side, 1])
