"""The race against the native product: which budgets, proofs and repairs still leave a lead over it."""

import functools
import math

from ozaki.core.cache import cached
from ozaki.core.profile import Profile
from ozaki.planning import dispatch
from ozaki.schemes.scheme import MAGNITUDES, Scheme

PROVE_BYTES = 8  # what could be moved while one entry is judged
SCAN_BYTES = 8  # and while decode and repair look up its level
REPAIR_SPEED = 0.9  # of cuBLAS's
REPAIR_TILE_FLOPS = 2 * 128 * 128  # for each column of k
TURN_SECONDS = 100e-6  # for the host to hear from the GPU, plan, and answer
DOUBT = 0.93  # the share of native's time within which a plan must promise to end, for a proof to be risked
FILL_STEPS = 32


class BreakEven:
    """All times are in seconds. A share of repairs is one of the multiply-adds of the whole dense product."""

    def __init__(self, card: Profile, work: dispatch.Work) -> None:
        self.card, self.work = card, work
        self.native, self.measuring = dispatch.native_seconds(card, work), work.factor_bytes / card.bandwidth
        self.balancing = 2 * self.measuring + 6 * TURN_SECONDS
        self.emulated = functools.cache(functools.partial(dispatch.emulated_seconds, card, work))
        self.by_moments = TURN_SECONDS + work.entries * PROVE_BYTES / card.bandwidth
        self.by_magnitudes = (
            TURN_SECONDS + self.by_moments + self.emulated(MAGNITUDES.scheme) - self.measuring
        )
        self._all_repairs = work.flops / (REPAIR_SPEED * card.fp64)
        self._scan = work.entries * SCAN_BYTES / card.bandwidth
        # The last tiles leave most of the card idle, which is as if each multiprocessor had one more.
        self.tail = card.multiprocessors * REPAIR_TILE_FLOPS * (1 + any(work.kinds)) * work.fill
        self.tail *= work.shape.k / work.flops

    def with_fill(self, fill: float) -> "BreakEven":
        return cached(_filled, self, math.ceil(fill * FILL_STEPS))

    def repairing(self, share: float) -> float:
        return share and share * self._all_repairs + self._scan

    def seconds(self, scheme: Scheme, repairs: float = 0) -> float:
        return self.emulated(scheme) + self.repairing(repairs)

    def is_lost(self, scheme: Scheme, repairs: float = 0, proof: float = 0) -> bool:
        """Whether, once the factors are measured, native beats a further proof of so long and this plan."""
        return self.native * (DOUBT if proof else 1) < proof + self.seconds(scheme, repairs) - self.measuring

    def speedup(self, scheme: Scheme, repairs: float = 0, proof: float = 0) -> float:
        return self.native / (proof + self.seconds(scheme, repairs))


def _filled(break_even: BreakEven, steps: int) -> BreakEven:
    return BreakEven(break_even.card, break_even.work._replace(fill=steps / FILL_STEPS))
