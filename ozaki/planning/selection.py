"""The selection: for well-scaled data, the budget follows from the summaries by a test that a GPU can make.

It is the level that `Search` would pick, or UNSETTLED where the search must look. Kernel: selection.cuh.
"""

import itertools
import math
from typing import Any, NamedTuple

from ozaki.core.job import Job
from ozaki.core.steps import UNSETTLED, Ladder, Rung
from ozaki.planning import budgets
from ozaki.planning.plans import Goal
from ozaki.planning.proof import Promise
from ozaki.planning.rows import FIGURES, NORM_EXCESS, Summaries, Summary
from ozaki.planning.search import BY_MAXIMA, BY_NORMS, PREPARED
from ozaki.schemes.scheme import Budget

MOST_RUNGS = 8
DENSE = 0.9  # the fill from which skipping zeros gains little, and less than Strassen does
# Limits on the spread.
MOMENTS_REACH = 0.9  # from 1 on, the moments prove nothing
CONCENTRATED = 6  # past this, data is sparse, graded or wild


class Selection(NamedTuple):
    level: int
    used: float  # the share of the tolerance that the level may use
    summaries: Summaries
    fill: float  # about the share of the product's blocks in which neither factor is all zero
    spread: float  # the product of the factors' typical deviation over mean
    graded: bool  # along k, to judge by the sample

    @staticmethod
    def of(words: tuple[Any, ...]) -> "Selection":
        left, right = (Summary._make(words[start : start + FIGURES]) for start in (2, 2 + FIGURES))
        return Selection(words[0], words[1], (left, right), words[-4], words[-3] * words[-2], words[-1])

    def is_past(self, spans: float) -> bool:
        """Whether only a product of magnitudes, or budgets with more room than this, could prove it."""
        left, right = self.summaries
        is_plain = self.fill > DENSE and not self.graded
        return self.spread > MOMENTS_REACH and left.span * right.span > spans and is_plain


class Candidates(NamedTuple):
    """The budgets that a selection picks among."""

    budgets: tuple[Budget, ...]
    ladder: Ladder
    reason: str
    likeliest: int = -1


def candidates(goal: Goal, job: Job) -> Candidates:
    promise, usual = goal.promise, budgets.ordinary(goal.promise).gemms
    margins = promise.least_weight, promise.least_weight
    if promise.method != "ozaki2" or promise.accuracy == "exact" or goal.max_bits is not None:
        return Candidates((), Ladder("bits", margins, ()), "")
    if goal.is_fixed_point:
        by_norm = (budgets.fixed_point(promise, (2.0**octave,) * 2) for octave in range(18))
        found = [each for each in dict.fromkeys(by_norm) if each.scheme.left.digits == 1][:MOST_RUNGS]
        sides = zip(promise.kinds, budgets.fixed_point(promise)[1:], strict=True)
        left, right = (math.sqrt(promise.k * (1 + kind)) / 2 / scaling.row_range for kind, scaling in sides)
        halves = [each.left.row_range * each.right.row_range / each.scheme.capacity / 2 for each in found]
        ladder, reason = Ladder("bits", (left, right), tuple(Rung(x, x, 0.0) for x in halves)), BY_NORMS
    else:
        # Without a race, a near miss at the ordinary budget is worth a proof entry by entry.
        most = goal.cheap_enough if goal.break_even or promise.accuracy == "normwise" else usual
        rising = budgets.ladder(promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)
        prepared = goal.prepared_budgets(job)[:1]
        cheap = prepared or itertools.takewhile(lambda each: each.scheme.gemms <= most, rising)
        found = [each for each in cheap if not (goal.break_even and goal.break_even.is_lost(each.scheme))][
            :MOST_RUNGS
        ]
        rungs = tuple(
            Rung(*promise.factors(each), 0.0 if prepared else each.left.row_range) for each in found
        )
        ladder, reason = Ladder(str(promise.accuracy), margins, rungs), PREPARED if prepared else BY_MAXIMA
    likeliest = min(sum(each.scheme.gemms < usual for each in found), len(found) - 1)
    return Candidates(tuple(found), ladder, reason, likeliest)


def only(promise: Promise, budget: Budget) -> Ladder:
    """The ladder that tells whether this budget needs no further proof."""
    rung = Rung._make((*promise.factors(budget), 0.0))
    return Ladder("entrywise", (promise.least_weight,) * 2, (rung,) * (promise.method == "ozaki2"))


def first_level(ladder: Ladder, left: Summary, right: Summary) -> tuple[int, float]:
    """The first level that proves every entry, and the share of its tolerance that may be used."""
    size_a, weight_a = _figures(ladder.accuracy, left, ladder.margins[0])
    size_b, weight_b = _figures(ladder.accuracy, right, ladder.margins[1])
    kept = 1 - left.deviation_per_mean * right.deviation_per_mean if ladder.accuracy == "entrywise" else 1
    if kept > 2**-20 and not (left.nonfinite or right.nonfinite):
        for level, rung in enumerate(ladder.rungs):
            if (used := (rung.left * size_a * weight_b + rung.right * size_b * weight_a) / kept) <= 1:
                # A factor that is exact in less room lets the search find a cheaper budget.
                return (level, used) if min(left.span, right.span) > rung.least_span else (UNSETTLED, 0)
    return UNSETTLED, 0


def _figures(accuracy: str, side: Summary, margin: float) -> tuple[float, float]:
    """Size and weight, as in proof.py. With a number of bits, both are the norm of a rounded row."""
    if accuracy == "bits":
        return side.norm + margin, side.norm + margin
    if accuracy == "normwise":
        return NORM_EXCESS, max(NORM_EXCESS * side.total_per_norm, margin * NORM_EXCESS)
    return side.norm_per_mean, max(side.total_per_mean, margin * side.norm_per_mean)
