"""Checks the shapes of a contraction, and orders it as a network of pairwise products. It reads no array."""

import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import opt_einsum

from ozaki.api.subscripts import Labels
from ozaki.core.layout import Sizes

# A term has a label for each axis of an operand. It has None for an axis of size 1 that can be ignored,
# because it broadcasts or because no other tensor has its label.
Term: TypeAlias = tuple[str | None, ...]
# A path gives the order of a contraction in NumPy's form. Each step holds positions in a list of tensors,
# which then loses those tensors and gains their product at its end.
Path: TypeAlias = Sequence[tuple[int, ...]]

_OPTIMIZE = 'optimize must be True, False, a path or a strategy such as "greedy"'


class PairwiseProduct(NamedTuple):
    """Holds the numbers of the two tensors that one step multiplies, and the labels of its result.

    Tensors are numbered as they appear: first the operands, and then the result of each step.
    """

    left: int
    right: int
    labels: Labels


class LabelGroups(NamedTuple):
    """Sorts the labels of a pairwise product by the part that they play in a batch of matrix products."""

    batch: Labels
    rows: Labels
    columns: Labels
    inner: Labels


@dataclass(frozen=True, eq=False)
class Network:
    """Holds a contraction's labels, their sizes, and its pairwise products in the order they are made."""

    labels: tuple[Labels, ...]  # These are the operands' labels as the caller wrote them.
    terms: tuple[Term, ...]  # These are the same, with None for each axis that can be ignored.
    steps: tuple[PairwiseProduct, ...]  # There are none if there is only one operand.
    output: Labels
    sizes: dict[str, int]

    def shape_of(self, labels: Sequence[str]) -> Sizes:
        """Returns the shape of a tensor that has these labels."""
        return tuple(self.sizes[label] for label in labels)

    def product_sizes(self) -> Iterator[Sizes]:
        """Yields the batch size, m, n and k of each step."""
        tensors = [_distinct_labels(term) for term in self.terms] + [step.labels for step in self.steps]
        for step in self.steps:
            groups = group_labels(tensors[step.left], tensors[step.right], step.labels)
            yield tuple(math.prod(self.shape_of(group)) for group in groups)

    def steps_or_product_with_one(self) -> tuple[PairwiseProduct, ...]:
        """Returns the steps. For a single operand, returns its product with tensor 1, which must be 1."""
        return self.steps or (PairwiseProduct(left=0, right=1, labels=self.output),)


def group_labels(left: Labels, right: Labels, result: Labels, left_is_larger: bool = True) -> LabelGroups:
    """Returns the labels of a pairwise product's batch, rows, columns and inner dimension k.

    Kept labels go in the result's order and summed ones in the larger operand's, which is memory order
    for the usual layouts. Strides play no part, so no layout can change the bits.
    """
    shared = [label for label in (left if left_is_larger else right) if label in left and label in right]
    return LabelGroups(
        batch=tuple(label for label in result if label in shared),
        rows=tuple(label for label in result if label not in right),
        columns=tuple(label for label in result if label not in left),
        inner=tuple(label for label in shared if label not in result),
    )


def plan(
    labels: tuple[Labels, ...], output: Labels, shapes: tuple[Sizes, ...], optimize: Hashable
) -> Network:
    """Returns the network that contracts operands of these labels and shapes into the output's labels.

    `optimize` is `einsum`'s keyword, after `hashable`. Raises if the shapes do not fit the labels.
    """
    sizes = _label_sizes(labels, shapes)
    uses = Counter(label for tensor in (*labels, output) for label in set(tensor))

    def unless_ignored(label: str, size: int) -> str | None:
        """Returns the label of an axis of this size, or None if the axis can be ignored."""
        return None if size == 1 and (sizes[label] != 1 or uses[label] == 1) else label

    terms = tuple(tuple(map(unless_ignored, own, shape)) for own, shape in zip(labels, shapes, strict=True))
    tensors = [_distinct_labels(term) for term in terms]
    waiting = list(range(len(terms)))  # These tensors have not been multiplied yet.
    steps = []
    for positions in _find_path(tensors, output, sizes, optimize):
        # A step of the path may name more than two tensors, which are multiplied from left to right.
        left, *others = (waiting[position] for position in sorted(positions))
        for right in others:
            waiting = [tensor for tensor in waiting if tensor not in (left, right)]
            if waiting:
                needed = set(output).union(*(tensors[tensor] for tensor in waiting))
                result = _intermediate_labels(tensors[left], tensors[right], needed)
            else:
                result = output
            steps.append(PairwiseProduct(left, right, result))
            left = len(tensors)
            tensors.append(result)
        waiting = [tensor for tensor in waiting if tensor != left] + [left]
    if len(waiting) != 1:
        raise ValueError(f"the path {optimize} does not contract all {len(labels)} operands")
    return Network(labels, terms, tuple(steps), output, sizes)


def _intermediate_labels(left: Labels, right: Labels, needed: set[str]) -> Labels:
    """Returns those labels of two tensors that are still needed, in the order batch, rows, columns."""
    kept = tuple(label for label in dict.fromkeys(left + right) if label in needed)
    groups = group_labels(left, right, kept)
    return groups.batch + groups.rows + groups.columns


def hashable(optimize: object) -> Hashable:
    """Returns `einsum`'s `optimize` as a key for the cache: lists become tuples, and 0 and 1 booleans."""
    if not isinstance(optimize, numbers.Number | np.bool_):
        return _lists_as_tuples(optimize)
    if optimize not in (0, 1):
        raise ValueError(f"{_OPTIMIZE}, not {optimize!r}")
    return bool(optimize)


def _lists_as_tuples(value: object) -> Hashable:
    """Returns the value with every list in it, at any depth, replaced by a tuple."""
    return tuple(map(_lists_as_tuples, value)) if isinstance(value, list | tuple) else value


def _label_sizes(labels: Sequence[Labels], shapes: Sequence[Sizes]) -> dict[str, int]:
    """Returns the size of each label after broadcasting, or raises if the operands disagree on one."""
    sizes: dict[str, int] = {}
    for operand_labels, shape in zip(labels, shapes, strict=True):
        own_sizes: dict[str, int] = {}
        for label, size in zip(operand_labels, shape, strict=True):
            if own_sizes.setdefault(label, size) != size:
                raise ValueError(f"no diagonal over {label!r} in shape {shape}: its sizes differ")
            known = sizes.get(label, 1)
            if known != size and 1 not in (known, size):
                name = "an axis under '...'" if label.startswith(".") else repr(label)
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"cannot contract shapes {listed}: {name} has sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def _distinct_labels(term: Term) -> Labels:
    """Returns the term's labels in order, without repeats and without None."""
    return tuple(dict.fromkeys(filter(None, term)))


def _find_path(operands: Sequence[Labels], output: Labels, sizes: dict[str, int], optimize: Hashable) -> Path:
    """Returns the order in which to contract the operands: the caller's own, or one that opt_einsum finds."""
    if optimize is False or optimize is None or (optimize is True and len(operands) < 3):
        return [tuple(range(len(operands)))]
    limit = None
    if isinstance(optimize, tuple):
        if optimize[:1] == ("einsum_path",):
            return _checked_path(optimize[1:], len(operands))
        is_strategy_and_limit = len(optimize) == 2 and isinstance(optimize[0], str)
        if not is_strategy_and_limit:
            return _checked_path(optimize, len(operands))
        optimize, given_limit = optimize
        limit = int(given_limit)

    symbols = {label: opt_einsum.get_symbol(number) for number, label in enumerate(sizes)}
    *inputs, result = ("".join(symbols[label] for label in tensor) for tensor in (*operands, output))
    subscripts = f"{','.join(inputs)}->{result}"
    shapes = [tuple(max(sizes[label], 1) for label in operand) for operand in operands]
    try:
        if isinstance(optimize, str):
            # For two operands opt_einsum never looks the strategy up, and so would accept any name.
            opt_einsum.paths.get_path_fn(optimize)
        path, _info = opt_einsum.contract_path(
            subscripts, *shapes, shapes=True, optimize=optimize, memory_limit=limit
        )
    except KeyError:
        raise ValueError(f"{_OPTIMIZE}, not {optimize!r}") from None
    return path


def _checked_path(path: Path, count: int) -> Path:
    """Returns a caller's path for `count` operands, or raises if a step names a missing or repeated one."""
    for step in path:
        if not (isinstance(step, tuple) and step and len(set(step) & set(range(count))) == len(step)):
            raise ValueError(f"the path's step {step} must name different operands, of the {count} left")
        count -= len(step) - 1
    return path
