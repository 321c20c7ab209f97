"""Guesses from a product's last calls how the next will end, so that the GPU need not wait for the host.

If the selection names no budget, the GPU stands idle while the host searches for one or gives up. So after a
long enough streak of calls that ended alike, that ending is queued first, and the host searches while it
runs. If the guess was wrong, the right product overwrites it. A guess therefore changes only the time, and
never a bit of the result.
"""

from typing import NamedTuple

from ozaki.core.job import Trial
from ozaki.engine.problem import Problem
from ozaki.planning.break_even import BreakEven
from ozaki.planning.plans import EmulationChoices, Goal

# Rightly guessing that a product will be native saves about this long.
IDLE_SECONDS = 30e-6
# Rightly guessing how a product will be emulated saves about this long, and as much again for each proof.
SEARCH_SECONDS = 200e-6
# A guess is risked only once the streak has cost this many times what a wrong one would waste.
RISKED_GUESSES = 2


class Ending(NamedTuple):
    """The work that a call queued after its selection.

    Attributes:
        trials: The proofs that it made entry by entry, in order.
        emulation: How it then emulated the product, or None if it multiplied natively.
    """

    trials: tuple[Trial, ...] = ()
    emulation: EmulationChoices | None = None


NATIVE = Ending()


class Streak:
    """Counts the calls in a row that had the same ending. Threads may miscount it harmlessly.

    Without a `break_even` to price the guesses, it makes none.
    """

    def __init__(self, break_even: BreakEven | None = None) -> None:
        self._break_even = break_even
        self._ending: Ending | None = None
        self._length = 0
        self.guess: Ending | None = None  # The next call should queue this before the host has searched.

    @staticmethod
    def of(problem: Problem, goal: Goal) -> "Streak":
        """Returns a problem's streak. It makes no guesses if the result may not be written twice."""
        settings, out = problem.settings, problem.target.out
        reads_result = sum(stack.at.name == out.at.name for stack in problem.stacks) > 1
        # With these options a call may raise once it has seen the data, and must then leave `out` alone.
        may_raise = settings.fallback != "native" or settings.workspace is not None
        return Streak(None if reads_result or may_raise or problem.has_host_stacks else goal.break_even)

    def count(self, ending: Ending | None) -> None:
        """Adds a call to the streak, or starts another. None stands for an ending that is never guessed."""
        self._length = self._length + 1 if ending == self._ending else 1
        self._ending = ending
        self.guess = ending if ending and self._is_worth_guessing(ending) else None

    def _is_worth_guessing(self, ending: Ending) -> bool:
        """Returns whether the streak is so long that guessing its ending would have paid for the risk."""
        if not self._break_even:
            return False
        if ending.emulation:
            saved = SEARCH_SECONDS * (1 + len(ending.trials))
            # Part of a wrong product runs while the GPU would have stood idle anyway.
            wasted = self._break_even.seconds(ending.emulation.budget.scheme) - saved
        else:
            saved, wasted = IDLE_SECONDS, self._break_even.native
        return self._length * saved >= RISKED_GUESSES * wasted
