"""Splits matrices into their symmetric and antisymmetric halves: the ladder's only pass between products."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from apps.common.device import Array, namespace

TILE, ROWS = 32, 4  # as in halves.cu
# Triangles are padded with zeros to a multiple of this, since cuBLAS is slower on an odd number of terms.
PADDING = 16


def split_halves(x: Array, p: np.ndarray, q: np.ndarray) -> Array:
    """Returns halves[±, n, c ≥ d] = x[p[n],c,q[n],d] ± x[p[n],d,q[n],c], padded with zeros."""
    xp = namespace(x)
    _, size, columns, _ = x.shape
    triangle = size * (size + 1) // 2
    length = triangle + -triangle % PADDING
    halves = xp.empty((2, len(p), length))
    halves[:, :, triangle:] = 0
    if xp is np:
        c, d = np.tril_indices(size)
        matrices = x[p, :, q]
        entries, mirrored = matrices[:, c, d], matrices[:, d, c]
        halves[:, :, :triangle] = entries + mirrored, entries - mirrored
        return halves

    starts = xp.asarray((p.astype(np.int64) * size * columns + q) * size)
    tiles = -(-size // TILE)
    arguments = (xp.ascontiguousarray(x), starts, *map(np.int64, (columns * size, size, length)), halves)
    _kernel(xp)((tiles, tiles, len(p)), (TILE, ROWS), arguments)
    return halves


@functools.cache
def _kernel(cupy: Any) -> Any:
    return cupy.RawKernel(Path(__file__).with_suffix(".cu").read_text("utf-8"), "split_halves")
