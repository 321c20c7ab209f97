"""Reads one matrix from a NumPy, MATLAB, Matrix Market or text file."""

from __future__ import annotations

import gzip
import io
import zlib
from pathlib import Path

import numpy as np

from validation.matrix_files.common import MatrixFileError, StoredMatrix, dense_zeros
from validation.matrix_files.matlab import read_mat
from validation.matrix_files.matrix_market import read_matrix_market
from validation.matrix_files.numpy_files import read_npy, read_npz
from validation.matrix_files.text import read_text


def read_matrix(path: Path) -> np.ndarray:
    """Returns the file's matrix as a dense floating-point array, or raises MatrixFileError or OSError."""
    matrix = _read_stored(path)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise MatrixFileError(f"must hold a matrix with at least one entry, not shape {matrix.shape}")
    if matrix.dtype.kind in "biu":
        matrix = matrix.astype(np.float64)
    if matrix.dtype.char not in "fdFD":
        raise MatrixFileError(f"holds {matrix.dtype}; use float32, float64, complex64 or complex128")
    matrix = matrix.astype(matrix.dtype.newbyteorder("="), copy=False)
    if isinstance(matrix, np.ndarray):
        return matrix
    dense = dense_zeros(matrix.shape, matrix.dtype)
    np.add.at(dense, matrix.coords, matrix.data)  # SciPy's toarray(out=dense) would write every page.
    return dense


def _read_stored(path: Path) -> StoredMatrix:
    name = path.name.lower()
    if name.endswith(".mat"):
        return read_mat(path)
    with path.open("rb") as file:
        if name.endswith(".npz"):
            return read_npz(file)
        if name.endswith(".npy") or file.peek().startswith(np.lib.format.MAGIC_PREFIX):
            return read_npy(file)
        read = read_matrix_market if name.endswith((".mtx", ".mtx.gz")) else read_text
        content = gzip.GzipFile(fileobj=file) if name.endswith(".gz") else file
        try:
            with io.TextIOWrapper(content, encoding="utf-8-sig") as text:
                return read(text)
        except UnicodeDecodeError:
            raise MatrixFileError("is not UTF-8 text, and is not named .npy, .npz or .mat") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise MatrixFileError(f"is not a complete gzip file ({error})") from None
