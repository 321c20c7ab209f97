"""The cheapest plan that a given proof allows, and what it costs. engine/adp.py gathers the evidence."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.job import Job, Levels, Repairs, Trial
from ozaki.planning import budgets, proof
from ozaki.planning.proof import FEW_REPAIRS, REPAIR_TILE, Promise
from ozaki.planning.race import TILE_REPAIR, Race
from ozaki.planning.rows import Summaries, most_nonzeros
from ozaki.schemes.scheme import Budget

# Costs are counted in full-size real INT8 products.
NATIVE_ENTRY = 27  # to compute every entry natively; it makes fewer repairs cheaper within a tile too
FURTHER_PROOF = 2  # about what the product of magnitudes costs, with its encoding and its verdict
NEAR_MISS = 1.2  # maxima come from different rows; where they fail by less, each entry's own will pass

# Limits on the product of the factors' spreads.
MOMENTS_REACH = 0.9  # from 1 on, the moments prove nothing
CONCENTRATED = 6  # past this, data is sparse, graded or wild

SAMPLE_ROWS = 256
BY_MAXIMA = "proved from row and column statistics"
BY_NORMS = "enough moduli for these rows' norms"
PREPARED = "the prepared planes are proved to suffice"
EXACT_PRODUCT = "nothing is rounded but the result"
EXACT_FACTORS = "the factors are exact in this many bits"


class Plan(NamedTuple):
    """How a product will be emulated."""

    job: Job
    budget: Budget
    reason: str
    summaries: Summaries | None = None
    bound: float | None = None
    failing: int | None = 0  # entries left to repair; None if only the device knows
    repair_cost: float = 0
    repairs: Repairs | None = None  # set if the failing entries are not just the non-finite ones
    proof_gemms: int = 0


class Native(NamedTuple):
    """Why a product will not be emulated."""

    reason: str
    unproved: bool = False
    proof_gemms: int = 0


class Goal(NamedTuple):
    """What a search is for, before any data is seen."""

    promise: Promise
    max_bits: int | None
    avoid_repairs: bool
    race: Race | None  # if native may be chosen for its speed

    @property
    def is_fixed_point(self) -> bool:
        return isinstance(self.promise.accuracy, int) and self.promise.method == "ozaki2"

    @property
    def cheap_enough(self) -> int:
        """The INT8 products up to which no further proof can pay."""
        return budgets.ordinary(self.promise).gemms + FURTHER_PROOF * (1 + any(self.promise.kinds))

    def prepared_budgets(self, job: Job) -> list[Budget]:
        if self.max_bits is not None:
            return []
        made_for = sorted(filter(None, (job.left.budget, job.right.budget)), key=lambda each: each.left)
        alike = [(each, budgets.of_kinds(each, job.kinds)) for each in made_for]
        return [x for old, x in alike if old.left == x.left and x.scheme.method == self.promise.method]


class Search:
    """The plans for a measured job. `nonfinite` counts its entries that meet an Inf or NaN."""

    def __init__(self, goal: Goal, job: Job, summaries: Summaries, nonfinite: int) -> None:
        self.goal, self.job, self.summaries, self.nonfinite = goal, job, summaries, nonfinite
        self.promise, self.ordinary = goal.promise, budgets.ordinary(goal.promise)
        self.parts = (1 + job.kinds[0]) * (1 + job.kinds[1])  # real products in one of this kind
        self.nonfinite_repair = self.parts * TILE_REPAIR * min(REPAIR_TILE * nonfinite / job.entries, 1)

    def _plan(self, budget: Budget, reason: str, used: float) -> Plan:
        bound = self.promise.bound(used)
        return Plan(self.job, budget, reason, self.summaries, bound, self.nonfinite, self.nonfinite_repair)

    def _cost(self, plan: Plan) -> tuple[bool, float]:
        return self.goal.avoid_repairs and bool(plan.repairs), plan.budget.scheme.gemms + plan.repair_cost

    def best(self, *plans: Plan | None) -> Plan | None:
        return min(filter(None, plans), key=self._cost, default=None)

    def settles(self, plan: Plan | None) -> bool:
        """Whether the plan is too cheap for a further proof to pay."""
        cheap = False, self.goal.cheap_enough + self.nonfinite_repair
        return plan is not None and self._cost(plan) <= cheap

    def exact(self) -> Plan:
        return self._plan(budgets.exact(self.promise, *self.summaries), EXACT_PRODUCT, 0)

    def fixed_point(self) -> Plan:
        left, right = self.summaries
        return self._plan(budgets.fixed_point(self.promise, (left.norm, right.norm)), BY_NORMS, 0)

    def by_maxima(self) -> Plan | None:
        promise, (left, right), max_bits = self.promise, self.summaries, self.goal.max_bits
        for budget in self.goal.prepared_budgets(self.job):
            if (used := proof.worst_case(promise, budget, left, right)) <= 1:
                return self._plan(budget, PREPARED, used)
        narrow = max(left.width, right.width) <= (max_bits or math.inf) and left.width + right.width <= 240
        exact = budgets.exact(promise, left, right) if narrow else None
        # Rounding nothing is taken whenever it costs no more than ordinary data does.
        if not exact or exact.scheme.gemms > self.ordinary.gemms:
            for budget in budgets.ladder(promise, left, right, max_bits):
                if exact and budget.scheme.gemms >= exact.scheme.gemms:
                    break
                if (used := proof.worst_case(promise, budget, left, right)) <= 1:
                    return self._plan(budget, BY_MAXIMA, used)
                if used == math.inf:  # no floor, at any budget
                    break
        return exact and self._plan(exact, EXACT_FACTORS, 0)

    def is_near_miss(self, best: Plan | None) -> bool:
        """Whether a proof entry by entry would surely bring the budget down to the ordinary one."""
        if best and best.budget.scheme.gemms <= self.ordinary.gemms:
            return False
        usual = (each for each in self.trial_ladder(magnitudes=False) if each.scheme is self.ordinary)
        return any(proof.worst_case(self.promise, each, *self.summaries) < NEAR_MISS for each in usual)

    def trial_ladder(self, magnitudes: bool) -> list[Budget]:
        # Levels under the ordinary one seldom pass, and the moments alone are wanted only for a cheap plan.
        most = math.inf if magnitudes else self.goal.cheap_enough
        rising = budgets.ladder(self.promise, *self.summaries, self.goal.max_bits)
        worthwhile = itertools.takewhile(lambda budget: budget.scheme.gemms <= most, rising)
        return [each for each in worthwhile if each.scheme.gemms >= self.ordinary.gemms][: proof.LEVELS - 1]

    def by_entries(
        self, ladder: list[Budget], trial: Trial, tallies: NDArray[np.int64], levels: Levels | None
    ) -> Plan | None:
        """`tallies` has, for each level, the entries that it leaves and their cost in dot products."""
        source, plans = "a product of magnitudes" if trial.magnitudes else "row statistics", []
        for level, (budget, (failing, dots)) in enumerate(zip(ladder, tallies.T.tolist(), strict=False)):
            plans.append(self._plan(budget, f"proved entry by entry from {source}", 1))
            if failing <= self.nonfinite:
                break
            work = dots * TILE_REPAIR * REPAIR_TILE**2 / FEW_REPAIRS + failing * NATIVE_ENTRY
            cost, repairs = self.parts * work / self.job.entries, Repairs(trial, level, levels)
            plans[-1] = plans[-1]._replace(failing=failing, repair_cost=cost, repairs=repairs)
        return self.best(*plans)

    def against_native(self, best: Plan | None, proof_gemms: int = 0) -> Plan | Native:
        entries, (_, max_bits, _, race) = self.job.entries, self.goal
        if best is None:
            within = "" if max_bits is None else f" within max_bits={max_bits}"
            return Native(f"no budget{within} proves the promise", True, proof_gemms)
        unproved = bool(best.failing)
        if best.failing and best.failing - self.nonfinite > entries / 2:
            return Native(f"{best.failing} of {entries} entries cannot be proved", True, proof_gemms)
        if race and race.is_lost(best.budget.scheme, best.repair_cost):
            needs = f"{best.budget.scheme.gemms} INT8 GEMMs" + f" and {best.failing} repairs" * unproved
            reason = f"native should be faster than the {needs} that this data needs"
            return Native(reason, unproved, proof_gemms)
        return best._replace(proof_gemms=proof_gemms)


def spread(factors: Iterable[NDArray[np.void]]) -> float:
    """The product of the factors' typical deviation over mean. A row of which 1/n counts has √(n − 1)."""
    samples = map(_some_rows, factors)
    return math.prod(_median(rows["deviation"] / np.maximum(rows["mean"], 1e-30)) for rows in samples)


def spread_of_zeros(factors: Iterable[NDArray[np.void]], k: int) -> float:
    """The part of it that no balancing can remove."""
    return math.prod(math.sqrt(max(_median(k / most_nonzeros(_some_rows(x))) - 1, 0)) for x in factors)


def _some_rows(rows: NDArray[np.void]) -> NDArray[np.void]:
    rows = rows.ravel()[:: max(rows.size // SAMPLE_ROWS, 1)]
    return rows.compress(rows["norm"] > 0)


def _median(values: NDArray[np.floating]) -> float:
    return float(np.sort(values)[values.size // 2]) if values.size else 0.0
