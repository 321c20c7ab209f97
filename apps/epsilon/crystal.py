"""Silicon's lattice, its plane waves and its k-points."""

import itertools
import math

import numpy as np

LATTICE_CONSTANT = 10.2612
CELL_VOLUME = LATTICE_CONSTANT**3 / 4
RECIPROCAL_UNIT = 2 * math.pi / LATTICE_CONSTANT
RECIPROCAL_BASIS = np.array([[-1, 1, 1], [1, -1, 1], [1, 1, -1]])  # rows, in RECIPROCAL_UNIT


def squared_length(vectors: np.ndarray) -> np.ndarray:
    return RECIPROCAL_UNIT**2 * ((vectors @ RECIPROCAL_BASIS) ** 2).sum(axis=-1)


def cube(reach: int) -> np.ndarray:
    """[x,y,z,3]: the G-vectors whose coordinates run from −reach to reach."""
    return np.moveaxis(np.indices((2 * reach + 1,) * 3), 0, -1) - reach


def sphere(centre: np.ndarray, cutoff: float) -> np.ndarray:
    """The G-vectors with |centre + G|² < cutoff, by rising length."""
    # A coordinate is a projection on a lattice vector, of length a/√2, divided by 2π.
    reach = math.ceil(math.sqrt(cutoff / 2) / RECIPROCAL_UNIT) + 1
    candidates = cube(reach).reshape(-1, 3) - np.rint(centre).astype(int)
    lengths = squared_length(centre + candidates)
    return candidates[np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths < cutoff)]]


def k_points(divisions: int) -> np.ndarray:
    """The grid (i + ½)/divisions unfolded by the cube's 48 operations, distinct modulo the lattice."""
    # Counting in half steps keeps the comparison of points in integers.
    half_steps = 2 * divisions
    cartesian = np.array(list(itertools.product(range(1, half_steps, 2), repeat=3))) @ RECIPROCAL_BASIS
    images = np.concatenate(
        [
            cartesian[:, axes] * signs
            for axes in itertools.permutations(range(3))
            for signs in itertools.product((1, -1), repeat=3)
        ]
    )
    coordinates = np.rint(images @ np.linalg.inv(RECIPROCAL_BASIS)).astype(int)
    return np.unique(coordinates % half_steps, axis=0) / half_steps
