"""Turns lines of numbers into an array, and names the line and the cause if it cannot."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from validation.matrix_files.common import MatrixFileError

# Each pattern comes with its replacement, which is how NumPy spells the same number.
SPELLINGS = (
    (re.compile(r"[dD](?<=[\d.].)(?=[+-]?\d)"), "e"),  # Fortran writes 1.5D+02,
    (re.compile(r"(\.\d+)([+-]\d{3})(?![^\s,;)])"), r"\1e\2"),  # and 1.5-100 for an exponent past 99,
    (re.compile(r"\( *([^\s,()]+) *, *([^\s,()]+) *\)"), r"\1+\2j"),  # and (1.5,2.5) for a complex number.
    (re.compile(r"i(?<=[\d.fN]i)\b"), "j"),  # MATLAB writes 1.5+2.5i.
)


class Line(NamedTuple):
    number: int
    text: str


def respell(text: str) -> str:
    for pattern, replacement in SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def split_cells(text: str, delimiter: str | None) -> list[str]:
    cells = np.loadtxt([text], object, comments=None, delimiter=delimiter, quotechar='"', ndmin=1)
    return [cell.strip() for cell in cells]


def parse_numbers(lines: Iterable[Line], delimiter: str | None, dtype: type[complex]) -> np.ndarray:
    """Returns one row for each line. A delimiter of None stands for any white space."""
    remaining = iter(lines)
    if (first := next(remaining, None)) is None:
        return np.empty((0, 0), dtype)
    current = first

    def texts() -> Iterator[str]:
        nonlocal current
        for current in itertools.chain([first], remaining):
            yield current.text + "\n"  # Without it, an unclosed quote would join two numbers.

    try:
        return np.loadtxt(texts(), dtype, comments=None, delimiter=delimiter, quotechar='"', ndmin=2)
    except UnicodeDecodeError:
        raise
    except ValueError:  # NumPy takes one line at a time, so the last that it took is at fault.
        raise MatrixFileError(_describe_fault(current, first, delimiter)) from None


def _describe_fault(line: Line, first: Line, delimiter: str | None) -> str:
    cells = split_cells(line.text, delimiter)
    for column, cell in enumerate(cells, 1):
        place = f"on line {line.number}, column {column}"
        if not cell:
            return f"has an empty cell {place}; fill it in, or remove any header row and index column"
        if _is_number(cell):
            continue
        if re.fullmatch(r"[-+\d.eE ]*\d,\d[-+\d.,eE ]*", cell) or re.search(r"\d,\d+ +-?\d+,\d", line.text):
            return f"has a decimal comma or a thousands separator on line {line.number}; write 1234.5"
        hint = "; remove any header row and row labels" if line == first or column == 1 else ""
        return f"has {cell[:40]!r} {place}, which is not a number{hint}"
    expected = len(split_cells(first.text, delimiter))
    if len(cells) != expected:
        lengths = f"{expected} on line {first.number} and {len(cells)} on line {line.number}"
        return f"has rows of different lengths: {lengths}"
    return f"has {line.text[:40]!r} on line {line.number}, which is not a row of plain numbers"


def _is_number(cell: str) -> bool:
    try:
        complex(cell.replace("+-", "-"))
    except ValueError:
        return False
    return True
