"""The race against the native product: which budgets and which proofs still leave a lead over it."""

from typing import NamedTuple

from ozaki.planning import dispatch
from ozaki.schemes.scheme import MAGNITUDES, Scheme

TILE_REPAIR = 180  # the INT8 products that take as long as repairing every tile
ROW_SECONDS = 60e-9  # the host's work on each row, for a proof entry by entry
VERDICT_BYTES = 9  # what could be moved while one entry is judged
SAMPLE_SECONDS = 3e-3  # to try every proof on a sample
SCREEN_SECONDS = 0.3e-3  # to measure a sample, and find that it is ordinary
CONCENTRATED_COST = 1.35  # the least that sparse or wild data takes, over ordinary data


class Race(NamedTuple):
    card: dispatch.Profile
    work: dispatch.Work

    @property
    def native_seconds(self) -> float:
        return dispatch.native_seconds(*self)

    def is_lost(self, scheme: Scheme, repair: float = 0, slowdown: float = 1) -> bool:
        """Whether native is faster. `repair` is counted in INT8 products, and `slowdown` is the tiling's."""
        extra = repair * max(dispatch.gemm_seconds(*self), 1.5 * self.native_seconds / TILE_REPAIR)
        return self.native_seconds < slowdown * dispatch.emulated_seconds(*self, scheme) + extra

    def proof_seconds(self, magnitudes: bool) -> float:
        """To prove each entry from its rows' statistics, or from a product of magnitudes."""
        shape, (left, right) = self.work.shape, self.work.shape.factor_counts
        rows = (left * shape.m + right * shape.n) * ROW_SECONDS
        if magnitudes:
            return rows + dispatch.emulated_seconds(*self, MAGNITUDES.scheme)
        return rows + self.work.entries * VERDICT_BYTES / self.card.bandwidth

    def leaves_time(self, ordinary: Scheme, magnitudes: bool, concentrated: bool = False) -> bool:
        """Whether emulation could still win after that proof, and with the budget that would follow it."""
        emulation = dispatch.emulated_seconds(*self, ordinary)
        if concentrated:
            emulation = CONCENTRATED_COST * emulation + SAMPLE_SECONDS
        emulation += magnitudes * dispatch.gemm_seconds(*self)
        return emulation + self.proof_seconds(magnitudes) < self.native_seconds

    def is_worth_a_sample(self) -> bool:
        """Whether a product of magnitudes made in vain would cost so much that a sample should go first."""
        return self.proof_seconds(magnitudes=True) > 2 * SAMPLE_SECONDS

    def is_worth_screening(self) -> bool:
        """Whether measuring the factors in vain would."""
        measuring = self.work.factor_bytes / self.card.bandwidth
        return not any(self.work.prepared) and measuring > max(4 * SCREEN_SECONDS, self.native_seconds / 20)
