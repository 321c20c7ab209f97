"""The matrix elements between valence and conduction states."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from apps.common.device import Array, namespace
from apps.common.errors import AppError
from apps.epsilon.bands import OCCUPIED_BANDS, Bands, cube_offsets, solve_bands
from apps.epsilon.crystal import k_points, sphere, squared_length

SMALL_Q = 0.01  # a q with no larger coordinate stands for the limit q → 0, and takes the G-vectors of q = 0
SMALLEST_Q = 1e-7  # ⟨c,k|v,k+q⟩ is of order q, and below this mostly rounding error


@dataclass(frozen=True)
class Model:
    cutoff: float = 7.0  # on |q+G|², for the dielectric matrix
    wavefunction_cutoff: float = 11.0  # on |k+G|²
    bands: int = 18
    k_grid: int = 2


@dataclass(frozen=True)
class Transitions:
    """m[(k,v,c), G] = ⟨c,k| exp(−i(q+G)·r) |v,k+q⟩ / √(E_c(k) − E_v(k+q)), in Fortran order."""

    q: np.ndarray
    g_vectors: np.ndarray  # [G,3]
    k_count: int
    m: Array

    @property
    def head(self) -> int:
        """The position of G = 0."""
        return int(np.flatnonzero(~self.g_vectors.any(axis=1))[0])


def build_transitions(q: np.ndarray, model: Model, xp: Any) -> Transitions:
    _check(q, model)
    g_vectors = sphere(np.zeros(3) if abs(q).max() <= SMALL_Q else q, model.cutoff)
    points = k_points(model.k_grid)
    m = xp.empty((len(g_vectors), len(points), OCCUPIED_BANDS, model.bands - OCCUPIED_BANDS), dtype=complex)
    for index, k in enumerate(points):
        at_k = solve_bands(k, model.wavefunction_cutoff, model.bands, xp)
        valence = solve_bands(k + q, model.wavefunction_cutoff, OCCUPIED_BANDS, xp)
        gaps = at_k.energies[OCCUPIED_BANDS:] - valence.energies[:, None]
        if float(gaps.min()) <= 0:
            raise AppError("the model has no band gap with so few plane waves: raise --wavefunction-cutoff")
        m[:, index] = _plane_wave_elements(at_k, valence, g_vectors).transpose(1, 0, 2) / xp.sqrt(gaps)
    return Transitions(q, g_vectors, len(points), m.reshape(len(g_vectors), -1).T)


def _check(q: np.ndarray, model: Model) -> None:
    if not np.isfinite(q).all():
        raise AppError("the coordinates of q must be finite")
    if abs(q - np.rint(q)).max() < SMALLEST_Q:
        raise AppError(
            "8π/|q+G|² diverges where q is zero or a lattice vector: for the limit, use --q 0 0 0.001"
        )
    if squared_length(q) >= model.cutoff:
        raise AppError(f"|q|² is {squared_length(q):.3g} Ry, so G = 0 lies outside --cutoff {model.cutoff:g}")
    if model.bands <= OCCUPIED_BANDS:
        raise AppError(f"--bands must be more than the {OCCUPIED_BANDS} that are occupied")


def _plane_wave_elements(at_k: Bands, valence: Bands, g_vectors: np.ndarray) -> Array:
    """[v,G,c] = Σ conj(conduction[G′,c]) valence[G′+G,v]."""
    xp = namespace(valence.coefficients)
    # The valence states are spread on a cube that holds every G′ + G, with zeros outside their sphere.
    reach = int(max(abs(at_k.plane_waves).max() + abs(g_vectors).max(), abs(valence.plane_waves).max()))
    spread = xp.zeros(((2 * reach + 1) ** 3, OCCUPIED_BANDS), dtype=complex)
    centre = len(spread) // 2

    def offsets(g: np.ndarray) -> Array:
        return xp.asarray(cube_offsets(g, reach))

    spread[centre + offsets(valence.plane_waves)] = valence.coefficients
    shifted = spread.T.take(centre + offsets(g_vectors)[:, None] + offsets(at_k.plane_waves), axis=1)
    # Not through ozaki: every setting is to sum the same matrix elements.
    elements = shifted.reshape(-1, len(at_k.plane_waves)) @ at_k.coefficients[:, OCCUPIED_BANDS:].conj()
    return elements.reshape(OCCUPIED_BANDS, len(g_vectors), -1)
