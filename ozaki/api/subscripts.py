"""The notation of `einsum`, turned into one label for each axis."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any, TypeAlias

from ozaki.core.layout import Sizes

# A letter, or ".1", ".2", ... for the axes under an ellipsis, counted from the right as they broadcast.
Labels: TypeAlias = tuple[str, ...]

_LETTERS = ascii_uppercase + ascii_lowercase  # NumPy's order, which decides an implicit output
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def from_interleaved(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and operands meant by `operand, [0, 1], operand, [1, 2], ..., [0, 2]`."""
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and operands, or operands each followed by a list of axes")
    subscripts = ",".join(map(_spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{subscripts}->{_spelled(arguments[-1])}", arguments[:-1:2]
    return subscripts, arguments[::2]


def _spelled(axes: Iterable[Any]) -> str:
    def letter(axis: Any) -> str:
        if not 0 <= operator.index(axis) < len(_LETTERS):
            raise ValueError(f"subscript {axis} is not between 0 and {len(_LETTERS) - 1}")
        return _LETTERS[axis]

    return "".join("..." if axis is Ellipsis else letter(axis) for axis in axes)


def parse(subscripts: str, shapes: tuple[Sizes, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """The labels of each operand and of the output."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(shapes):
        raise ValueError(f"{subscripts!r} names {len(texts)} operands, but {len(shapes)} were given")
    terms = tuple(_input_labels(text, shape, subscripts) for text, shape in zip(texts, shapes, strict=True))
    counts = Counter(label for term in terms for label in term)
    broadcast = _ellipsis(sum(label.startswith(".") for label in counts))
    if not arrow:
        return terms, (*broadcast, *sorted(x for x, n in counts.items() if n == 1 and x not in broadcast))

    before, dots, after = _split(output, subscripts)
    labels = (*before, *(broadcast if dots else ()), *after)
    for label in labels:
        if label not in counts:
            raise ValueError(f"the output of {subscripts!r} has {label!r}, which no operand has")
        if labels.count(label) > 1:
            raise ValueError(f"the output of {subscripts!r} repeats {label!r}")
    return terms, labels


def spelled_out(terms: Sequence[Labels], output: Labels) -> str:
    """Subscripts without an ellipsis, which NumPy and CuPy will not sum over."""
    letters = dict(zip(dict.fromkeys(label for term in terms for label in term), _LETTERS, strict=False))
    *inputs, result = ("".join(letters[label] for label in term) for term in (*terms, output))
    return f"{','.join(inputs)}->{result}"


def _split(term: str, subscripts: str) -> tuple[str, ...]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"{term!r} in {subscripts!r} must be letters with at most one '...'")
    return match.groups("")


def _input_labels(term: str, shape: Sizes, subscripts: str) -> Labels:
    before, dots, after = _split(term, subscripts)
    unnamed = len(shape) - len(before + after)
    if unnamed < 0 or (unnamed and not dots):
        raise ValueError(f"{term!r} in {subscripts!r} does not fit an operand of shape {shape}")
    return (*before, *_ellipsis(unnamed), *after)


def _ellipsis(ndim: int) -> Labels:
    return tuple(f".{position}" for position in range(ndim, 0, -1))
