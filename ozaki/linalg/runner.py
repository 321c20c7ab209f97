"""Allocates a solver's new results, and takes its work through the members of a batch."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ozaki.core import batch_runs
from ozaki.core.backend import Backend
from ozaki.core.layout import Array, DType, Layout, Sizes
from ozaki.core.raw import Raw
from ozaki.core.settings import Buffer, Settings
from ozaki.linalg import task as tasks
from ozaki.linalg.operands import Declared, Operands, with_axes

LARGEST_BATCHED = 256  # Up to so many rows, the libraries' batched routines beat a call for each member.
MOST_MEMBERS = 2**16 - 1  # One call of a batched routine gets no more members than this.
MOST_BYTES_ON_GPU = 2**28  # Nor does it get more bytes than this.
MOST_BYTES_ON_HOST = 2**21  # So few stay in the host's cache.


class Solve(NamedTuple):
    """What every call with the same layouts and flags does.

    Attributes:
        task: The routine, with its sizes.
        work: It is called as `work(backend, *results, *operands, *scalars)`, with each array as a `Raw`. It
            must keep no state, since a trace may take its place.
        results: The results, in the order in which `work` and the caller get them.
        in_batches: Whether `work` may get many small members of a batch at once, and not only one at a time.
        spoiled: The operands that `work` overwrites although they hold no result.
        shortcut: If there is no `replay`, `shortcut(settings, *operands)` is tried before `work`. It returns
            the result, or None to decline.
        ignored_imaginary_parts: The operands of which a real routine reads only the real part.
    """

    task: tasks.Task
    work: Callable[..., None]
    results: Sequence[Declared]
    in_batches: bool = True
    spoiled: Sequence[str] = ()
    shortcut: Callable[..., Array | None] | None = None
    ignored_imaginary_parts: Sequence[str] = ()


class Runner:
    """Runs a solve for one signature. Its lists of arrays hold the operands, and then the new results."""

    def __init__(self, operands: Operands, solve: Solve) -> None:
        self.solve, self._signature, self._batch = solve, operands.signature, operands.batch
        self._layouts = [*operands.layouts.values()]  # In these, a vector counts as a column.
        self._makers: list[Callable[[], tuple[int, Array]]] = []  # Each allocates one new result.
        self._new_layouts: list[Layout] = []  # These are the new results' layouts as the caller gets them.
        places = [
            [*operands.layouts].index(each) if isinstance(each, str) else self._add_new(*each)
            for each in solve.results
        ]
        self._arguments = [*places, *range(len(operands.layouts))]
        # Given all the arrays, this returns the one result, or a tuple of several.
        self.pick_results = operator.itemgetter(*places)
        self.overwritten = [*solve.spoiled, *(each for each in solve.results if isinstance(each, str))]
        self._is_empty = 0 in self._layouts[places[0]].shape

    def _add_new(self, shape: Sizes, dtype: DType) -> int:
        """Lists a new result, and returns its place among the arrays."""
        order = "C" if self._batch or self._signature.library.row_major else "F"
        layout = Layout.packed(self._batch + shape, dtype, self._signature.context.device, order)
        self._new_layouts.append(layout)
        self._layouts.append(with_axes(layout, 2 - len(shape)))
        self._makers.append(functools.partial(self._signature.library.empty, layout, order))
        return len(self._layouts) - 1

    def run(self, operands: list[int], scalars: tuple[complex, ...], settings: Settings) -> list[Array]:
        """Solves for the operands at these addresses, and returns the new results."""
        with self._signature.context.entered():
            made = [make() for make in self._makers]
        if not self._is_empty:
            whole = functools.partial(self._work_through, operands + [at for at, _array in made], scalars)
            tasks.run(self.solve.task, self._signature.library, self._signature.context, settings, whole)
        return [array for _at, array in made]

    @functools.cached_property
    def replay(self) -> Callable[[list[int], tuple[complex, ...]], list[Array]] | None:
        """The function that does `run` on a GPU, from a trace if it can.

        There is none for a call with a host array, a workspace buffer or an empty result.
        """
        library, context, settings = (
            self._signature.library,
            self._signature.context,
            self._signature.settings,
        )
        has_host_arrays = any(layout.device is None for layout in self._layouts)
        if self._is_empty or has_host_arrays or isinstance(settings.workspace, Buffer):
            return None
        from ozaki.cuda.replay import Replay

        run_task = functools.partial(tasks.run, self.solve.task, library, settings=settings)
        return Replay(context, run_task, self._work_through, self._makers, bool(self.overwritten)).run

    def _work_through(self, addresses: Sequence[int], scalars: tuple[complex, ...], backend: Backend) -> None:
        """Calls `work` for the whole batch, given the addresses of all the arrays."""
        arrays = [Raw(addresses[at], self._layouts[at], self._signature.library) for at in self._arguments]
        most = self._most_members(backend.settings) if self._batch and self.solve.in_batches else 1
        for part in batch_runs.parts(arrays, self._batch, most) if self._batch else (arrays,):
            self.solve.work(backend, *part, *scalars)

    def _most_members(self, settings: Settings) -> int:
        """Returns how many members of a batch go together to the libraries' batched routines."""
        task, device = self.solve.task, self._signature.context.device
        if (
            task.m > LARGEST_BATCHED
            or tasks.gains(task, device, settings)
            or tasks.must_emulate(task.dtype, settings)
        ):
            return 1
        most_bytes = MOST_BYTES_ON_HOST if device is None else MOST_BYTES_ON_GPU
        return max(min(most_bytes // task.bytes, MOST_MEMBERS), 1)

    def delivered(self, new_results: list[Array]) -> list[Array]:
        """Returns the new results as the caller's kind of array."""
        return list(map(self._signature.library.deliver, new_results, self._new_layouts))
