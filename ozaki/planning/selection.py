"""The selection: a test of a few budgets against the two summaries, simple enough for the GPU to make.

For well-scaled data it gives the level that `Search` would pick, so the GPU need not wait for the host.
Otherwise it gives UNSETTLED, and the host searches. The kernel is in selection.cuh.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ozaki.core.job import Job
from ozaki.core.steps import UNSETTLED, Ladder, Rung
from ozaki.planning import budgets
from ozaki.planning.plans import DENSE, Goal
from ozaki.planning.proof import LEAST_FLOOR_SHARE, Promise, floor_share
from ozaki.planning.rows import FIGURES, NORM_EXCESS, Summaries, Summary
from ozaki.planning.search import BY_MAXIMA, BY_NORMS, PREPARED
from ozaki.schemes.scheme import Budget

# The kernel tests at most this many budgets.
MOST_RUNGS = 8
# The moments are worth trying only up to this spread. From a spread of 1 on, they prove nothing.
MOMENTS_REACH = 0.9
# Past this spread, a few entries dominate each row: the data is sparse, graded or heavy-tailed.
CONCENTRATED = 6


class Selection(NamedTuple):
    """What the SelectPrecision step tells the host.

    Attributes:
        level: The index of the first candidate budget that is proved, or UNSETTLED.
        used: The largest share of its tolerance that an entry may use at that level.
        summaries: The statistics of both factors.
        fill: About the share of the product's blocks in which neither factor is all zero.
        spread: A typical row's deviation over its mean, for the left factor times that for the right.
        graded: Whether the screen's sample suggests that balancing along k would help.
    """

    level: int
    used: float
    summaries: Summaries
    fill: float
    spread: float
    graded: bool

    @staticmethod
    def of(words: Sequence[float]) -> "Selection":
        """Returns the selection that these numbers hold, in the order of `steps.SELECTION`."""
        level, used, *figures, fill, left_spread, right_spread, graded = words
        summaries = Summary._make(figures[:FIGURES]), Summary._make(figures[FIGURES:])
        return Selection(int(level), used, summaries, fill, left_spread * right_spread, bool(graded))

    def is_too_hard(self, spans: float) -> bool:
        """Returns whether the data is past every quick way of emulating it.

        That is so if the moments cannot prove it, its factors' spans multiply to more than `spans`, and it
        has neither blocks of zeros nor a grading to take advantage of.
        """
        left, right = self.summaries
        is_plain = self.fill > DENSE and not self.graded
        return self.spread > MOMENTS_REACH and left.span * right.span > spans and is_plain


class Candidates(NamedTuple):
    """The budgets that a selection picks among.

    Attributes:
        budgets: The budget of each level.
        ladder: The same budgets, as SelectPrecision tests them.
        reason: What the report says if one of them is picked.
        likeliest: The level that well-scaled data should get, or -1 if there are no budgets.
    """

    budgets: tuple[Budget, ...]
    ladder: Ladder
    reason: str
    likeliest: int = -1


def candidates(goal: Goal, job: Job) -> Candidates:
    """Returns the budgets that the GPU may pick for a job. Ozaki-I, "exact" and `max_bits` get none."""
    promise = goal.promise
    if promise.method != "ozaki2" or promise.accuracy == "exact" or goal.max_bits is not None:
        return Candidates((), Ladder("bits", (promise.least_weight, promise.least_weight), ()), "")
    found = _fixed_point_candidates(promise) if goal.is_fixed_point else _provable_candidates(goal, job)
    ordinary_gemms = budgets.ordinary(promise).gemms
    cheaper = sum(each.scheme.gemms < ordinary_gemms for each in found.budgets)
    return found._replace(likeliest=min(cheaper, len(found.budgets) - 1))


def _fixed_point_candidates(promise: Promise) -> Candidates:
    """Returns the candidates for a number of bits, which differ only in their number of moduli.

    Their test is that the product of the integer rows' norms is within the scheme's capacity.
    """
    by_norm = (budgets.fixed_point(promise, (2.0**octave, 2.0**octave)) for octave in range(18))
    found = [each for each in dict.fromkeys(by_norm) if each.scheme.left.digits == 1][:MOST_RUNGS]
    # Rounding moves each part of a scaled row by at most a half, and so adds at most this to its norm.
    largest = budgets.fixed_point(promise)
    left_margin, right_margin = (
        math.sqrt(2 * promise.k if is_complex else promise.k) / 2 / scaling.row_range
        for is_complex, scaling in zip(promise.kinds, (largest.left, largest.right), strict=True)
    )
    # The inequality's two terms are equal here, so each gets half of the factor.
    halves = [each.left.row_range * each.right.row_range / each.scheme.capacity / 2 for each in found]
    rungs = tuple(Rung(half, half, least_span=0.0) for half in halves)
    return Candidates(tuple(found), Ladder("bits", (left_margin, right_margin), rungs), BY_NORMS)


def _provable_candidates(goal: Goal, job: Job) -> Candidates:
    """Returns the candidates for "entrywise" or "normwise": a prepared factor's budget, or the cheap ones."""
    promise, break_even = goal.promise, goal.break_even
    if break_even or promise.accuracy == "normwise":
        most_gemms = goal.cheap_gemms
    else:
        # With no native time to beat, a near miss at the ordinary budget is worth a proof entry by entry.
        most_gemms = budgets.ordinary(promise).gemms
    prepared = goal.prepared_budgets(job)[:1]
    rising = budgets.ladder(promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)
    cheap = prepared or itertools.takewhile(lambda each: each.scheme.gemms <= most_gemms, rising)
    winning = [each for each in cheap if not (break_even and break_even.is_lost(each.scheme))]
    found = tuple(winning[:MOST_RUNGS])
    rungs = tuple(
        Rung(*promise.error_factors(each), least_span=0.0 if prepared else each.left.row_range)
        for each in found
    )
    ladder = Ladder(str(promise.accuracy), (promise.least_weight, promise.least_weight), rungs)
    return Candidates(found, ladder, PREPARED if prepared else BY_MAXIMA)


def single_rung_ladder(promise: Promise, budget: Budget) -> Ladder:
    """Returns a ladder of just this budget, to tell whether the summaries prove it for "entrywise".

    The kernel has no test for Ozaki-I, whose ladder is therefore empty.
    """
    rungs = (Rung(*promise.error_factors(budget), least_span=0.0),) if promise.method == "ozaki2" else ()
    return Ladder("entrywise", (promise.least_weight, promise.least_weight), rungs)


def first_level(ladder: Ladder, left: Summary, right: Summary) -> tuple[int, float]:
    """Returns the first level that proves every entry, and the share of the tolerance that it may use.

    The level is UNSETTLED if none does, or if the host's search might find a cheaper budget.
    """
    left_margin, right_margin = ladder.margins
    size_a, weight_a = _size_and_weight(ladder.accuracy, left, left_margin)
    size_b, weight_b = _size_and_weight(ladder.accuracy, right, right_margin)
    share = floor_share(ladder.accuracy, left, right)
    if share > LEAST_FLOOR_SHARE and not (left.nonfinite or right.nonfinite):
        for level, rung in enumerate(ladder.rungs):
            used = (rung.left * size_a * weight_b + rung.right * size_b * weight_a) / share
            if used <= 1:
                # A factor that is exact in a smaller range lets the search find a cheaper budget.
                return (level, used) if min(left.span, right.span) > rung.least_span else (UNSETTLED, 0)
    return UNSETTLED, 0


def _size_and_weight(accuracy: str, side: Summary, margin: float) -> tuple[float, float]:
    """Returns a factor's largest size and weight of a row, as proof.py has them for Ozaki-II.

    With a number of bits, both are the largest norm of a rounded row.
    """
    if accuracy == "bits":
        return side.norm + margin, side.norm + margin
    if accuracy == "normwise":
        return NORM_EXCESS, max(NORM_EXCESS * side.total_per_norm, margin * NORM_EXCESS)
    return side.norm_per_mean, max(side.total_per_mean, margin * side.norm_per_mean)
