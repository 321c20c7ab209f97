"""Which entries of a product go to mpmath, which is far too slow for all of them."""

from __future__ import annotations

import itertools
import math
from typing import TypeAlias

import numpy as np

from validation.device import Array, Device

Index: TypeAlias = tuple[int, int]

WINDOW_SIDE = 512


class Sampler:
    """Picks a random grid of entries, for statistics, and each result's most suspect entries.

    It looks at the whole product if that fits the window, and otherwise at evenly spaced rows and columns.
    """

    def __init__(self, a: Array, b: Array, native: Array, side: int, device: Device) -> None:
        self._device = device
        self._row_step, self._column_step = (math.ceil(length / WINDOW_SIDE) for length in native.shape)
        self._a = device.to_host(a[:: self._row_step])
        self._b = device.to_host(b[:, :: self._column_step])
        self._native = self._window(native)
        # Rows and columns come from one shuffle, so that the grid meets the diagonal of a banded product.
        shuffled = np.random.default_rng(0).permutation(max(self._native.shape))
        rows, columns = (shuffled[shuffled < length][:side].tolist() for length in self._native.shape)
        self.grid = [self._index(i, j) for i, j in itertools.product(rows, columns)]
        a, b = abs(self._a), abs(self._b)
        self._error_scales = (a @ b, np.outer(a.max(axis=1), b.max(axis=0)))

    def entries(self, result: Array) -> dict[Index, complex]:
        """The values on the grid, and where `result` is furthest from native, entrywise and normwise."""
        window, native = self._window(result), self._native
        if window.dtype.kind == "c":
            alike = (window == native) | ~(np.isfinite(window) | np.isfinite(native))
        else:
            alike = (window == native) | (np.isnan(window) & np.isnan(native))
        indices = list(self.grid)
        for scale in self._error_scales:
            distance = np.where(alike, 0, abs(window - native) / scale)
            indices.append(self._index(*divmod(int(distance.argmax()), window.shape[1])))  # a NaN wins
        return {(i, j): window[i // self._row_step, j // self._column_step].item() for i, j in indices}

    def row(self, i: int) -> np.ndarray:
        return self._a[i // self._row_step]

    def column(self, j: int) -> np.ndarray:
        return self._b[:, j // self._column_step]

    def _window(self, result: Array) -> np.ndarray:
        return self._device.to_host(result[:: self._row_step, :: self._column_step])

    def _index(self, i: int, j: int) -> Index:
        return i * self._row_step, j * self._column_step
