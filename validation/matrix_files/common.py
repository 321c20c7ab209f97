"""What the readers of all formats share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

StoredMatrix: TypeAlias = np.ndarray | scipy.sparse.coo_array


class MatrixFileError(Exception):
    """Says what is wrong with a file, in words that follow the file's name."""


def only_name(names: Sequence[str]) -> str:
    """Returns the name of a file's one variable, and refuses a file that has none or several."""
    if not names:
        raise MatrixFileError("holds no matrix")
    if len(names) > 1:
        listed = ", ".join(map(repr, names))
        raise MatrixFileError(f"holds {len(names)} variables ({listed}); save each factor in its own file")
    return names[0]


def dense_zeros(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> np.ndarray:
    """Allocates the dense form of a matrix. No page is written, so the answer is quick at any size."""
    try:
        return np.zeros(shape, dtype)
    except (MemoryError, ValueError):  # NumPy raises ValueError if the count of bytes overflows.
        size = f"{shape[0] * shape[1] * dtype.itemsize / 2**30:,.0f} GiB"
        raise MatrixFileError(
            f"has shape {shape}, whose dense form ({size}) does not fit in memory"
        ) from None


def checked_coordinates(matrix: scipy.sparse.sparray) -> scipy.sparse.coo_array:
    """Returns a sparse matrix as coordinates, or raises ValueError if its indices are damaged.

    SciPy's readers do not check the indices of compressed formats, and its conversions trust them.
    """
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
        if (np.diff(matrix.indptr) < 0).any():  # SciPy skips this check if the last pointer is zero.
            raise ValueError("the index pointers decrease")
    return scipy.sparse.coo_array(matrix)
