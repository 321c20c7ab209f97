"""Runs a solve, which is planned once for its operands' layouts and its flags, and on a GPU is traced.

There is no trace for a call with a host array, a workspace buffer or an alpha of zero, on a captured stream,
or under `ozaki run`. Nor is there for work that uses the context directly, or that reads a norm outside
`backend.expect`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ozaki.api import call_plan
from ozaki.api.arguments import warn_of_imaginary_part
from ozaki.api.call_plan import Signature
from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Array, meeting
from ozaki.core.settings import Buffer, Settings
from ozaki.linalg import task as tasks
from ozaki.linalg.operands import Declared, Operands
from ozaki.linalg.runner import Runner
from ozaki.linalg.task import Task


class Solve(NamedTuple):
    """What every call with the same layouts and flags does.

    Attributes:
        task: The routine, with its sizes.
        work: The function that a `Runner` calls. It must keep no state, since a trace may take its place.
        results: The results, in the order in which `work` and the caller get them.
        in_batches: Whether `work` may get many small members of a batch at once.
        spoiled: The operands that `work` overwrites although they hold no result.
        ignored_imaginary_parts: The operands of which a real routine reads only the real part.
    """

    task: Task
    work: Callable[..., None]
    results: Sequence[Declared]
    in_batches: bool = True
    spoiled: Sequence[str] = ()
    ignored_imaginary_parts: Sequence[str] = ()


# It gets a call's `Operands` and flags, and checks them. It must depend on nothing else, since it is cached.
SolveBuilder: TypeAlias = Callable[..., Solve]
# It runs a call on a GPU from its operands' addresses and its scalars, and returns the new results.
_Replay: TypeAlias = Callable[[list[int], tuple[complex, ...]], list[Array]]


class _Plan(dict[tuple[str, ...], tuple[Solve, Runner, _Replay | None]]):
    """Holds what is worked out once for a signature.

    Its keys name the operands that a call lets be overwritten. Each value is built at its first use, and
    holds the solve, its runner, and on a GPU the function that runs it from a trace.
    """

    def __init__(self, signature: Signature, details: tuple[SolveBuilder, tuple[Hashable, ...]]) -> None:
        self._build, self._flags = details
        self._operands = Operands.of(signature)
        self.library = signature.library
        layouts = self._operands.layouts
        # Each operand is listed with the distances at which it would meet each other one.
        self._hazards = {
            name: [
                (other, meeting(theirs.byte_range, own.byte_range))
                for other, theirs in layouts.items()
                if other != name and theirs.device == own.device
            ]
            for name, own in layouts.items()
        }

    def is_free_to_write(self, name: str, value: Array, addresses: dict[str, int]) -> bool:
        """Returns whether an operand is a writable array of the results' kind, and meets no other."""
        for other, distances in self._hazards[name]:
            if addresses[name] - addresses[other] in distances:
                return False
        if self.library is NUMPY:
            is_own = isinstance(value, np.ndarray)
        else:
            is_own = type(adapters.library_of(value)) is type(self.library)
        return is_own and not self.library.refusal_to_write(value)

    def __missing__(self, offered: tuple[str, ...]) -> tuple[Solve, Runner, _Replay | None]:
        solve = self._build(self._operands._replace(offered=offered), *self._flags)
        runner = Runner(self._operands, solve.task, solve.work, solve.results, solve.in_batches)
        return self.setdefault(offered, (solve, runner, _replay(self._operands.signature, solve, runner)))


def _replay(signature: Signature, solve: Solve, runner: Runner) -> _Replay | None:
    """Returns the function that takes the place of `runner.run` on a GPU, if the solve may be traced."""
    has_host_arrays = any(layout.device is None for layout in runner.layouts)
    if runner.is_empty or has_host_arrays or isinstance(signature.settings.workspace, Buffer):
        return None
    from ozaki.cuda.replay import Replay

    run_task = functools.partial(tasks.run, solve.task, signature.library, settings=signature.settings)
    overwrites = bool(solve.spoiled) or any(isinstance(each, str) for each in solve.results)
    return Replay(signature.context, run_task, runner.work_through, runner.makers, overwrites).run


def run_solve(
    build: SolveBuilder,
    flags: tuple[Hashable, ...],
    values: dict[str, Array],
    settings: Settings,
    overwrite: Mapping[str, object],
    scalars: tuple[complex, ...] = (),
) -> list[Array]:
    """Runs the solve `build(operands, *flags)` on these values, and returns its results.

    `overwrite` says which of the values the caller lets it overwrite.
    """
    plan, addresses, _owners = call_plan.prepare(_Plan, (build, flags), values, settings)
    offered: tuple[str, ...] = ()
    for name in overwrite:
        if overwrite[name] and plan.is_free_to_write(name, values[name], addresses):
            offered += (name,)
    solve, runner, replay = plan[offered]
    for name in solve.ignored_imaginary_parts:
        warn_of_imaginary_part(name)
    operands = [*addresses.values()]
    new_results = replay(operands, scalars) if replay else runner.run(operands, scalars, settings)
    for name in solve.spoiled:
        plan.library.written(values[name])
    return runner.delivered(*values.values(), *new_results)
