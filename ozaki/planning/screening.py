"""The limits by which a product is given up early, when its data is too hard for emulation to beat native.

All but the shortest products are screened by a sample of their entries, and every product by its selection.
Either can only send a product to native, and never proves anything.

An entry's *need* is its error bound at a row range of 1, over its floor. So a budget proves needs up to a
fixed multiple of its row range. The screen stage counts four sorts of sampled entries:

- An *expensive* entry is out of the `Reach` of every budget that beats native. Blocks of zeros make
  emulation faster, so these are counted for several fills, and the sample's mean fill picks one count.
  An entry whose own fill is less is judged by that, since it is so much cheaper to repair.
- A *hard* entry is expensive, or needs well over the ordinary budget.
- A *graded* entry needs that much although its terms are of similar size, so balancing should help.
- A *stray* entry is hard although a neighbour is not.

A product is *hopeless* if more than a few entries are expensive. It is spared if most are graded, or if the
hard ones lie together in so few tiles that repairing those still beats native.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

from ozaki.core.steps import Reach, Sampling
from ozaki.planning import budgets
from ozaki.planning.break_even import BreakEven
from ozaki.planning.plans import Goal
from ozaki.planning.tiling import padded
from ozaki.schemes.scheme import CHUNK

# Each thread block of the screen stage samples PAIRS entries, and there are at most MOST_BLOCKS blocks.
PAIRS = 4
MOST_BLOCKS = 64
# A `Reach` is worked out for each of these fills. gate.cuh has them too.
FILLS = tuple(sixteenths / 16 for sixteenths in (16, 13, 10, 8, 6, 4, 2, 1))
# For the mean, an entry's own fill is rounded down to a multiple of one over this.
OCCUPIED_STEPS = 30
# This is what one thread block finds. It mirrors `Vote` in gate.cuh.
VOTE = np.dtype(
    [
        ("graded", "u1"),
        ("hard", "u1"),
        ("stray", "u1"),
        ("occupied", "u1"),  # This is the sum of the entries' own fills, in their steps.
        ("expensive", "u4"),  # This has a count of four bits for each of the fills.
    ]
)

# If more than this share of the sample is expensive, the repairs would use up the gain.
EXPENSIVE_SHARE = 1 / 40
# The worst entries of a product may need this many times as much as the worst of its sample.
NEED_MARGIN = 2**5
# The product of the widest rows' spans may be this many times that of the sampled rows.
SPAN_MARGIN = 2**20
# An entry is hard if it needs this many times what the ordinary budget proves.
HARD_FACTOR = 2**6

# Reading the sample may take this share of native's time.
READING_SHARE = 0.002
# In one round, a thread block reads ROUND_CHUNKS chunks of each of its rows. It is allowed LEAST_ROUNDS
# rounds however short the product is.
ROUND_CHUNKS = 16
ROUND_SECONDS = 3e-6
LEAST_ROUNDS = 4
# A sample delays easy data by about this long, and may add this share to the time of emulating it.
SAMPLE_DELAY_SECONDS = 6e-6
DELAY_SHARE = 0.015
# If the ordinary budget is this many times as fast as native, hardly any data is hopeless.
SURE_SPEEDUP = 6


class Screening(NamedTuple):
    """How a product is checked for data that is too hard to be worth emulating.

    Attributes:
        sampling: The sample to take before measuring, if one is worth taking.
        spans: Dense data that the moments cannot prove goes native if its factors' spans multiply to more
            than this. It is infinite if there is time for a product of magnitudes.
    """

    sampling: Sampling | None = None
    spans: float = math.inf


NO_SCREENING = Screening()


def screening(goal: Goal, may_sample: bool) -> Screening:
    """Returns how to screen a product. Only "entrywise" under Ozaki-II is screened, if it may go native."""
    promise, break_even = goal.promise, goal.break_even
    ordinary = budgets.ordinary(promise)
    if not break_even or promise.method != "ozaki2" or promise.accuracy != "entrywise":
        return NO_SCREENING
    sample_pays = (
        DELAY_SHARE * break_even.seconds(ordinary) >= SAMPLE_DELAY_SECONDS
        and break_even.speedup(ordinary) < SURE_SPEEDUP
        and not goal.allows_deep_budgets
    )
    # A caller who asks to hear of fallbacks must hear how the proof itself ends.
    samples = may_sample and sample_pays and not (goal.max_bits or goal.avoid_repairs)
    spans = math.inf
    if break_even.is_lost(ordinary, proof=break_even.by_magnitudes):
        spans = _largest_winning_range(goal, break_even, proof=0) ** 2
    return Screening(_sampling(goal, break_even) if samples else None, spans)


def _sampling(goal: Goal, break_even: BreakEven) -> Sampling:
    """Returns the size of the sample, the needs that its entries are compared with, and the votes' limits."""
    promise = goal.promise
    ladder = budgets.generic_ladder(promise)
    ordinary, ample = ladder[0], ladder[2]
    ordinary_need = 1 / max(promise.error_factors(ordinary)) / math.sqrt(promise.k)
    need_per_range = ordinary_need / ordinary.left.row_range

    def reach(fill: float) -> Reach:
        times = break_even.with_fill(min(fill, break_even.work.fill))
        # The moments over a triangle's own columns prove about what magnitudes would.
        proof = times.by_moments if times.work.triangular else times.by_magnitudes
        without_proof = _largest_winning_range(goal, times, proof=0)
        if times.is_lost(ordinary.scheme, repairs=times.work.fill, proof=proof):
            after_proof = _largest_winning_range(goal, times, proof)
        else:
            after_proof = math.inf  # Emulation wins even if every entry is repaired.
        return Reach(
            moments=without_proof * need_per_range,
            magnitudes=after_proof * need_per_range / NEED_MARGIN,
            spans=without_proof**2 / SPAN_MARGIN,
        )

    blocks, chunk_step = _sample_size(break_even)
    sampled = PAIRS * blocks
    most_expensive = int(EXPENSIVE_SHARE * sampled)
    # If there is no time to balance, no number of graded entries can save the product.
    can_balance = not break_even.is_lost(ordinary.scheme, proof=break_even.balancing)
    least_graded = 3 * sampled // 4 if can_balance else sampled + 1
    repair_shares = [break_even.tail + hard / sampled for hard in range(1, sampled)]
    most_hard = bisect.bisect(
        repair_shares,
        False,
        key=lambda share: break_even.is_lost(ample.scheme, share, proof=break_even.by_magnitudes),
    )
    return Sampling(
        blocks,
        chunk_step,
        hard_from=HARD_FACTOR * ordinary_need,
        reaches=tuple(map(reach, FILLS)),
        limits=(most_expensive, least_graded, most_hard),
    )


def _sample_size(break_even: BreakEven) -> tuple[int, int]:
    """Returns a number of thread blocks and a step between chunks that keep the sample within its time."""
    work = break_even.work
    seconds = READING_SHARE * break_even.native
    rounds = max(seconds / ROUND_SECONDS, LEAST_ROUNDS)
    chunk_step = math.ceil(work.shape.k / (ROUND_CHUNKS * CHUNK) / rounds)
    block_bytes = PAIRS * work.real_bytes * (2 + sum(work.kinds)) * work.shape.k / chunk_step
    affordable_blocks = seconds * break_even.card.bandwidth / block_bytes
    return padded(int(min(max(affordable_blocks, 32), MOST_BLOCKS)), 4), chunk_step


def _largest_winning_range(goal: Goal, break_even: BreakEven, proof: float) -> float:
    """Returns the largest row range that still beats native after a proof of `proof` seconds, or 0."""
    rising = budgets.generic_ladder(goal.promise)
    winners = bisect.bisect(rising, False, key=lambda each: break_even.is_lost(each.scheme, proof=proof))
    return rising[winners - 1].left.row_range if winners else 0.0
