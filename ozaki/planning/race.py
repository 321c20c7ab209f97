"""The race against the native product: which budgets, proofs and repairs still leave a lead over it."""

from typing import NamedTuple

from ozaki.planning import dispatch
from ozaki.schemes.scheme import MAGNITUDES, Scheme

PROVE_BYTES = 4  # what could be moved while one entry is judged
SCAN_BYTES = 3  # and while repair looks for it
REPAIR_SPEED = 0.9  # of cuBLAS's
REPAIR_FLOPS = 2 * 128 * 64  # for each column of k, in the least part of a tile that repair multiplies
TURN_SECONDS = 80e-6  # for the host to hear from the GPU, plan, and answer


class Race(NamedTuple):
    card: dispatch.Profile
    work: dispatch.Work

    def with_fill(self, fill: float) -> "Race":
        return Race(self.card, self.work._replace(fill=fill))

    @property
    def native_seconds(self) -> float:
        return dispatch.native_seconds(*self)

    @property
    def measure_seconds(self) -> float:
        return self.work.factor_bytes / self.card.bandwidth

    @property
    def balancing_seconds(self) -> float:
        return 2 * self.measure_seconds + 6 * TURN_SECONDS

    def proof_seconds(self, magnitudes: bool) -> float:
        """To prove each entry from its rows' statistics, or from a product of magnitudes."""
        seconds = TURN_SECONDS + self.work.entries * PROVE_BYTES / self.card.bandwidth
        if magnitudes:
            seconds += dispatch.emulated_seconds(*self, MAGNITUDES.scheme) - self.measure_seconds
        return seconds

    def repair_seconds(self, share: float) -> float:
        """For this share of the multiply-adds. The last tiles leave most of the card idle."""
        (card, work), rate = self, REPAIR_SPEED * self.card.fp64
        tile = REPAIR_FLOPS * (1 + any(work.kinds)) * work.shape.k * work.fill
        tail = min(share * work.flops, tile) * card.multiprocessors
        return share and (share * work.flops + tail) / rate + work.entries * SCAN_BYTES / card.bandwidth

    def seconds(self, scheme: Scheme, repairs: float = 0) -> float:
        return dispatch.emulated_seconds(*self, scheme) + self.repair_seconds(repairs)

    def is_lost(self, scheme: Scheme, repairs: float = 0, spent: float = 0) -> bool:
        """Whether, once the factors are measured, native beats `spent` seconds more and this plan."""
        return self.native_seconds < spent + self.seconds(scheme, repairs) - self.measure_seconds

    def speedup(self, scheme: Scheme, repairs: float = 0, spent: float = 0) -> float:
        return self.native_seconds / (spent + self.seconds(scheme, repairs))
