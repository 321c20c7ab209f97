"""The look at a sample that spares a hopeless product from being measured. Kernel: screen.cu.

An entry's *need* is its error bound per unit of room, over its floor. The sample only steers: it can send a
product to native, and never proves anything.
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
READING_SHARE, ROUND_SECONDS = 0.003, 1.5e-6  # of native's time; and for a block to read 16 chunks
SURE_LEAD = 6  # with which hardly any data is hopeless


def sampling(goal: Goal) -> Sampling | None:
    """None where no data could be hopeless, or the caller wants to hear how the proof itself ends."""
    (promise, max_bits, avoid_repairs, race), ordinary = goal, budgets.ordinary(goal.promise)
    if promise[:2] != ("ozaki2", "entrywise") or max_bits or avoid_repairs:
        return None
    if race is None or race.speedup(ordinary) > SURE_LEAD:
        return None
    rising, work = list(budgets.ladder(promise, budgets.NEVER_EXACT, budgets.NEVER_EXACT, None)), race.work

    def room(race: Race, seconds: float) -> float:
        """Of the largest budget that still wins after so long a proof."""
        count = bisect.bisect(rising, False, key=lambda each: race.is_lost(each.scheme, spent=seconds))
        return rising[count - 1].left.room if count else 0.0

    def reach(race: Race) -> Reach:
        cheap, proof = room(race, 0), race.proof_seconds(magnitudes=True)
        dear = math.inf if not race.is_lost(ordinary, race.work.fill, proof) else room(race, proof)
        return Reach(cheap * per_room, dear * per_room / UNSEEN_TAIL, cheap**2 / UNSEEN_SPANS)

    per_room = rising[0].left.room ** -1 / max(promise.factors(rising[0])) / math.sqrt(promise.k)
    usual = next(each.left.room for each in rising if each.scheme.gemms >= ordinary.gemms) * per_room
    graded_from = math.inf if race.is_lost(ordinary, spent=race.balancing_seconds) else GRADED_FROM * usual

    seconds = READING_SHARE * race.native_seconds
    step = math.ceil(work.shape.k / (16 * CHUNK) / max(2 * seconds / ROUND_SECONDS, 2))
    block_bytes = PAIRS * work.real_bytes * (2 + sum(work.kinds)) * work.shape.k / step
    blocks = padded(int(min(max(seconds * race.card.bandwidth / block_bytes, 16), MOST_BLOCKS)), 4)
    reaches = tuple(reach(race.with_fill(fill)) for fill in FILLS)
    return Sampling(blocks, step, max(int(DEAR_SHARE * PAIRS * blocks), 2), graded_from, reaches)
