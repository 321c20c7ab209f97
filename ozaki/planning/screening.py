"""Giving up on a hopeless product early: from a sample, or if measuring is as quick, from the selection.

This only steers: it can send a product to native, and never proves anything. An entry's *need* is its error
bound per unit of room, over its floor. screen.cu counts the sampled entries that are

    expensive    out of the Reach of any budget that wins;
    hard    expensive, or in need of well over the ordinary budget;
    graded  hard although their terms are of like size, so that balancing should help;
    stray   hard although a neighbour is not.

A product is hopeless if more than a few are expensive, unless most are graded, or the hard ones lie together in
so few tiles that a mixed product wins.
"""

import bisect
import math
from typing import NamedTuple

from ozaki.core.steps import Reach, Sampling
from ozaki.planning import budgets
from ozaki.planning.break_even import BreakEven
from ozaki.planning.plans import Goal
from ozaki.planning.tiling import padded
from ozaki.schemes.scheme import CHUNK

PAIRS, MOST_BLOCKS = 4, 64  # entries that a block samples, and blocks
FILLS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16  # the shares of occupied blocks for which there is a Reach
EXPENSIVE_SHARE = 1 / 40  # of the sample, past which repairs would eat the gain
UNSEEN_TAIL = 2**5  # how much more the worst entries may need than the worst of a sample
UNSEEN_SPANS = 2**20  # and how much wider the widest rows may be
HARD_FROM = 2**6  # times the ordinary need
READING_SHARE = 0.002  # of native's time
ROUND_SECONDS, LEAST_ROUNDS = 3e-6, 4  # in each of which a block reads 16 chunks
QUICK_MEASURING = 50e-6  # up to which a sample would cost easy data more than it saves hard data
SURE_LEAD = 6  # with which hardly any data is hopeless


class Screening(NamedTuple):
    sampling: Sampling | None = None
    spans: float = math.inf  # past which dense data that the moments cannot prove is lost


NO_SCREENING = Screening()


def screening(goal: Goal, may_sample: bool) -> Screening:
    break_even, ordinary = goal.break_even, budgets.ordinary(goal.promise)
    if not break_even or goal.promise[:2] != ("ozaki2", "entrywise"):
        return NO_SCREENING
    pays = (
        break_even.measuring > QUICK_MEASURING
        and break_even.speedup(ordinary) < SURE_LEAD
        and not goal.goes_deep
    )
    # A caller who asks to hear of fallbacks must hear how the proof itself ends.
    samples = may_sample and pays and not (goal.max_bits or goal.avoid_repairs)
    spans = (
        _row_range(goal, break_even, 0) ** 2
        if break_even.is_lost(ordinary, 0, break_even.by_magnitudes)
        else math.inf
    )
    return Screening(_sampling(goal, break_even) if samples else None, spans)


def _sampling(goal: Goal, break_even: BreakEven) -> Sampling:
    promise, work = goal.promise, break_even.work
    usual, _, ample = budgets.for_trials(promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)[:3]
    usual_need = 1 / max(promise.factors(usual)) / math.sqrt(promise.k)
    per_range = usual_need / usual.left.row_range

    def reach(break_even: BreakEven) -> Reach:
        # The moments over a triangle's own columns prove about what magnitudes would.
        cheap, proof = (
            _row_range(goal, break_even, 0),
            break_even.by_moments if work.triangular else break_even.by_magnitudes,
        )
        expensive = (
            _row_range(goal, break_even, proof)
            if break_even.is_lost(usual.scheme, break_even.work.fill, proof)
            else math.inf
        )
        return Reach(cheap * per_range, expensive * per_range / UNSEEN_TAIL, cheap**2 / UNSEEN_SPANS)

    seconds = READING_SHARE * break_even.native
    step = math.ceil(work.shape.k / (16 * CHUNK) / max(seconds / ROUND_SECONDS, LEAST_ROUNDS))
    block_bytes = PAIRS * work.real_bytes * (2 + sum(work.kinds)) * work.shape.k / step
    blocks = padded(int(min(max(seconds * break_even.card.bandwidth / block_bytes, 32), MOST_BLOCKS)), 4)

    count, proof = PAIRS * blocks, break_even.by_magnitudes
    least_graded = (
        count + 1 if break_even.is_lost(usual.scheme, proof=break_even.balancing) else 3 * count // 4
    )
    shares = [break_even.tail + hard / count for hard in range(1, count)]
    most_hard = bisect.bisect(shares, False, key=lambda share: break_even.is_lost(ample.scheme, share, proof))
    limits = int(EXPENSIVE_SHARE * count), least_graded, most_hard
    reaches = tuple(reach(break_even.with_fill(min(fill, work.fill))) for fill in FILLS)
    return Sampling(blocks, step, HARD_FROM * usual_need, reaches, limits)


def _row_range(goal: Goal, break_even: BreakEven, proof: float) -> float:
    """Of the largest budget that still wins after so long a proof."""
    rising = budgets.for_trials(goal.promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)
    count = bisect.bisect(rising, False, key=lambda each: break_even.is_lost(each.scheme, proof=proof))
    return rising[count - 1].left.row_range if count else 0.0
