"""Reads MATLAB's binary files, versions 4 to 7."""

from __future__ import annotations

import multiprocessing
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
import scipy.io
import scipy.sparse

from validation.matrix_files.common import MatrixFileError, StoredMatrix, checked_coordinates, only_name

HDF5_MAJOR_VERSION = 2
NOT_MATRICES = {
    "cell": "cell array",
    "struct": "struct",
    "char": "text",
    "object": "object",
    "function": "function",
}


def read_mat(path: Path) -> StoredMatrix:
    """Reads the file in another process, because one damaged byte can make SciPy's reader segfault."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_read_in_this_process, path).result()
        except BrokenProcessPool:
            raise MatrixFileError("is damaged or too large: SciPy's MATLAB reader crashed on it") from None


def _read_in_this_process(path: Path) -> StoredMatrix:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", UserWarning)  # SciPy only warns that the data "may be corrupt".
        try:
            return _read_variable(file)
        except MatrixFileError:
            raise
        except Exception as error:  # A damaged file can raise any kind.
            raise MatrixFileError(
                f"is not a readable MATLAB file ({str(error) or type(error).__name__}); "
                "save a plain matrix with -v7, or name the file .txt if it is text"
            ) from None


def _read_variable(file: IO[bytes]) -> StoredMatrix:
    major_version, _ = scipy.io.matlab.matfile_version(file)
    if major_version == HDF5_MAJOR_VERSION:
        raise MatrixFileError("is a MATLAB v7.3 file, which SciPy cannot read; save it with -v7")
    try:
        listing = scipy.io.whosmat(file)
    except TypeError:  # SciPy cannot list an object, because it has no shape.
        raise MatrixFileError("is damaged, or holds a MATLAB object such as a table or a string") from None
    variables = [(name, kind) for name, _, kind in listing if name != "__function_workspace__"]
    name = only_name([name for name, _ in variables])
    matlab_class = dict(variables)[name]
    if matlab_class in NOT_MATRICES:
        raise MatrixFileError(f"holds the {NOT_MATRICES[matlab_class]} {name!r}; save a matrix by itself")

    matrix = scipy.io.loadmat(file)[name]
    if scipy.sparse.issparse(matrix):
        return checked_coordinates(matrix)
    # MATLAB may store whole numbers in a narrower type than their class, and SciPy returns that type.
    # Its option mat_dtype would restore the class, but it discards imaginary parts.
    if matlab_class == "single":
        return matrix.astype(np.complex64 if np.iscomplexobj(matrix) else np.float32, copy=False)
    if matrix.dtype == np.complex64 and major_version > 0:  # Version 4 lists every matrix as double.
        raise MatrixFileError(f"stores {name!r} in a way that SciPy rounds to single; save it with -v4")
    return np.asarray(matrix)
