"""Reads Matrix Market files: the header with SciPy, and the numbers with NumPy.

scipy.io.mmread (1.14 to 1.18) is not safe for the numbers. It reads both 1,5 and 1D+02 as 1, fills a
truncated symmetric array with zeros, and segfaults if the file ends in a space or in mid-exponent.
"""

from __future__ import annotations

import io
from collections.abc import Iterable

import numpy as np
import scipy.io

from validation.matrix_files.common import MatrixFileError, dense_zeros
from validation.matrix_files.number_lines import Line, parse_numbers, respell

BANNER = "%%MatrixMarket"
VALUES_PER_ENTRY = {"pattern": 0, "complex": 2}  # Every other field has one.
MIRROR_IMAGE = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conjugate}


def read_matrix_market(text: Iterable[str]) -> np.ndarray:
    stripped = (Line(number, line.strip()) for number, line in enumerate(text, 1))
    banner = next((line.text for line in stripped if line.text), "")
    lines = (Line(number, respell(line)) for number, line in stripped if line and not line.startswith("%"))
    sizes = next((line.text for line in lines), "")
    try:
        m, n, count, layout, field, symmetry = scipy.io.mminfo(io.StringIO(f"{banner}\n{sizes}\n"))
    except (ValueError, OverflowError) as error:
        raise MatrixFileError(f"does not start with a Matrix Market banner and sizes ({error})") from None
    if symmetry != "general" and m != n:
        raise MatrixFileError(f"says that it is {symmetry}, but has shape {(m, n)}")
    if (layout, field) == ("array", "pattern"):
        raise MatrixFileError("says that it is a pattern, which needs the coordinate format")
    matrix = dense_zeros((m, n), np.dtype(complex if field == "complex" else float))

    first_diagonal = 1 if symmetry == "skew-symmetric" else 0
    if layout == "array" and symmetry != "general":
        count = (n - first_diagonal) * (n - first_diagonal + 1) // 2
    table = parse_numbers(lines, None, float)
    if len(table) != count:
        raise MatrixFileError(f"has {len(table)} lines of entries, but its header calls for {count}")
    if count == 0:
        return matrix
    width = (2 if layout == "coordinate" else 0) + VALUES_PER_ENTRY.get(field, 1)
    if table.shape[1] != width:
        raise MatrixFileError(f"has {table.shape[1]} numbers on each line, but its header calls for {width}")

    values = _values(table, field)
    if layout == "coordinate":
        rows, columns = _indices(table[:, 0], m, "row"), _indices(table[:, 1], n, "column")
    elif symmetry == "general":
        return values.reshape((m, n), order="F")
    else:  # The file has the lower triangle, column by column.
        columns, rows = np.triu_indices(n, first_diagonal)
    np.add.at(matrix, (rows, columns), values)
    if symmetry != "general":
        off_diagonal = rows != columns
        rows, columns, values = rows[off_diagonal], columns[off_diagonal], values[off_diagonal]
        if (matrix[columns, rows] != 0).any():
            raise MatrixFileError(f"is {symmetry}, but has an entry in both triangles; call it general")
        np.add.at(matrix, (columns, rows), MIRROR_IMAGE[symmetry](values))
    return matrix


def _values(table: np.ndarray, field: str) -> np.ndarray:
    if field == "pattern":
        return np.ones(len(table))
    if field == "complex":
        return np.ascontiguousarray(table[:, -2:]).view(complex)[:, 0]
    return table[:, -1]


def _indices(numbers: np.ndarray, size: int, axis: str) -> np.ndarray:
    """Returns the file's indices, which count from 1, as indices that count from 0."""
    valid = (numbers >= 1) & (numbers <= size) & (numbers == np.floor(numbers))
    if not valid.all():
        raise MatrixFileError(f"has the {axis} index {numbers[~valid][0]:.15g}; {axis}s run from 1 to {size}")
    return numbers.astype(np.intp) - 1
