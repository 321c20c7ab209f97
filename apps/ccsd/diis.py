"""Pulay's direct inversion in the iterative subspace."""

from collections import deque

import numpy as np

from apps.common.device import Array


class Diis:
    """Mixes the latest iterates so that the same mixture of their errors is as short as it can be."""

    def __init__(self, depth: int = 8) -> None:
        self._history: deque[tuple[Array, Array]] = deque(maxlen=depth)
        self._overlaps = np.empty((0, 0))

    def copy(self) -> "Diis":
        """Returns a mixer with the same history, which shares its arrays but goes on independently."""
        other = Diis()
        other._history, other._overlaps = self._history.copy(), self._overlaps
        return other

    def extrapolate(self, iterate: Array, error: Array) -> Array:
        self._history.append((iterate, error))
        size = len(self._history)
        dropped = len(self._overlaps) + 1 - size
        overlaps = np.empty((size, size))
        overlaps[:-1, :-1] = self._overlaps[dropped:, dropped:]
        overlaps[-1] = overlaps[:, -1] = [float((error * other).sum()) for _, other in self._history]
        self._overlaps = overlaps

        # The weights sum to one. Mixing differences keeps large weights from amplifying rounding errors.
        mixture = iterate.copy()
        for weight, (earlier, _) in zip(_weights(overlaps)[:-1], self._history, strict=False):
            mixture += float(weight) * (earlier - iterate)
        return mixture


def _weights(overlaps: np.ndarray) -> np.ndarray:
    # The errors shrink by orders of magnitude. Unscaled, the newest would be lost as rounding noise.
    lengths = np.sqrt(overlaps.diagonal())
    scales = lengths.min() / lengths
    system = np.block([[overlaps / np.outer(lengths, lengths), scales[:, None]], [scales, 0.0]])
    constraint = np.eye(len(system))[-1]
    return scales * np.linalg.lstsq(system, constraint)[0][:-1]
