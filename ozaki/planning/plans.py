"""What a search for a budget is given, and the two ways in which it can end."""

from typing import NamedTuple

from ozaki.core.job import Gate, Job, Repairs
from ozaki.core.profile import Profile
from ozaki.planning import budgets, proof
from ozaki.planning.break_even import BreakEven
from ozaki.planning.proof import Promise
from ozaki.planning.rows import Summaries
from ozaki.schemes.scheme import Budget

# Costs are counted in full-size real INT8 products.
TILE_REPAIR = 30  # to repair every tile, where FP64 is strong and there is no race to tell
FURTHER_PROOF = 2  # the product of magnitudes


class Plan(NamedTuple):
    """How a product will be emulated."""

    job: Job
    budget: Budget
    reason: str
    summaries: Summaries | None = None
    bound: float | None = None
    failing: int | None = 0  # entries left to repair; None if only the device knows
    repaired: float = 0  # the share of a native product's work that they take
    repairs: Repairs | None = None  # set if the failing entries are not just the non-finite ones
    proof_gemms: int = 0
    fill: float = 1  # the share of its blocks in which neither factor is all zero


class Native(NamedTuple):
    """Why a product will not be emulated."""

    reason: str
    unproved: bool = False
    proof_gemms: int = 0
    is_expensive: bool = False  # whether that is for what the data would need to keep the promise


def tile_repair(profile: Profile | None) -> float:
    return max(profile.int8 / profile.fp64, TILE_REPAIR) if profile and profile.has_weak_fp64 else TILE_REPAIR


class Goal(NamedTuple):
    """What a search is for, before any data is seen."""

    promise: Promise
    max_bits: int | None
    avoid_repairs: bool
    tile_repair: float  # what it costs to repair every tile
    break_even: BreakEven | None  # if native may be chosen for its speed

    @property
    def is_fixed_point(self) -> bool:
        return isinstance(self.promise.accuracy, int) and self.promise.method == "ozaki2"

    @property
    def goes_deep(self) -> bool:
        """Whether repairs are so expensive that hundreds of INT8 products may beat them."""
        return self.tile_repair > TILE_REPAIR and self.promise.method == "ozaki2"

    @property
    def cheap_enough(self) -> int:
        """The INT8 products up to which no further proof can pay."""
        return budgets.ordinary(self.promise).gemms + FURTHER_PROOF * (1 + any(self.promise.kinds))

    def blind_plan(self, job: Job, unsettled: Gate) -> Plan:
        """One that keeps the promise for any data. Only the device knows what it repairs."""
        promise, uncounted, repairs = self.promise, "meet an Inf or NaN", None
        if self.is_fixed_point:
            budget, reason = budgets.fixed_point(promise), "enough moduli for any data"
        else:
            budget, reason = budgets.for_unseen_data(promise), "the fixed plan of a captured call"
        if promise.accuracy == "entrywise":
            uncounted, repairs = "fail its proof", Repairs(proof.trial(promise, [budget], unsettled), 0, None)
        reason += f"; entries that {uncounted} are not counted"
        return Plan(job, budget, reason, bound=promise.bound(1), failing=None, repairs=repairs)

    def prepared_budgets(self, job: Job) -> list[Budget]:
        if self.max_bits is not None:
            return []
        made_for = sorted(filter(None, (job.left.budget, job.right.budget)), key=lambda each: each.left)
        alike = [(each, budgets.of_kinds(each, job.kinds)) for each in made_for]
        return [x for old, x in alike if old.left == x.left and x.scheme.method == self.promise.method]
