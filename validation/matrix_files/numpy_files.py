"""Reads what numpy.save, numpy.savez and scipy.sparse.save_npz write. Nothing is ever unpickled."""

from __future__ import annotations

import zipfile
from typing import IO

import numpy as np
import scipy.sparse

from validation.matrix_files.common import MatrixFileError, StoredMatrix, checked_coordinates, only_name

SPARSE_MEMBERS = {"format", "shape", "data"}


def read_npy(file: IO[bytes]) -> np.ndarray:
    try:
        matrix = np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError as error:
        raise MatrixFileError(f"has a header that asks for too much memory ({error})") from None
    except Exception as error:  # NumPy evaluates the header, and a damaged one can raise any kind.
        raise MatrixFileError(f"is not an array of numbers saved by numpy.save ({error})") from None
    if file.read(1):
        raise MatrixFileError("has more data after its first array; save each factor in its own file")
    return matrix


def read_npz(file: IO[bytes]) -> StoredMatrix:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if SPARSE_MEMBERS.issubset(names):
                file.seek(0)
                return checked_coordinates(scipy.sparse.load_npz(file))
            only_name(names)
            with archive.open(archive.namelist()[0]) as member:
                return read_npy(member)
    except (MatrixFileError, MemoryError):
        raise
    except Exception as error:  # Each layer of a damaged archive raises its own kinds.
        raise MatrixFileError(f"is damaged, or was not saved by numpy.savez ({error})") from None
