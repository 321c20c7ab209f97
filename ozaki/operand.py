"""What a product is made of: stacks of matrices seen through strides, and what happens to the result."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
Triangle: TypeAlias = Literal["upper", "lower"]
Activation: TypeAlias = Literal["relu", "gelu"]


def on_gpu(array: object) -> bool:
    # Whoever holds a CuPy array has imported CuPy, so there is no need to import it here.
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


class Shape(NamedTuple):
    """The sizes of a batch of products. A factor's batch axis has the result's size, or 1."""

    m: int
    n: int
    k: int
    batch: tuple[int, ...] = ()
    factor_batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.batch)

    @property
    def factor_counts(self) -> tuple[int, int]:
        return math.prod(self.factor_batches[0]), math.prod(self.factor_batches[1])


class Window(NamedTuple):
    """Part of a stack: the same rows and columns of a run of consecutive matrices."""

    first: int
    batch_shape: tuple[int, ...]
    rows: range
    columns: range

    @property
    def matrices(self) -> range:
        return range(self.first, self.first + math.prod(self.batch_shape))

    @property
    def shape(self) -> tuple[int, int, int]:
        return math.prod(self.batch_shape), len(self.rows), len(self.columns)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(each.start, each.stop) for each in (self.matrices, self.rows, self.columns))


class Stack:
    """An array read as a stack of matrices, without copying it.

    The first `batch_ndim` axes number the matrices, the next `row_ndim` the rows and the rest the
    columns, each group in C order. A group may be empty, and then has size 1. The columns of *both*
    factors of a product run along k, so C = AB takes the stacks of A and of Bᵀ.
    """

    __slots__ = ("array", "batch_ndim", "batch_shape", "columns", "conjugate", "dtype", "row_ndim", "rows")

    capacity: float = math.inf  # the most entries that a window may have

    def __init__(self, array: Array, batch_ndim: int = 0, row_ndim: int = 1, conjugate: bool = False) -> None:
        shape = array.shape
        self.array = array
        self.batch_ndim = batch_ndim
        self.row_ndim = row_ndim
        self.dtype: np.dtype[Any] = array.dtype
        self.conjugate = conjugate and self.dtype.kind == "c"
        self.batch_shape: tuple[int, ...] = shape[:batch_ndim]
        self.rows: int = math.prod(shape[batch_ndim : batch_ndim + row_ndim])
        self.columns: int = math.prod(shape[batch_ndim + row_ndim :])

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def whole(self) -> Window:
        return Window(0, self.batch_shape, range(self.rows), range(self.columns))

    @property
    def layout(self) -> Hashable:
        """All but the address and the values."""
        array = self.array
        return array.shape, array.strides, self.dtype, self.batch_ndim, self.row_ndim, self.conjugate

    def transposed(self) -> Stack:
        batch, split, ndim = self.batch_ndim, self.batch_ndim + self.row_ndim, self.array.ndim
        axes = (*range(batch), *range(split, ndim), *range(batch, split))
        return Stack(self.array.transpose(axes), batch, ndim - split, self.conjugate)

    def sampled(self, rows: int) -> Stack:
        """At least about so many rows, evenly spaced."""
        index, excess = [slice(None)] * self.batch_ndim, self.rows // rows
        for size in self.array.shape[self.batch_ndim : self.batch_ndim + self.row_ndim]:
            step = max(min(size, excess), 1)
            index.append(slice(None, None, step))
            excess //= step
        return self.holding(self.array[tuple(index)])

    def holding(self, array: Array) -> Stack:
        """The same grouping of axes over another array."""
        return Stack(array, self.batch_ndim, self.row_ndim, self.conjugate)


@dataclass(frozen=True, slots=True)
class Epilogue:
    """out = activation((alpha·product + beta·addend) + bias), each step rounded to the result's type.

    `addend` and `bias` have the result's shape and type, if need be through strides of zero.
    """

    alpha: complex = 1.0
    beta: complex = 0.0
    addend: Stack | None = None
    bias: Stack | None = None
    activation: Activation | None = None

    def mapped(self, change: Callable[[Stack], Stack]) -> Epilogue:
        """The same steps, with `change` applied to the stacks."""
        if not (self.addend or self.bias):
            return self
        addend, bias = (stack and change(stack) for stack in (self.addend, self.bias))
        return Epilogue(self.alpha, self.beta, addend, bias, self.activation)


PLAIN = Epilogue()
