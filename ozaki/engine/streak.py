"""Guesses from a product's last calls that its data will again be too hard to emulate.

Finding that out leaves the GPU idle while the host hears of it and queues the native product. After a long
enough streak of such calls, the native product is queued before the host waits. If the guess was wrong, the
emulated product overwrites it, so a guess changes only the time and never a bit of the result.
"""

import math

from ozaki.engine.problem import Problem
from ozaki.planning.plans import Goal

IDLE_SECONDS = 30e-6  # A right guess saves about so long.
# A wrong guess wastes one native product. So it is risked only once the streak has cost this many of them.
RISKED_PRODUCTS = 2


class Streak:
    """Counts the calls in a row that were measured and went native. Threads may miscount it harmlessly."""

    def __init__(self, long_from: float = math.inf) -> None:
        self._long_from = long_from
        self._length = 0

    @staticmethod
    def of(problem: Problem, goal: Goal) -> "Streak":
        """Returns a problem's streak. It is never long if the result may not be written twice."""
        settings, out = problem.settings, problem.target.out
        reads_result = sum(stack.at.name == out.at.name for stack in problem.stacks) > 1
        # With these options a call may raise once it has seen the data, and must then leave `out` alone.
        may_raise = settings.fallback != "native" or settings.workspace is not None
        if not goal.break_even or reads_result or may_raise or problem.has_host_stacks:
            return Streak()
        return Streak(RISKED_PRODUCTS * goal.break_even.native / IDLE_SECONDS)

    @property
    def is_long(self) -> bool:
        """Whether the next call should queue the native product before it knows the selection."""
        return self._length >= self._long_from

    def count(self, went_native: bool) -> None:
        """Adds a call to the streak, or ends the streak."""
        self._length = self._length + 1 if went_native else 0
