"""Reads a matrix written as text, one row to a line. A file that could mean two things is refused.

A byte-order mark, CRLF, quoted cells, trailing delimiters and blank lines around the matrix are accepted.
Some files cannot be told from a plain matrix, and are read as one: two matrices with no gap between them,
coordinates with no Matrix Market header, and numeric labels that skip values or are written like 1.0.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

import numpy as np

from validation.matrix_files.common import MatrixFileError, only_name
from validation.matrix_files.matrix_market import BANNER, read_matrix_market
from validation.matrix_files.number_lines import Line, parse_numbers, respell, split_cells

DELIMITERS = ";\t,"  # The comma comes last, because beside one of the others it is a decimal comma.
COMMENT = re.compile(r"\s*(%|#(?!N/A|[A-Z/0]+[!?]))")  # A spreadsheet's #N/A or #DIV/0! is a cell.
ONE_NUMBER_WITH_COMMAS = re.compile(
    r"\s*[+-]?(\d+(,\d+)?|\d{1,3}(,\d{3})?\.\d+|\d{1,3}\.\d{3},\d+)([eE][+-]?\d+)?"
)
DETACHED_IMAGINARY_PART = re.compile(r" [+-] *[\d.]+([eE][+-]?\d+)?j")


def read_text(text: Iterator[str]) -> np.ndarray:
    lines = list(text)
    if any(line.startswith(BANNER) for line in lines):  # Its sizes and indices would pass for a matrix.
        return read_matrix_market(lines)
    _refuse_octave_format(lines)
    rows = [
        Line(number, respell(row))
        for number, line in enumerate(lines, 1)
        if not COMMENT.match(line) and (row := line.rstrip(DELIMITERS + " \n")).strip()
    ]
    if not rows:
        raise MatrixFileError("holds no numbers")
    _refuse_ambiguous_commas(rows)
    delimiter = next((mark for mark in DELIMITERS if any(mark in row.text for row in rows)), None)
    is_complex = any("j" in row.text for row in rows)
    if is_complex and delimiter is None:
        _refuse_detached_imaginary_parts(rows)
    matrix = parse_numbers(rows, delimiter, complex if is_complex else float)
    _refuse_several_blocks(rows)
    _refuse_numeric_labels(matrix, rows, delimiter)
    return matrix


def _refuse_octave_format(lines: list[str]) -> None:
    """Refuses what Octave saves by default, where only the comments tell what the numbers mean."""
    names = [
        line.removeprefix("# name: ").strip()
        for line, following in itertools.pairwise(lines)
        if line.startswith("# name: ") and following.startswith("# type: ")
    ]
    if names:
        raise MatrixFileError(f"holds {only_name(names)!r} in Octave's own format; save it as .mat with -v7")


def _refuse_ambiguous_commas(rows: list[Line]) -> None:
    """Refuses a file that could be either two columns, or one column of numbers like 1,5 or 1,234.5."""
    row = next((row for row in rows if "," in row.text), None)
    if row and all(ONE_NUMBER_WITH_COMMAS.fullmatch(other.text) for other in rows):
        raise MatrixFileError(
            f"has {row.text[:40]!r} on line {row.number}, which may have a decimal comma or a thousands "
            "separator; write 1234.5 for one number, or put a space after the comma between two"
        )


def _refuse_detached_imaginary_parts(rows: list[Line]) -> None:
    for row in rows:
        if found := DETACHED_IMAGINARY_PART.search(row.text):
            raise MatrixFileError(
                f"has {found[0].strip()!r} on line {row.number}, which may be an entry or the imaginary "
                "part of one; write both parts with no space, as in 1+2j"
            )


def _refuse_several_blocks(rows: list[Line]) -> None:
    """Refuses gaps between rows, unless the whole file is double-spaced."""
    starts = [row.number for above, row in itertools.pairwise(rows) if row.number > above.number + 1]
    if 0 < len(starts) < len(rows) - 1:
        listed = ", ".join(map(str, [rows[0].number, *starts[:8]])) + (", ..." if starts[8:] else "")
        raise MatrixFileError(
            f"may hold several matrices, starting on lines {listed}; "
            "save each in its own file, or remove the blank lines and comments between rows"
        )


def _refuse_numeric_labels(matrix: np.ndarray, rows: list[Line], delimiter: str | None) -> None:
    first_row = split_cells(rows[0].text, delimiter)
    gives_sizes = first_row == [str(size) for size in matrix[1:].shape] and _has_fractions(matrix[1:])
    if gives_sizes or _are_labels(first_row, matrix[1:]):
        suspect, labels = f"a header row on line {rows[0].number}", first_row
    else:
        first_column = [row.text.split(delimiter, 1)[0].strip(' "') for row in rows]
        if not _are_labels(first_column, matrix[:, 1:]):
            return
        suspect, labels = "an index column", first_column
    raise MatrixFileError(
        f"seems to have {suspect}, starting {', '.join(labels[:3])}; "
        f"remove it, or write its {labels[0]} as {labels[0]}.0 if it is data"
    )


def _are_labels(cells: list[str], rest: np.ndarray) -> bool:
    """Returns whether the cells count upwards for too long to be taken as entries, given the rest."""
    if rest.size == 0 or not all(cell.isdecimal() for cell in cells):
        return False
    start = float(cells[0])
    if any(float(cell) != start + offset for offset, cell in enumerate(cells)):
        return False
    # pandas counts from 0. A small matrix of whole numbers that was typed in often starts 1 2 3.
    if _has_fractions(rest):
        return len(cells) >= (1 if start == 0 else 2)
    return len(cells) >= (3 if start == 0 else 5)


def _has_fractions(matrix: np.ndarray) -> bool:
    return bool((matrix != np.rint(matrix)).any())
