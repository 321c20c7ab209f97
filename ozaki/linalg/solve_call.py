"""Takes a public solver's call to its runner, which is made once for the operands' layouts and the flags."""

from collections.abc import Callable, Hashable, Mapping

from ozaki.api import call_plan
from ozaki.api.arguments import warn_of_imaginary_part
from ozaki.arrays import adapters
from ozaki.core.layout import Array, meeting
from ozaki.core.settings import Settings
from ozaki.linalg.operands import Operands
from ozaki.linalg.runner import Runner, Solve


class _Plan(dict[tuple[str, ...], Runner]):
    """Holds a signature's runners, built at first use. A key names the operands that may be overwritten."""

    def __init__(
        self, signature: call_plan.Signature, details: tuple[Callable[..., Solve], tuple[Hashable, ...]]
    ) -> None:
        self._build, self._flags = details
        self._operands, self.library = Operands.of(signature), signature.library
        # Each operand is listed with the distances at which it would meet each other one.
        self._hazards = {
            name: [
                (other, meeting(theirs.byte_range, own.byte_range))
                for other, theirs in signature.layouts.items()
                if other != name and theirs.device == own.device
            ]
            for name, own in signature.layouts.items()
        }

    def is_free_to_write(self, name: str, value: Array, addresses: dict[str, int]) -> bool:
        """Returns whether an operand is a writable array of the results' kind, and meets no other."""
        for other, distances in self._hazards[name]:
            if addresses[name] - addresses[other] in distances:
                return False
        return adapters.is_array_of(self.library, value) and not self.library.refusal_to_write(value)

    def __missing__(self, offered: tuple[str, ...]) -> Runner:
        solve = self._build(self._operands._replace(offered=offered), *self._flags)
        return self.setdefault(offered, Runner(self._operands, solve))


def run_solve(
    build: Callable[..., Solve],
    flags: tuple[Hashable, ...],
    values: dict[str, Array],
    settings: Settings,
    overwrite: Mapping[str, object],
    scalars: tuple[complex, ...] = (),
) -> Array:
    """Runs the solve `build(operands, *flags)` on these values. Returns its result, or a tuple of several.

    `build` checks the call's `Operands` and flags. It must depend on nothing else, since it is cached.
    `overwrite` says which of the values the caller lets the solve overwrite.
    """
    plan, addresses, _owners = call_plan.prepare(_Plan, (build, flags), values, settings)
    offered: tuple[str, ...] = ()
    for name in overwrite:
        if overwrite[name] and plan.is_free_to_write(name, values[name], addresses):
            offered += (name,)
    runner, operands = plan[offered], [*addresses.values()]
    for name in runner.solve.ignored_imaginary_parts:
        warn_of_imaginary_part(name)
    if runner.replay:
        new_results = runner.replay(operands, scalars)
    elif runner.solve.shortcut and (result := runner.solve.shortcut(settings, *values.values())) is not None:
        return result
    else:
        new_results = runner.run(operands, scalars, settings)
    if plan.library.namespace:  # NumPy and CuPy need not be told of a write, and their arrays are ready.
        new_results = runner.delivered(new_results)
        for name in runner.overwritten:
            plan.library.written(values[name])
    return runner.pick_results((*values.values(), *new_results))
