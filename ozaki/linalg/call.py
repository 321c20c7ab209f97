"""Describes one call of a decomposition, whose method depends on its data. Solves use solve_call.py."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

from ozaki.api import call_plan
from ozaki.api.call_plan import Signature
from ozaki.core.layout import Array
from ozaki.core.raw import Raw
from ozaki.core.settings import resolve
from ozaki.linalg.operands import Declared, Operands
from ozaki.linalg.runner import Runner, Solve
from ozaki.linalg.task import Task

# It checks a call's operands and returns its task. It runs only once for each set of layouts.
TaskBuilder: TypeAlias = Callable[..., Task]


def _describe(
    signature: Signature, details: tuple[TaskBuilder, tuple[Hashable, ...]]
) -> tuple[Operands, Task]:
    """Returns a signature's operands, and the task that a builder makes of them and of its flags."""
    build_task, flags = details
    operands = Operands.of(signature)
    return operands, build_task(operands, *flags)


class SolverCall:
    """One call of a public function, from its arguments to its results.

    `build_task(operands, *flags)` must depend on nothing else, since what it returns is cached.
    """

    def __init__(
        self, build_task: TaskBuilder, options: Mapping[str, object], *flags: Hashable, **values: Array
    ) -> None:
        self.settings = resolve(options)
        (self.operands, self.task), self._addresses, self._owners = call_plan.prepare(
            _describe, (build_task, flags), values, self.settings
        )
        self.library, self.context = self.operands.signature.library, self.operands.signature.context

    @property
    def inputs(self) -> dict[str, Raw]:
        """The operands, by name."""
        return {
            name: Raw(self._addresses[name], x, self.library) for name, x in self.operands.layouts.items()
        }

    def run(
        self, work: Callable[..., None], results: Sequence[Declared], in_batches: bool = True
    ) -> list[Array]:
        """Has a `Runner` do the work, and returns the new results as the caller's kind of array."""
        runner = Runner(self.operands, Solve(self.task, work, results, in_batches))
        return runner.delivered(runner.run([*self._addresses.values()], (), self.settings))
