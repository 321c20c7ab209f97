"""What the public solvers share: their operands are described once, and a batch is worked through."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg.blas import find_best_blas_type

from ozaki.api import call_plan
from ozaki.api.call_plan import Signature
from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.layout import Array, Device, DType, Layout, Sizes, broadcast, meeting
from ozaki.core.raw import Raw
from ozaki.core.settings import resolve
from ozaki.linalg import task as tasks
from ozaki.linalg.task import Task

LARGEST_BATCHED = 256  # Up to so many rows, the libraries' batched routines beat a call for each member.
MOST_MEMBERS = 2**16 - 1  # One call of a batched routine gets no more members than this.
MOST_BYTES_ON_GPU = 2**28  # Nor does it get more bytes than this.
MOST_BYTES_ON_HOST = 2**21  # So few stay in the host's cache.


class Operands(NamedTuple):
    """A solver's operands without their data. In `layouts`, a vector counts as a column."""

    signature: Signature
    layouts: dict[str, Layout]
    batch: Sizes

    def shape(self, name: str) -> Sizes:
        """Returns an operand's shape as the caller gave it."""
        return self.signature.layouts[name].shape

    def order(self, name: str, side: int = 0) -> int:
        """Returns the order of a square operand. Any b must have as many rows, or with `side` columns."""
        *_, m, n = self.layouts[name].shape
        if m != n:
            raise ValueError(f"expected a square matrix, but {name} has shape {self.shape(name)}")
        if "b" in self.layouts and n != self.layouts["b"].shape[side - 2]:
            shapes = f"shapes of {name} {self.shape(name)} and b {self.shape('b')}"
            lines = "columns with side=1" if side else "rows"
            raise ValueError(f"{shapes} are incompatible: b needs {n} {lines}")
        return n

    def lapack_type(self) -> DType:
        """Returns the type that most of `scipy.linalg` computes in. Narrow integers give single precision."""
        specimens = [np.empty(0, layout.dtype) for name, layout in self.layouts.items() if name != "piv"]
        _prefix, dtype, _prefers_fortran = find_best_blas_type(specimens)
        return dtype


# It checks a call's operands and returns its task. It runs only once for each set of layouts.
TaskBuilder: TypeAlias = Callable[..., Task]


class _Plan(NamedTuple):
    operands: Operands
    task: Task
    # An operand that could hold a result is listed with the distances at which it would meet each other one.
    hazards: dict[str, list[tuple[str, range]]]


def _build_plan(signature: Signature, details: tuple[TaskBuilder, tuple[Hashable, ...]]) -> _Plan:
    layouts: dict[str, Layout] = {}
    batch: Sizes = ()
    for name, layout in signature.layouts.items():
        if layout.dtype.kind in "Om":
            raise ValueError(f"{name} must hold numbers, not {layout.dtype}: cast it")
        layouts[name] = _with_axes(layout, 1 if name == "piv" and layout.shape else 2 - len(layout.shape))
        wider = broadcast(batch, layouts[name].shape[:-2])
        if wider is None:
            which = f"the batch of {name}, which has shape {layout.shape},"
            raise ValueError(f"{which} does not broadcast with {batch}")
        batch = wider
    build_task, flags = details
    operands = Operands(signature, layouts, batch)
    task, hazards = build_task(operands, *flags), {}
    for name, own in layouts.items():
        is_like_a_result = (own.dtype, own.device, own.shape[:-2]) == (
            task.dtype,
            signature.context.device,
            batch,
        )
        if is_like_a_result and not own.overlaps_itself():
            others = {key: x for key, x in layouts.items() if key != name and x.device == own.device}
            hazards[name] = [(key, meeting(x.byte_range, own.byte_range)) for key, x in others.items()]
    return _Plan(operands, task, hazards)


def _with_axes(layout: Layout, count: int) -> Layout:
    """Returns a layout with so many more axes of size 1 at its end."""
    strides = layout.strides + (layout.dtype.itemsize,) * count
    return layout._replace(shape=layout.shape + (1,) * count, strides=strides)


class SolverCall:
    """One call of a public solver, from its arguments to its results.

    `build_task(operands, *flags)` must depend on nothing else, since what it returns is cached.
    """

    def __init__(
        self, build_task: TaskBuilder, options: Mapping[str, object], *flags: Hashable, **values: Array
    ) -> None:
        self.settings, self.values = resolve(options), values
        plan, addresses, self._owners = call_plan.prepare(
            _build_plan, (build_task, flags), values, self.settings
        )
        self.operands, self.task, self._hazards = plan
        self.library, self.context = plan.operands.signature.library, plan.operands.signature.context
        self.inputs = {
            name: Raw(addresses[name], x, self.library) for name, x in plan.operands.layouts.items()
        }
        self._outputs: list[Raw] = []
        self._results: list[tuple[Array, Layout | None]] = []  # Only a new array has its layout here.

    def may_overwrite(self, name: str) -> bool:
        """Returns whether an operand's own memory could hold a result in its place."""
        value = self.values[name]
        if self.library is NUMPY:
            is_own = isinstance(value, np.ndarray)
        else:
            is_own = type(adapters.library_of(value)) is type(self.library)
        if name not in self._hazards or not is_own:
            return False
        for other, distances in self._hazards[name]:
            if self.inputs[name].address - self.inputs[other].address in distances:
                return False
        return not self.library.refusal_to_write(value)

    def add_result_like(self, name: str, overwrite: object, least_axes: int = 0) -> None:
        """Adds a result with an operand's shape. It is the operand itself, if that may be overwritten."""
        if overwrite and self.may_overwrite(name):
            self._outputs.append(self.inputs[name])
            self._results.append((self.values[name], None))
        else:
            shape = self.operands.shape(name)[-2:]
            self.add_result(shape + (1,) * (least_axes - len(shape)), self.task.dtype)

    def add_result(self, shape: Sizes, dtype: DType) -> None:
        """Adds a result that is a new array, and has this shape for each member of the batch."""
        batch, context = self.operands.batch, self.context
        order = "C" if batch or self.library.row_major else "F"
        layout, as_matrices = cached(_result_layouts, batch, shape, dtype, context.device, order)
        before = context.enter()
        try:
            address, array = self.library.empty(layout, order)
        finally:
            if before:
                context.leave(before)
        self._outputs.append(Raw(address, as_matrices, self.library))
        self._results.append((array, layout))

    def run(self, work: Callable[..., None], in_batches: bool = True) -> list[Array]:
        """Calls `work(backend, *results, *operands)`, and returns the results as the caller's kind of array.

        Each result and operand comes as a `Raw`.
        `work` gets one member of a batch at a time, or `in_batches` many small ones at once.
        """
        arrays, library = [*self._outputs, *self.inputs.values()], self.library

        def work_through(backend: Backend) -> None:
            for part in self._parts(arrays, in_batches) if self.operands.batch else (arrays,):
                work(backend, *part)

        if 0 not in arrays[0].layout.shape:
            tasks.run(self.task, library, self.context, self.settings, work_through)
        return [library.deliver(x, layout) if layout else library.written(x) for x, layout in self._results]

    def _parts(self, arrays: list[Raw], in_batches: bool) -> Iterator[list[Raw]]:
        """Yields the arrays' members in order: one at a time, or in runs along the batch's longest axis."""
        task, device, most = self.task, self.context.device, 1
        is_native = not (
            tasks.gains(task, device, self.settings) or tasks.must_emulate(task.dtype, self.settings)
        )
        if in_batches and is_native and task.m <= LARGEST_BATCHED:
            most_bytes = MOST_BYTES_ON_HOST if device is None else MOST_BYTES_ON_GPU
            most = max(min(most_bytes // task.bytes, MOST_MEMBERS), 1)
        layouts = tuple(each.layout for each in arrays)
        outer, inner = cached(_common_axes, self.operands.batch, layouts, most > 1)
        for *index, first in itertools.product(
            *(range(axis.size) for axis in outer), range(0, inner.size, most)
        ):
            part = []
            for number, raw in enumerate(arrays):
                pitch = inner.strides[number]
                start = sum(at * axis.strides[number] for at, axis in zip(index, outer, strict=True))
                layout = cached(_layout_of_run, raw.layout, min(most, inner.size - first), pitch)
                part.append(Raw(raw.address + start + first * pitch, layout, raw.library))
            yield part


def _result_layouts(
    batch: Sizes, shape: Sizes, dtype: DType, device: Device, order: str
) -> tuple[Layout, Layout]:
    """Returns the layout of a new result, and the same with a vector or a number made into a matrix."""
    layout = Layout.packed(batch + shape, dtype, device, order)
    return layout, _with_axes(layout, 2 - len(shape))


def _layout_of_run(whole: Layout, members: int, pitch: int) -> Layout:
    """Returns the layout of so many members of a batch. One member alone is a plain matrix."""
    axes = ((members, pitch), *whole.axes[-2:]) if members > 1 else whole.axes[-2:]
    return Layout.of(axes, whole.dtype, whole.device, whole.regular)


class _Axis(NamedTuple):
    """An axis of the batch, with its stride in each of the call's arrays."""

    size: int
    strides: list[int]


def _common_axes(batch: Sizes, layouts: Sequence[Layout], longest_inside: bool) -> tuple[list[_Axis], _Axis]:
    """Returns the fewest axes that walk the batch in every array: the outer ones, and the innermost."""
    found: list[_Axis] = []
    for axis, size in zip(range(-len(batch) - 2, -2), batch, strict=True):
        strides = [x.strides[axis] if len(x.shape) >= -axis and x.shape[axis] > 1 else 0 for x in layouts]
        if size > 1:
            continues_last = found and found[-1].strides == [size * each for each in strides]
            found.append(_Axis(found.pop().size * size if continues_last else size, strides))
    found = found or [_Axis(1, [0] * len(layouts))]
    inner = max(found, key=lambda axis: axis.size) if longest_inside else found[-1]
    return [axis for axis in found if axis is not inner], inner
