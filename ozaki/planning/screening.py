"""Giving up on a hopeless product early: from a sample, or if measuring is as quick, from the verdict.

An entry's *need* is its error bound per unit of room, over its floor. This only steers: it can send a product
to native, and never proves anything. Kernel: screen.cu.
"""

import bisect
import math

from ozaki.core.steps import Reach, Sampling
from ozaki.planning import budgets
from ozaki.planning.race import Race
from ozaki.planning.search import Goal
from ozaki.planning.tiling import padded
from ozaki.schemes.scheme import CHUNK

PAIRS, MOST_BLOCKS = 4, 128  # entries that a block samples, and blocks
FILLS = 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16  # the shares of occupied blocks for which there is a Reach
DEAR_SHARE = 1 / 40  # of the sample, past which repairs would eat the gain
UNSEEN_TAIL = 2**5  # how much more the worst entries may need than the worst of a sample
UNSEEN_SPANS = 2**20  # and how much wider the widest rows may be
GRADED_FROM = 2**6  # times the ordinary need
READING_SHARE = 0.002  # of native's time
ROUND_SECONDS, LEAST_ROUNDS = 3e-6, 4  # in each of which a block reads 16 chunks
QUICK_MEASURING = 50e-6  # up to which a sample would cost easy data more than it saves hard data
SURE_LEAD = 6  # with which hardly any data is hopeless


def sampling(goal: Goal) -> Sampling | None:
    """None where a sample would not pay, or the caller wants to hear how the proof itself ends."""
    promise, race, ordinary = goal.promise, goal.race, budgets.ordinary(goal.promise)
    if not race or promise[:2] != ("ozaki2", "entrywise") or goal.max_bits or goal.avoid_repairs:
        return None
    if race.speedup(ordinary) > SURE_LEAD or race.measuring < QUICK_MEASURING:
        return None
    work, usual = race.work, budgets.for_unseen_data(promise)
    usual_need = 1 / max(promise.factors(usual)) / math.sqrt(promise.k)
    per_room = usual_need / usual.left.room

    def reach(race: Race) -> Reach:
        cheap, proof = _room(goal, race, 0), race.by_magnitudes
        dear = _room(goal, race, proof) if race.is_lost(ordinary, race.work.fill, proof) else math.inf
        return Reach(cheap * per_room, dear * per_room / UNSEEN_TAIL, cheap**2 / UNSEEN_SPANS)

    graded_from = math.inf if race.is_lost(ordinary, proof=race.balancing) else GRADED_FROM * usual_need
    seconds = READING_SHARE * race.native
    step = math.ceil(work.shape.k / (16 * CHUNK) / max(seconds / ROUND_SECONDS, LEAST_ROUNDS))
    block_bytes = PAIRS * work.real_bytes * (2 + sum(work.kinds)) * work.shape.k / step
    blocks = padded(int(min(max(seconds * race.card.bandwidth / block_bytes, 32), MOST_BLOCKS)), 4)
    reaches = tuple(reach(race.with_fill(fill)) for fill in FILLS)
    return Sampling(blocks, step, int(DEAR_SHARE * PAIRS * blocks), graded_from, reaches)


def hopeless_spans(goal: Goal) -> float:
    """The product of spans past which dense data that the moments cannot prove is lost; Inf if it is not."""
    race, ordinary = goal.race, budgets.ordinary(goal.promise)
    if race and goal.promise[:2] == ("ozaki2", "entrywise") and race.is_lost(ordinary, 0, race.by_magnitudes):
        return _room(goal, race, 0) ** 2
    return math.inf


def _room(goal: Goal, race: Race, proof: float) -> float:
    """Of the largest budget that still wins after so long a proof."""
    rising = budgets.for_trials(goal.promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)
    count = bisect.bisect(rising, False, key=lambda each: race.is_lost(each.scheme, proof=proof))
    return rising[count - 1].left.room if count else 0.0
