"""The notation of `einsum`, turned into one label for each axis."""

import operator
import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeAlias

from opt_einsum.parser import parse_einsum_input

from ozaki.core.layout import Sizes

Labels: TypeAlias = tuple[str, ...]  # each a letter, with a dot before it if it stands under an ellipsis

_LETTERS = ascii_uppercase + ascii_lowercase  # NumPy's order, which decides an implicit output


def from_interleaved(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands meant by `operand, [0, 1], operand, [1, 2], ..., [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and operands, or operands each followed by a list of axes")
    output = "->" + "".join(map(_letter, arguments[-1])) if len(arguments) % 2 else ""
    return ",".join("".join(map(_letter, axes)) for axes in arguments[1::2]) + output, arguments[:-1:2]


def _letter(axis: Any) -> str:
    if axis is not Ellipsis and not 0 <= operator.index(axis) < len(_LETTERS):
        raise ValueError(f"subscript {axis} is not between 0 and {len(_LETTERS) - 1}")
    return "..." if axis is Ellipsis else _LETTERS[axis]


def parse(subscripts: str, shapes: tuple[Sizes, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each operand and of the output."""
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    if len(texts := inputs.split(",")) != len(shapes):
        raise ValueError(f"{subscripts!r} names {len(texts)} operands, but {len(shapes)} were given")
    for text, shape in zip([*texts, output], [*shapes, None], strict=True):
        if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
            raise ValueError(f"{text!r} in {subscripts!r} must be letters with at most one '...'")
        if shape is not None and (len(shape) < len(text) - 3 if "." in text else len(shape) != len(text)):
            raise ValueError(f"{text!r} in {subscripts!r} does not fit an operand of shape {shape}")
    inputs, output, _ = parse_einsum_input([subscripts, *shapes], shapes=True)
    *terms, result = (tuple("." * (x not in subscripts) + x for x in y) for y in (*inputs.split(","), output))
    return tuple(terms), result
