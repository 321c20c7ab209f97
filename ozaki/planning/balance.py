"""Balancing along k: column t of A times 2^d and row t of B times 2^−d leave every term of AB as it is."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

WORTH_MEASURING = 12  # bits by which the largest entries of A and B miss each other along k
WORTH_KEEPING = 2  # bits by which the product of two typical rows' norms must shrink
_EMPTY = -(2**20)


def shifts(columns: Iterable[NDArray[np.void]]) -> NDArray[np.int32] | None:
    """Each d, from the records of both factors' columns; None if their largest entries already meet."""
    left, right = (
        np.where(side["norm"] > 0, side["top"], _EMPTY).reshape(-1, side.shape[-1]).max(axis=0)
        for side in columns
    )
    used = (left > _EMPTY) & (right > _EMPTY)
    if not used.any() or left[used].max() + right[used].max() - (left + right)[used].max() < WORTH_MEASURING:
        return None
    if not used.all():
        # Where one side is all zeros, or hidden by an Inf or NaN, the other is brought to the usual level.
        usual = int(np.median((left + right)[used]))
        left, right = (np.where(own > _EMPTY, own, usual - x) for own, x in ((left, right), (right, left)))
    return np.trunc((right - left) / 2).astype(np.int32)


def is_worth_keeping(before: Iterable[NDArray[np.void]], after: Iterable[NDArray[np.void]]) -> bool:
    return sum(map(_log_norm, before)) - sum(map(_log_norm, after)) >= WORTH_KEEPING


def _log_norm(rows: NDArray[np.void]) -> float:
    """The mean exponent of the rows' norms."""
    total = np.sum(rows["top"] + np.frexp(rows["norm"])[1], dtype=np.int64)  # empty rows add nothing
    return int(total) / max(int(np.count_nonzero(rows["norm"])), 1)
