"""Balancing along k, which helps where one factor's entries are large just where the other's are small.

Multiplying column t of A by 2^d and row t of B by 2^−d leaves every term of AB as it is, but can shrink the
norms on which the error bound depends. The exponent d is the column's *shift*.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ozaki.planning.rows import RowRecords

# Balancing is tried if the largest possible term is this many bits below the product of the largest entries.
LEAST_MISMATCH_BITS = 12
# It is kept if it shrinks the product of two typical rows' norms by this many bits.
LEAST_GAIN_BITS = 2
# This stands for the exponent of a column that is all zeros, or holds an Inf or NaN.
_EMPTY = -(2**20)


def shifts(columns: Iterable[RowRecords]) -> NDArray[np.int32] | None:
    """Returns the shift d of each column along k, or None if the factors are balanced well enough already.

    `columns` holds the records of the left factor's columns, and then those of the right factor's.
    """
    left, right = (_top_exponents(side) for side in columns)
    used = (left > _EMPTY) & (right > _EMPTY)
    if not used.any():
        return None
    terms = (left + right)[used]
    if left[used].max() + right[used].max() - terms.max() < LEAST_MISMATCH_BITS:
        return None
    if not used.all():
        # An empty column is given the exponent that would make its term one of the usual size.
        usual = int(np.median(terms))
        left, right = (
            np.where(left > _EMPTY, left, usual - right),
            np.where(right > _EMPTY, right, usual - left),
        )
    return np.trunc((right - left) / 2).astype(np.int32)


def _top_exponents(columns: RowRecords) -> NDArray[np.int32]:
    """Returns the exponent of the largest entry in each column, over all the matrices of a factor."""
    return np.where(columns["norm"] > 0, columns["top"], _EMPTY).reshape(-1, columns.shape[-1]).max(axis=0)


def is_worth_keeping(before: Iterable[RowRecords], after: Iterable[RowRecords]) -> bool:
    """Returns whether balancing has shrunk the rows' norms enough, from both factors' records of rows."""
    return sum(map(_mean_log_norm, before)) - sum(map(_mean_log_norm, after)) >= LEAST_GAIN_BITS


def _mean_log_norm(rows: RowRecords) -> float:
    """Returns the mean exponent of the norms of the finite, nonzero rows."""
    _, exponents = np.frexp(rows["norm"])
    total = np.sum(rows["top"] + exponents, dtype=np.int64)  # The other rows add zero.
    return int(total) / max(int(np.count_nonzero(rows["norm"])), 1)
