"""Parses the notation of `einsum` into one label for each axis."""

import operator
import re
from collections.abc import Iterable
from string import ascii_lowercase, ascii_uppercase
from types import EllipsisType
from typing import TypeAlias

from opt_einsum.parser import parse_einsum_input

from ozaki.core.layout import Array, Sizes

# These are the labels of a tensor's axes. `parse` makes each a letter, with a dot before it if the axis
# stands under an ellipsis.
Labels: TypeAlias = tuple[str, ...]

_LETTERS = ascii_uppercase + ascii_lowercase  # This is NumPy's order, which decides an implicit output.


def from_interleaved(arguments: tuple[Array, ...]) -> tuple[str, tuple[Array, ...]]:
    """Returns the subscripts and the operands meant by `operand, [0, 1], operand, [1, 2], ..., [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and operands, or operands each followed by a list of axes")
    output = "->" + _as_letters(arguments[-1]) if len(arguments) % 2 else ""
    operands, axis_lists = arguments[:-1:2], arguments[1::2]
    return ",".join(map(_as_letters, axis_lists)) + output, operands


def _as_letters(axes: Iterable[int | EllipsisType]) -> str:
    """Returns the subscripts for a list of numbered axes, such as "AB..." for `[0, 1, ...]`."""
    letters = ""
    for axis in axes:
        if axis is Ellipsis:
            letters += "..."
        elif 0 <= operator.index(axis) < len(_LETTERS):
            letters += _LETTERS[axis]
        else:
            raise ValueError(f"subscript {axis} is not between 0 and {len(_LETTERS) - 1}")
    return letters


def parse(subscripts: str, shapes: tuple[Sizes, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """Returns the labels of each operand, and those of the output. Raises if they do not fit the shapes."""
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(shapes):
        raise ValueError(f"{subscripts!r} names {len(texts)} operands, but {len(shapes)} were given")
    for text, shape in zip(texts, shapes, strict=True):
        _check_spelling(text, subscripts)
        letter_count = len(text.replace("...", ""))
        fits = len(shape) >= letter_count if "..." in text else len(shape) == letter_count
        if not fits:
            raise ValueError(f"{text!r} in {subscripts!r} does not fit an operand of shape {shape}")
    _check_spelling(output, subscripts)

    def labels(expanded: str) -> Labels:
        """Puts a dot before each letter that opt_einsum has written in place of an ellipsis."""
        return tuple(letter if letter in subscripts else "." + letter for letter in expanded)

    inputs, output, _ = parse_einsum_input([subscripts, *shapes], shapes=True)
    return tuple(map(labels, inputs.split(","))), labels(output)


def _check_spelling(text: str, subscripts: str) -> None:
    """Raises unless one tensor's part of the subscripts is made of letters and at most one ellipsis."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise ValueError(f"{text!r} in {subscripts!r} must be letters with at most one '...'")
