"""Estimates of which budgets, proofs and repairs still leave emulation faster than the native product."""

import functools
import math

from ozaki.core.cache import cached
from ozaki.core.profile import Profile
from ozaki.planning import dispatch
from ozaki.schemes.scheme import MAGNITUDES, Scheme

# Proving one entry takes as long as moving this many bytes.
PROVE_BYTES = 8
# Looking up one entry's level, in decode and repair, takes as long as moving this many bytes.
LOOKUP_BYTES = 8
# The repair kernel reaches this share of cuBLAS's speed.
REPAIR_SPEED = 0.9
# One tile of the repair kernel does this many real operations for each column of k.
REPAIR_TILE_FLOPS = 2 * 128 * 128
# The host takes this long to hear from the GPU, plan, and launch the next kernel.
ROUND_TRIP_SECONDS = 100e-6
# A further proof may fail, so it is risked only if it and its plan fit in this share of native's time.
RISKED_SHARE = 0.93
# A fill is rounded up to a multiple of one over this, so that similar data shares its estimates.
FILL_STEPS = 32


class BreakEven:
    """The estimated times of one product on one card, natively and under each plan.

    All times are in seconds. An amount of repairs is a share of the multiply-adds of the whole dense product.

    Attributes:
        native: The time of the native product.
        measuring: The time to measure both factors.
        balancing: The further time to balance them along k.
        by_moments: The further time to prove each entry from its rows' moments.
        by_magnitudes: The further time to prove each entry from a product of magnitudes.
        emulated: A function that gives the time under a scheme, with measuring but without repairs.
        tail: The share to add to any repairs that take whole tiles, for the time in which the card drains.
    """

    def __init__(self, card: Profile, work: dispatch.Work) -> None:
        self.card = card
        self.work = work
        self.native = dispatch.native_seconds(card, work)
        self.measuring = work.factor_bytes / card.bandwidth
        self.balancing = 2 * self.measuring + 6 * ROUND_TRIP_SECONDS
        self.emulated = functools.cache(functools.partial(dispatch.emulated_seconds, card, work))
        self.by_moments = ROUND_TRIP_SECONDS + work.entries * PROVE_BYTES / card.bandwidth
        self.by_magnitudes = (
            ROUND_TRIP_SECONDS + self.by_moments + self.emulated(MAGNITUDES.scheme) - self.measuring
        )
        self._repairing_all = work.flops / (REPAIR_SPEED * card.fp64)
        self._looking_up = work.entries * LOOKUP_BYTES / card.bandwidth
        # The last tiles leave most of the card idle, which is as if each multiprocessor had one more tile.
        flops_per_column = card.multiprocessors * REPAIR_TILE_FLOPS * work.result_parts * work.fill
        self.tail = flops_per_column * (work.shape.k / work.flops)

    def with_fill(self, fill: float) -> "BreakEven":
        """Returns the estimates for the same product if only this share of its blocks must be multiplied."""
        return cached(_with_fill, self, math.ceil(fill * FILL_STEPS))

    def repair_seconds(self, share: float) -> float:
        """Returns the time to compute this share of the product natively, as repairs."""
        return share * self._repairing_all + self._looking_up if share else 0

    def seconds(self, scheme: Scheme, repairs: float = 0) -> float:
        """Returns the time to emulate the product under this scheme, with this share of repairs."""
        return self.emulated(scheme) + self.repair_seconds(repairs)

    def is_lost(self, scheme: Scheme, repairs: float = 0, proof: float = 0) -> bool:
        """Returns whether native beats this scheme, its repairs and a further proof of `proof` seconds.

        The factors are taken to be measured already, so that time does not count against emulation.
        """
        allowed = self.native * RISKED_SHARE if proof else self.native
        return allowed < proof + self.seconds(scheme, repairs) - self.measuring

    def speedup(self, scheme: Scheme, repairs: float = 0, proof: float = 0) -> float:
        """Returns native's time over that of this scheme, its repairs and a proof of `proof` seconds."""
        return self.native / (proof + self.seconds(scheme, repairs))


def _with_fill(break_even: BreakEven, steps: int) -> BreakEven:
    """Returns the same product's estimates for a fill of `steps` / FILL_STEPS."""
    return BreakEven(break_even.card, break_even.work._replace(fill=steps / FILL_STEPS))
