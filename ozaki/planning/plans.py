"""What a search for a budget starts from, the `Goal`, and its two outcomes, a `Plan` or `Native`.

Costs here and in search.py are counted in real INT8 products of the full size.
"""

from typing import NamedTuple

from ozaki.core.job import Gate, Job, Repairs
from ozaki.core.profile import Profile
from ozaki.planning import budgets, proof
from ozaki.planning.break_even import BreakEven
from ozaki.planning.proof import Promise
from ozaki.planning.rows import Summaries
from ozaki.schemes.scheme import Budget

# Repairing every tile costs this much where FP64 is strong. A `BreakEven`, if there is one, prices it better.
TILE_REPAIR_GEMMS = 30
# A further proof, from the product of magnitudes, costs this much.
PROOF_GEMMS = 2
# From this fill on, skipping blocks of zeros gains little, and less than Strassen's algorithm does.
DENSE = 0.9


class EmulationChoices(NamedTuple):
    """All that the steps of an emulated product take from its plan.

    Attributes:
        budget: The scheme and the scalings.
        repair: Whether any entry may be left to repair.
        repairs: How to find those entries, unless they are just those that meet an Inf or NaN.
        sparse: Whether the product has many blocks of zeros.
    """

    budget: Budget
    repair: bool = False
    repairs: Repairs | None = None
    sparse: bool = False


class Plan(NamedTuple):
    """How a product will be emulated.

    Attributes:
        job: The product, with its factors measured and perhaps balanced.
        budget: The scheme and the scalings.
        reason: Why this budget suffices, in words for the report.
        summaries: The statistics of both factors, if the host has seen them.
        bound: The factor that is proved in place of the promise's 4√k, or None for a number of bits.
        failing: How many entries are left to repair, or None if only the device knows.
        repaired: The share of a native product's work that those repairs take.
        repairs: How to find the failing entries, unless they are just those that meet an Inf or NaN.
        proof_gemms: What the proof has cost, in INT8 products.
        fill: The share of the product's blocks in which neither factor is all zero.
    """

    job: Job
    budget: Budget
    reason: str
    summaries: Summaries | None = None
    bound: float | None = None
    failing: int | None = 0
    repaired: float = 0
    repairs: Repairs | None = None
    proof_gemms: int = 0
    fill: float = 1

    @property
    def choices(self) -> EmulationChoices:
        """Returns the part of the plan that decides its steps. Plans that share it compute the same bits."""
        return EmulationChoices(self.budget, self.failing != 0, self.repairs, self.fill < DENSE)


class Native(NamedTuple):
    """The decision not to emulate a product.

    Attributes:
        reason: Why, in words for the report.
        unproved: Whether it counts as a fallback, and is not just a choice of the faster method.
        proof_gemms: What the attempt at a proof has cost, in INT8 products.
        is_expensive: Whether the cause is what this data would need to keep the promise, so that a weaker
            promise might be emulated.
    """

    reason: str
    unproved: bool = False
    proof_gemms: int = 0
    is_expensive: bool = False


def tile_repair(profile: Profile | None) -> float:
    """Returns what it costs to repair every tile of a real product on this card, in INT8 products."""
    if profile and profile.has_weak_fp64:
        return max(profile.int8 / profile.fp64, TILE_REPAIR_GEMMS)
    return TILE_REPAIR_GEMMS


class Goal(NamedTuple):
    """All that is known about the search for a budget before any data is seen.

    Attributes:
        promise: What must be proved.
        max_bits: The most bits that a row may keep, if the caller has set a limit.
        avoid_repairs: Whether a plan that proves every entry is preferred to a cheaper one with repairs. That
            is so with fallback="warn" or "raise".
        tile_repair: What it costs to repair every tile, in INT8 products.
        break_even: The estimated times, if the native product may be chosen for its speed.
    """

    promise: Promise
    max_bits: int | None
    avoid_repairs: bool
    tile_repair: float
    break_even: BreakEven | None

    @property
    def is_fixed_point(self) -> bool:
        """Returns whether this is Ozaki-II with a number of bits, which needs no proof."""
        return isinstance(self.promise.accuracy, int) and self.promise.method == "ozaki2"

    @property
    def allows_deep_budgets(self) -> bool:
        """Returns whether repairs cost so much that hundreds of Ozaki-II's INT8 products may beat them."""
        return self.tile_repair > TILE_REPAIR_GEMMS and self.promise.method == "ozaki2"

    @property
    def cheap_gemms(self) -> int:
        """Returns the number of INT8 products up to which a plan is too cheap for a further proof to pay."""
        result_parts = 2 if any(self.promise.kinds) else 1
        return budgets.ordinary(self.promise).gemms + PROOF_GEMMS * result_parts

    def blind_plan(self, job: Job, unsettled: Gate) -> Plan:
        """Returns a plan that keeps the promise for any data, for a call that cannot wait to see it.

        Only the device knows which entries it repairs. For "entrywise", it makes a product of magnitudes if
        the gate `unsettled` opens, which means that the summaries did not prove the budget.
        """
        promise = self.promise
        if self.is_fixed_point:
            budget = budgets.fixed_point(promise)
            reason = "enough moduli for any data"
        else:
            budget = budgets.for_unseen_data(promise)
            reason = "the fixed plan of a captured call"
        if promise.accuracy == "entrywise":
            repairs = Repairs(proof.trial(promise, [budget], unsettled), level=0, levels=None)
            reason += "; entries that fail its proof are not counted"
        else:
            repairs = None
            reason += "; entries that meet an Inf or NaN are not counted"
        return Plan(job, budget, reason, bound=promise.bound(1), failing=None, repairs=repairs)

    def prepared_budgets(self, job: Job) -> list[Budget]:
        """Returns the budgets under which a prepared factor's planes could be reused, the smallest first."""
        if self.max_bits is not None:
            return []
        usable = []
        for made_for in sorted(filter(None, (job.left.budget, job.right.budget)), key=lambda each: each.left):
            budget = budgets.for_kinds(made_for, job.kinds)
            if budget.left == made_for.left and budget.scheme.method == self.promise.method:
                usable.append(budget)
        return usable
