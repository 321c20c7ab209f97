"""Notices when cuSOLVER's reflectors have gone wrong, and gives a matrix on which they cannot.

Unlike LAPACK, cuSOLVER does not rescale a column whose squares underflow. Its reflector is then far from
unitary, and so are the vectors of its QR and `eigh`. That happens with strongly graded rows, and after a few
steps on a matrix of equal entries. Noise in the last bits keeps every column far from underflow.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST
from ozaki.core.layout import DType
from ozaki.core.matrix import Matrix
from ozaki.linalg import algebra
from ozaki.linalg.decomposition import BOUND
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.task import LEAST_FORCED


def _allowance(a: Matrix, dtype: DType) -> float:
    """Returns c·n·u for a library that computes in this type."""
    return BOUND * max(a.rows, a.columns, LEAST_FORCED) * float(np.finfo(dtype).eps) / 2


def least_safe(dtype: DType) -> float:
    """Returns the norm of a column from which none of its squares that matter can underflow."""
    return Moderate.of(dtype, 2).bounds.least


def has_unit_norms(vectors: Matrix, dtype: DType) -> bool:
    """Returns whether singular vectors or eigenvectors have the Frobenius norm of orthonormal ones."""
    excess = algebra.frobenius(vectors) ** 2 - min(vectors.rows, vectors.columns)
    return abs(excess) <= _allowance(vectors, dtype)


def keeps_norm(a: Matrix, values: NDArray) -> bool:
    """Returns whether singular values or eigenvalues have the whole matrix's Frobenius norm."""
    squares = values.astype(float) ** 2
    error = squares.sum() - algebra.frobenius(a) ** 2
    return abs(error) <= 2 * _allowance(a, a.backend.dtype) * squares.max()


def keeps_trace(a: Matrix, values: NDArray) -> bool:
    """Returns whether eigenvalues have the matrix's trace."""
    error = values.sum(dtype=float) - algebra.diagonal(a).real.sum(dtype=float)
    return abs(error) <= _allowance(a, a.backend.dtype) * abs(values).max()


def with_noise(a: Matrix, dtype: DType, hermitian: bool = False) -> Matrix:
    """Returns a copy with noise of the size of a typical entry's last bit in a type."""
    size = float(np.finfo(dtype).eps) * algebra.frobenius(a) / math.sqrt(a.rows * a.columns)
    return algebra.weighted_sum((1, a), noise=2 * size, hermitian=hermitian)


def with_noise_by_column(a: Matrix) -> Matrix:
    """Returns a copy with noise that is as small beside each column as `with_noise`'s is beside the whole."""
    backend = a.backend
    with backend.context.operations():
        sizes = HOST.readable(backend.column_sums(a)) / a.rows
    noise = algebra.combine(backend.empty(a.rows, a.columns), noise=2 * float(np.finfo(backend.dtype).eps))
    return algebra.combine(noise, (0, noise), (1, a), column_weights=sizes)
