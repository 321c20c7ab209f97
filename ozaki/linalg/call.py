"""What the public solvers share: their operands are described once, and a batch is worked through."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.linalg.blas import find_best_blas_type

from ozaki.api import call_plan
from ozaki.api.call_plan import Signature
from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.cache import cached
from ozaki.core.layout import Array, DType, Layout, Sizes, broadcast, meeting
from ozaki.core.settings import resolve
from ozaki.linalg import task as tasks
from ozaki.linalg.backend import Backend
from ozaki.linalg.task import Task

TypeRule: TypeAlias = Callable[[Sequence[DType]], DType]

LARGEST_BATCHED = 256  # Up to this order, the libraries' batched routines beat one call for each member.
MOST_MEMBERS = 2**16 - 1  # One call of a batched routine gets no more members than this,
MOST_BYTES_ON_GPU, MOST_BYTES_ON_HOST = 2**28, 2**21  # and no more bytes. On the host they stay in the cache.


def lapack_type(dtypes: Sequence[DType]) -> DType:
    """Returns the type that most of `scipy.linalg` computes in. Narrow integers give single precision."""
    return find_best_blas_type([np.empty(0, dtype) for dtype in dtypes])[1]


class Description(NamedTuple):
    """A solver's call without its data."""

    signature: Signature
    layouts: dict[str, Layout]  # Each operand has two axes or more here: a vector is a column.
    dtype: DType
    batch: Sizes
    # An operand that could hold a result is listed with the distances at which it would meet each other one.
    hazards: dict[str, list[tuple[str, range]]]


def _describe(signature: Signature, rule: TypeRule | DType) -> Description:
    layouts: dict[str, Layout] = {}
    batch: Sizes = ()
    for name, layout in signature.layouts.items():
        shape, strides, own = layout.shape, layout.strides, layout.dtype
        if own.kind in "Om":
            raise ValueError(f"{name} must hold numbers, not {own}: cast it")
        missing = 1 if name == "piv" and shape else 2 - len(shape)
        layouts[name] = layout._replace(
            shape=shape + (1,) * missing, strides=strides + (own.itemsize,) * missing
        )
        if (wider := broadcast(batch, layouts[name].shape[:-2])) is None:
            raise ValueError(f"the batch of {name}, which has shape {shape}, does not broadcast with {batch}")
        batch = wider
    dtype = rule([x.dtype for name, x in layouts.items() if name != "piv"]) if callable(rule) else rule
    hazards = {
        name: [
            (key, meeting(x.reach, own.reach))
            for key, x in layouts.items()
            if key != name and x.device == own.device
        ]
        for name, own in layouts.items()
        if (own.dtype, own.device, own.shape[:-2]) == (dtype, signature.context.device, batch)
        and not own.overlaps_itself()
    }
    return Description(signature, layouts, dtype, batch, hazards)


class Result(NamedTuple):
    raw: Raw
    deliver: Callable[[], Array]  # This gives the caller's array, once it has been written.


class Call:
    """One call of a public solver. `operands` holds each argument as a matrix, or as a batch of them."""

    def __init__(
        self, options: Mapping[str, Any], rule: TypeRule | DType = lapack_type, **values: Array
    ) -> None:
        self.settings, self.values = resolve(options), values
        description, addresses, self._owners = call_plan.prepare(_describe, rule, values, self.settings)
        signature, layouts, self.dtype, self.batch, self._hazards = description
        self.library, self.context, self._given_layouts = (
            signature.library,
            signature.context,
            signature.layouts,
        )
        self.operands = {name: Raw(addresses[name], layouts[name], self.library) for name in layouts}

    def shape(self, name: str) -> Sizes:
        """Returns an operand's shape as the caller gave it."""
        return self._given_layouts[name].shape

    def order(self, name: str, side: int = 0) -> int:
        """Returns the order of a square operand. Any b must have as many rows, or with `side` columns."""
        *_, m, n = self.operands[name].shape
        if m != n:
            raise ValueError(f"expected a square matrix, but {name} has shape {self.shape(name)}")
        if "b" in self.operands and n != self.operands["b"].shape[side - 2]:
            shapes = f"shapes of {name} {self.shape(name)} and b {self.shape('b')}"
            raise ValueError(
                f"{shapes} are incompatible: b needs {n} {'columns with side=1' if side else 'rows'}"
            )
        return n

    def may_overwrite(self, name: str) -> bool:
        """Returns whether an operand's own memory could hold a result in its place."""
        value, operands = self.values[name], self.operands
        is_own = (
            isinstance(value, np.ndarray)
            if self.library is NUMPY
            else type(adapters.library_of(value)) is type(self.library)
        )
        if name not in self._hazards or not is_own:
            return False
        meets = [
            key for key, near in self._hazards[name] if operands[name].address - operands[key].address in near
        ]
        return not (meets or self.library.refusal_to_write(value))

    def result_like(self, name: str, overwrite: object, least_axes: int = 0) -> Result:
        """Returns a result with an operand's shape. It is the operand itself, if that may be overwritten."""
        if overwrite and self.may_overwrite(name):
            return Result(self.operands[name], functools.partial(self.library.written, self.values[name]))
        shape = self.shape(name)[-2:]
        return self.new_result(shape + (1,) * (least_axes - len(shape)), self.dtype)

    def new_result(self, shape: Sizes, dtype: DType) -> Result:
        """Returns a new array that has this shape for each member of the batch."""
        order = "C" if self.batch or self.library.row_major else "F"
        layout, as_matrices = cached(_result_layouts, self.batch, shape, dtype, self.context.device, order)
        before = self.context.enter()
        try:
            address, array = self.library.empty(layout, order)
        finally:
            if before:
                self.context.leave(before)
        return Result(
            Raw(address, as_matrices, self.library), functools.partial(self.library.deliver, array, layout)
        )

    def run(self, task: Task, work: Callable[..., None], *results: Result, in_batches: bool = True) -> None:
        """Calls `work(backend, *results, *operands)` for each member, or for many small members at once."""
        arrays = [result.raw for result in results] + list(self.operands.values())

        def work_through(backend: Backend) -> None:
            for part in self._parts(arrays, task, in_batches) if self.batch else [arrays]:
                work(backend, *part)

        if 0 not in arrays[0].shape:
            tasks.run(task, self.library, self.context, self.settings, work_through)

    def _parts(self, arrays: list[Raw], task: Task, in_batches: bool) -> Iterator[list[Raw]]:
        """Yields the arrays' members in order: one at a time, or in runs along the batch's longest axis."""
        is_small = task.order <= LARGEST_BATCHED and not tasks.gains(task, self.context.device, self.settings)
        in_batches = in_batches and is_small and not tasks.must_emulate(self.dtype, self.settings)
        most_bytes = MOST_BYTES_ON_HOST if self.context.device is None else MOST_BYTES_ON_GPU
        most = max(min(most_bytes // task.bytes, MOST_MEMBERS), 1) if in_batches else 1
        axes = _common_axes(self.batch, [each.layout for each in arrays])
        length, pitches = axes.pop(max(range(len(axes)), key=lambda i: axes[i][0]) if in_batches else -1)
        for *index, first in itertools.product(*(range(size) for size, _ in axes), range(0, length, most)):
            count, part = min(most, length - first), []
            for number, (raw, pitch) in enumerate(zip(arrays, pitches, strict=True)):
                start = sum(i * strides[number] for i, (_, strides) in zip(index, axes, strict=True))
                own_axes = ((count, pitch),) * (count > 1) + raw.layout.axes[-2:]
                layout = Layout.of(own_axes, raw.dtype, raw.layout.device, raw.layout.regular)
                part.append(Raw(raw.address + start + first * pitch, layout, raw.library))
            yield part


def _result_layouts(
    batch: Sizes, shape: Sizes, dtype: DType, device: int | None, order: str
) -> tuple[Layout, Layout]:
    """Returns the layout of a new result, and the same with a vector or a number made into a matrix."""
    layout, missing = Layout.packed(batch + shape, dtype, device, order), 2 - len(shape)
    strides = layout.strides + (dtype.itemsize,) * missing
    return layout, layout._replace(shape=layout.shape + (1,) * missing, strides=strides)


def _common_axes(batch: Sizes, layouts: list[Layout]) -> list[tuple[int, list[int]]]:
    """Returns the fewest axes that walk the batch in every array, as a size and each array's stride."""
    found: list[tuple[int, list[int]]] = []
    for axis, size in zip(range(-len(batch) - 2, -2), batch, strict=True):
        strides = [x.strides[axis] if len(x.shape) >= -axis and x.shape[axis] > 1 else 0 for x in layouts]
        if size > 1:
            outer = found.pop()[0] if found and found[-1][1] == [size * each for each in strides] else 1
            found.append((outer * size, strides))
    return found or [(1, [0] * len(layouts))]
