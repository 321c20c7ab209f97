"""A contraction's shapes, checked and put in an order of pairwise products. No array is touched here."""

import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import opt_einsum

from ozaki.api.subscripts import Labels
from ozaki.core.layout import Sizes

# A label for each axis; None for one of size 1 that broadcasts, or that is summed alone.
Term: TypeAlias = tuple[str | None, ...]

_OPTIMIZE = 'optimize must be True, False, a path or a strategy such as "greedy"'


class PairwiseProduct(NamedTuple):
    """One product. Tensors are numbered as they appear: the operands, then each step's result."""

    left: int
    right: int
    labels: Labels


@dataclass(frozen=True, eq=False)
class Network:
    labels: tuple[Labels, ...]  # as they were written
    terms: tuple[Term, ...]
    steps: tuple[PairwiseProduct, ...]
    output: Labels
    sizes: dict[str, int]

    def shape_of(self, labels: Sequence[str]) -> Sizes:
        return tuple(map(self.sizes.__getitem__, labels))

    def products(self) -> Iterator[tuple[int, ...]]:
        """The batch, m, n and k of each step."""
        tensors = [*map(_labels, self.terms)] + [step.labels for step in self.steps]
        for step in self.steps:
            groups = grouped(tensors[step.left], tensors[step.right], step.labels, True)
            yield tuple(math.prod(self.shape_of(group)) for group in groups)


def grouped(left: Labels, right: Labels, result: Labels, left_is_larger: bool) -> tuple[Labels, ...]:
    """The labels of a product's batch, rows, columns and k.

    Kept labels go in the result's order and summed ones in the larger operand's, which is memory order
    for the usual layouts. Strides play no part, so no layout can change the bits.
    """
    shared = [x for x in (left if left_is_larger else right) if x in left and x in right]
    rows, columns = (tuple(x for x in result if x not in other) for other in (right, left))
    return tuple(x for x in result if x in shared), rows, columns, tuple(x for x in shared if x not in result)


def plan(terms: tuple[Labels, ...], output: Labels, shapes: tuple[Sizes, ...], optimize: Hashable) -> Network:
    sizes = _sizes(terms, shapes)
    uses = Counter(label for term in (*terms, output) for label in set(term))

    def counted(label: str, size: int) -> str | None:
        return None if size == 1 and (sizes[label] != 1 or uses[label] == 1) else label

    operands = tuple(tuple(map(counted, term, shape)) for term, shape in zip(terms, shapes, strict=True))
    tensors, waiting, steps = [*map(_labels, operands)], [*range(len(operands))], []
    for positions in _path(tensors, output, sizes, optimize):
        left, *others = (waiting[position] for position in sorted(positions))
        for right in others:
            waiting = [tensor for tensor in waiting if tensor not in (left, right)]
            labels = output
            if waiting:
                needed = set(output).union(*(tensors[tensor] for tensor in waiting))
                kept = tuple(x for x in dict.fromkeys(tensors[left] + tensors[right]) if x in needed)
                labels = sum(grouped(tensors[left], tensors[right], kept, True)[:3], ())
            steps.append(PairwiseProduct(left, right, labels))
            left = len(tensors)
            tensors.append(labels)
        waiting = [tensor for tensor in waiting if tensor != left] + [left]
    if len(waiting) != 1:
        raise ValueError(f"the path {optimize} does not contract all {len(terms)} operands")
    return Network(terms, operands, tuple(steps), output, sizes)


def hashable(optimize: Any) -> Hashable:
    """`einsum`'s `optimize` with its lists as tuples, and 0 and 1 as what they mean."""
    if isinstance(optimize, numbers.Number | np.bool_) and optimize not in (0, 1):
        raise ValueError(f"{_OPTIMIZE}, not {optimize!r}")
    return bool(optimize) if isinstance(optimize, numbers.Number | np.bool_) else _frozen(optimize)


def _frozen(optimize: Any) -> Hashable:
    return tuple(map(_frozen, optimize)) if isinstance(optimize, list | tuple) else optimize


def _sizes(terms: Sequence[Labels], shapes: Sequence[Sizes]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        own: dict[str, int] = {}
        for label, size in zip(term, shape, strict=True):
            if own.setdefault(label, size) != size:
                raise ValueError(f"no diagonal over {label!r} in shape {shape}: its sizes differ")
            known = sizes.get(label, 1)
            if known != size and 1 not in (known, size):
                name = "an axis under '...'" if label.startswith(".") else repr(label)
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"cannot contract shapes {listed}: {name} has sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def _labels(term: Term) -> Labels:
    return tuple(dict.fromkeys(filter(None, term)))


def _path(terms: Sequence[Labels], output: Labels, sizes: dict[str, int], optimize: Any) -> Sequence[Sizes]:
    """NumPy's form of a path: positions in a list that loses each step's operands and gains its result."""
    if optimize is False or optimize is None or (optimize is True and len(terms) < 3):
        return [tuple(range(len(terms)))]
    limit = None
    if isinstance(optimize, tuple):
        if optimize[:1] == ("einsum_path",):
            return _checked_path(optimize[1:], len(terms))
        if not (len(optimize) == 2 and isinstance(optimize[0], str)):
            return _checked_path(optimize, len(terms))
        optimize, limit = optimize[0], int(optimize[1])

    symbols = {label: opt_einsum.get_symbol(number) for number, label in enumerate(sizes)}
    *inputs, result = ("".join(symbols[label] for label in term) for term in (*terms, output))
    shapes = [tuple(max(sizes[label], 1) for label in term) for term in terms]
    arguments = f"{','.join(inputs)}->{result}", *shapes
    try:
        if isinstance(optimize, str):  # two operands would not have it looked up
            opt_einsum.paths.get_path_fn(optimize)
        return opt_einsum.contract_path(*arguments, shapes=True, optimize=optimize, memory_limit=limit)[0]
    except KeyError:
        raise ValueError(f"{_OPTIMIZE}, not {optimize!r}") from None


def _checked_path(path: Sequence[Any], count: int) -> Sequence[Sizes]:
    for step in path:
        if not (isinstance(step, tuple) and step and len(set(step) & set(range(count))) == len(step)):
            raise ValueError(f"the path's step {step} must name different operands, of the {count} left")
        count -= len(step) - 1
    return path
