"""Allocates a solver's new results, and takes its work through the members of a batch."""

import functools
from collections.abc import Callable, Sequence

from ozaki.core import batch_runs
from ozaki.core.backend import Backend
from ozaki.core.layout import Array, Device, DType, Layout, Sizes
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.linalg import task as tasks
from ozaki.linalg.operands import Declared, Operands, with_axes
from ozaki.linalg.task import Task

LARGEST_BATCHED = 256  # Up to so many rows, the libraries' batched routines beat a call for each member.
MOST_MEMBERS = 2**16 - 1  # One call of a batched routine gets no more members than this.
MOST_BYTES_ON_GPU = 2**28  # Nor does it get more bytes than this.
MOST_BYTES_ON_HOST = 2**21  # So few stay in the host's cache.


class Runner:
    """Calls `work(backend, *results, *operands, *scalars)`, with each result and operand as a `Raw`.

    `work` gets one member of a batch at a time, or `in_batches` many small ones at once. The runner's own
    lists hold the operands first, and then the new results.
    """

    def __init__(
        self,
        operands: Operands,
        task: Task,
        work: Callable[..., None],
        results: Sequence[Declared],
        in_batches: bool,
    ) -> None:
        self._task, self._signature, self._batch = task, operands.signature, operands.batch
        self._work, self._in_batches = work, in_batches and bool(self._batch)
        self.layouts = [*operands.layouts.values()]  # In these, a vector counts as a column.
        self.makers: list[Callable[[], tuple[int, Array]]] = []  # Each allocates one new result.
        self._results = [
            ([*operands.layouts].index(each), None) if isinstance(each, str) else self._add_new(*each)
            for each in results
        ]
        self._arguments = [*(at for at, _own in self._results), *range(len(operands.layouts))]
        self.is_empty = 0 in self.layouts[self._arguments[0]].shape

    def _add_new(self, shape: Sizes, dtype: DType) -> tuple[int, Layout]:
        """Lists a new result. Returns its place among the arrays, and the layout that the caller gets."""
        library = self._signature.library
        order = "C" if self._batch or library.row_major else "F"
        layout = Layout.packed(self._batch + shape, dtype, self._signature.context.device, order)
        self.layouts.append(with_axes(layout, 2 - len(shape)))
        self.makers.append(functools.partial(library.empty, layout, order))
        return len(self.layouts) - 1, layout

    def run(self, operands: list[int], scalars: tuple[complex, ...], settings: Settings) -> list[Array]:
        """Solves for the operands at these addresses, and returns the new results."""
        with self._signature.context.entered():
            made = [make() for make in self.makers]
        if not self.is_empty:
            whole = functools.partial(self.work_through, operands + [at for at, _array in made], scalars)
            tasks.run(self._task, self._signature.library, self._signature.context, settings, whole)
        return [array for _at, array in made]

    def work_through(self, addresses: Sequence[int], scalars: tuple[complex, ...], backend: Backend) -> None:
        """Calls `work` for the whole batch, given the addresses of all the arrays."""
        library, device = self._signature.library, self._signature.context.device
        arrays = [Raw(addresses[at], self.layouts[at], library) for at in self._arguments]
        most = _most_members(self._task, device, backend.settings) if self._in_batches else 1
        for part in batch_runs.parts(arrays, self._batch, most) if self._batch else (arrays,):
            self._work(backend, *part, *scalars)

    def delivered(self, *arrays: Array) -> list[Array]:
        """Returns the results as the caller's kind of array, given the operands and the new results."""
        library = self._signature.library
        if not library.namespace:  # NumPy and CuPy need not be told of a write, and their arrays are ready.
            return [arrays[at] for at, _own in self._results]
        return [
            library.deliver(arrays[at], own) if own else library.written(arrays[at])
            for at, own in self._results
        ]


def _most_members(task: Task, device: Device, settings: Settings) -> int:
    """Returns how many members of a batch go together to the libraries' batched routines."""
    is_native = not (tasks.gains(task, device, settings) or tasks.must_emulate(task.dtype, settings))
    most_bytes = MOST_BYTES_ON_HOST if device is None else MOST_BYTES_ON_GPU
    return (
        max(min(most_bytes // task.bytes, MOST_MEMBERS), 1) if is_native and task.m <= LARGEST_BATCHED else 1
    )
