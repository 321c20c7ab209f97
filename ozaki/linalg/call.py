"""What the public solvers share: their operands are described once, and a batch is worked through."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy

from ozaki.api import call_plan
from ozaki.api.call_plan import Signature
from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core import batch_runs
from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.layout import Array, Device, DType, Layout, Sizes, broadcast, meeting
from ozaki.core.raw import Raw
from ozaki.core.settings import Buffer, Settings, resolve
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
        dtypes = [layout.dtype for name, layout in self.layouts.items() if name != "piv"]
        if all(dtype.char in "fdFD" for dtype in dtypes):  # These need no rule of SciPy's, nor its import.
            return np.result_type(*dtypes)
        _prefix, dtype, _prefers_fortran = scipy.linalg.find_best_blas_type([np.empty(0, x) for x in dtypes])
        return dtype


# It checks a call's operands and returns its task. It runs only once for each set of layouts.
TaskBuilder: TypeAlias = Callable[..., Task]


# A result is declared by the name of the operand that holds it, or else by its shape and type.
_Declared: TypeAlias = str | tuple[Sizes, DType]
# It runs a call on a GPU from its operands' addresses and its scalars, and returns the new results.
_Replay: TypeAlias = Callable[[list[int], tuple[complex, ...]], list[Array]]


@dataclass(eq=False, slots=True)
class _Plan:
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
        plan, self._addresses, self._owners = call_plan.prepare(
            _build_plan, (build_task, flags), values, self.settings
        )
        self._plan, self.operands, self.task = plan, plan.operands, plan.task
        self.library, self.context = plan.operands.signature.library, plan.operands.signature.context
        self._results: list[_Declared] = []
        self._overwrites = False

    @property
    def inputs(self) -> dict[str, Raw]:
        """The operands, by name."""
        return {
            name: Raw(self._addresses[name], x, self.library) for name, x in self.operands.layouts.items()
        }

    def may_overwrite(self, name: str) -> bool:
        """Returns whether an operand's own memory could hold a result. The solver may then write to it."""
        value = self.values[name]
        is_own = (
            isinstance(value, np.ndarray)
            if self.library is NUMPY
            else type(adapters.library_of(value)) is type(self.library)
        )
        if name not in self._plan.hazards or not is_own:
            return False
        for other, distances in self._plan.hazards[name]:
            if self._addresses[name] - self._addresses[other] in distances:
                return False
        is_writable = not self.library.refusal_to_write(value)
        self._overwrites |= is_writable
        return is_writable

    def add_result_like(self, name: str, overwrite: object, least_axes: int = 0) -> None:
        """Adds a result with an operand's shape. It is the operand itself, if that may be overwritten."""
        if overwrite and self.may_overwrite(name):
            self._results.append(name)
        else:
            shape = self.operands.shape(name)[-2:]
            self.add_result(shape + (1,) * (least_axes - len(shape)), self.task.dtype)

    def add_result(self, shape: Sizes, dtype: DType) -> None:
        """Adds a result that is a new array, and has this shape for each member of the batch."""
        self._results.append((shape, dtype))

    def run(self, work: Callable[..., None], in_batches: bool = True) -> list[Array]:
        """Calls `work(backend, *results, *operands)`, and returns the results as the caller's kind of array.

        Each result and operand comes as a `Raw`.
        `work` gets one member of a batch at a time, or `in_batches` many small ones at once.
        """
        return self._run(_Runner(self._plan, work, (), in_batches, self._results), None, ())

    def run_traced(
        self,
        work: Callable[..., None],
        *flags: Hashable,
        scalars: tuple[complex, ...] = (),
        in_batches: bool = True,
    ) -> list[Array]:
        """Does `run` for `work(backend, *results, *operands, *scalars, *flags)`, a top-level function.

        On a GPU, a call that repeats all but the addresses and `scalars` runs from a trace of `work`. There
        is no trace for a call with a host array, a workspace buffer or an alpha of zero, on a captured
        stream, or under `ozaki run`. Nor is there for `work` that uses the context directly, or that reads a
        norm outside `backend.expect`.
        """
        runner, replay = cached(
            _traced, self._plan, work, flags, in_batches, self._overwrites, *self._results
        )
        return self._run(runner, replay, scalars)

    def _run(self, runner: "_Runner", replay: _Replay | None, scalars: tuple[complex, ...]) -> list[Array]:
        """Does `run` or `run_traced`."""
        addresses, library = [*self._addresses.values()], self.library
        new_results = replay(addresses, scalars) if replay else runner.run(addresses, scalars, self.settings)
        arrays = [*self.values.values(), *new_results]
        return [
            library.deliver(arrays[at], own) if own else library.written(arrays[at])
            for at, own in runner.results
        ]


class _Runner:
    """Runs every call with one plan, work and choice of results. It lists the operands, then new results."""

    def __init__(
        self,
        plan: _Plan,
        work: Callable[..., None],
        flags: tuple[Hashable, ...],
        in_batches: bool,
        results: Sequence[_Declared],
    ) -> None:
        self.task, self.signature, self._batch = plan.task, plan.operands.signature, plan.operands.batch
        self._work, self._flags, self._in_batches = work, flags, in_batches and bool(self._batch)
        self.layouts = [*plan.operands.layouts.values()]  # In these, a vector counts as a column.
        self.makers: list[Callable[[], tuple[int, Array]]] = []  # Each allocates one new result.
        self.results = [
            ([*plan.operands.layouts].index(each), None) if isinstance(each, str) else self._add_new(*each)
            for each in results
        ]
        self._arguments = [*(at for at, _own in self.results), *range(len(plan.operands.layouts))]
        self.is_empty = 0 in self.layouts[self._arguments[0]].shape

    def _add_new(self, shape: Sizes, dtype: DType) -> tuple[int, Layout]:
        """Lists a new result. Returns its place among the arrays, and the layout that the caller gets."""
        order = "C" if self._batch or self.signature.library.row_major else "F"
        layout = Layout.packed(self._batch + shape, dtype, self.signature.context.device, order)
        self.layouts.append(_with_axes(layout, 2 - len(shape)))
        self.makers.append(functools.partial(self.signature.library.empty, layout, order))
        return len(self.layouts) - 1, layout

    def run(self, operands: list[int], scalars: tuple[complex, ...], settings: Settings) -> list[Array]:
        """Solves for the operands at these addresses with no trace, and returns the new results."""
        with self.signature.context.entered():
            made = [make() for make in self.makers]
        if not self.is_empty:
            whole = functools.partial(self.work_through, operands + [at for at, _array in made], scalars)
            tasks.run(self.task, self.signature.library, self.signature.context, settings, whole)
        return [array for _at, array in made]

    def work_through(self, addresses: Sequence[int], scalars: tuple[complex, ...], backend: Backend) -> None:
        """Calls `work` for the whole batch, given the addresses of all the arrays."""
        arrays = [Raw(addresses[at], self.layouts[at], self.signature.library) for at in self._arguments]
        most = (
            _most_members(self.task, self.signature.context.device, backend.settings)
            if self._in_batches
            else 1
        )
        for part in batch_runs.parts(arrays, self._batch, most) if self._batch else (arrays,):
            self._work(backend, *part, *scalars, *self._flags)


def _most_members(task: Task, device: Device, settings: Settings) -> int:
    """Returns how many members of a batch go together to the libraries' batched routines."""
    is_native = not (tasks.gains(task, device, settings) or tasks.must_emulate(task.dtype, settings))
    most_bytes = MOST_BYTES_ON_HOST if device is None else MOST_BYTES_ON_GPU
    return (
        max(min(most_bytes // task.bytes, MOST_MEMBERS), 1) if is_native and task.m <= LARGEST_BATCHED else 1
    )


def _traced(
    plan: _Plan,
    work: Callable[..., None],
    flags: tuple[Hashable, ...],
    in_batches: bool,
    overwrites: bool,
    *results: _Declared,
) -> tuple[_Runner, _Replay | None]:
    """Returns a call's runner, and the function that replaces its `run` on a GPU if it may be traced."""
    assert "<" not in work.__qualname__, "a trace would miss the variables of a nested function"
    runner, signature = _Runner(plan, work, flags, in_batches, results), plan.operands.signature
    if (
        runner.is_empty
        or isinstance(signature.settings.workspace, Buffer)
        or any(x.device is None for x in runner.layouts)
    ):
        return runner, None
    from ozaki.cuda.replay import Replay

    run_task = functools.partial(tasks.run, plan.task, signature.library, settings=signature.settings)
    return runner, Replay(signature.context, run_task, runner.work_through, runner.makers, overwrites).run
