"""The cheapest plan that a given proof allows, and what it costs. engine/adp.py gathers the evidence."""

import bisect
import enum
import math

import numpy as np
from numpy.typing import NDArray

from ozaki.core.cache import cached
from ozaki.core.job import OPEN, Job, Levels, Repairs, Trial
from ozaki.planning import budgets, proof
from ozaki.planning.plans import FURTHER_PROOF, Goal, Native, Plan
from ozaki.planning.proof import FEW_REPAIRS, REPAIR_TILE, TILE_DOTS
from ozaki.planning.rows import Summaries, occupancy_bits
from ozaki.schemes.scheme import Budget, Scheme

NATIVE_ENTRY = 27  # INT8 products on top if every entry is repaired: whoever names a scheme wants it used
EXACT_WIDTHS = 240  # of both factors together, past which rounding nothing costs more than repairing all
NEAR_MISS = 1.2  # maxima come from different rows; where they fail by less, each entry's own will pass

BY_MAXIMA = "proved from row and column statistics"
BY_NORMS = "enough moduli for these rows' norms"
PREPARED = "the prepared planes are proved to suffice"
EXACT_PRODUCT = "nothing is rounded but the result"
EXACT_FACTORS = "the factors are exact in this many bits"


class Floor(enum.Enum):
    """What a proof entry by entry bounds |A||B| from."""

    MOMENTS = "row statistics"
    MAGNITUDES = "a product of magnitudes"
    ROOTS = "a product of the magnitudes' roots"


class Search:
    """The plans for a measured job. `nonfinite` counts its entries that meet an Inf or NaN."""

    def __init__(
        self, goal: Goal, job: Job, summaries: Summaries, nonfinite: int = 0, fill: float = 1
    ) -> None:
        self.goal, self.job, self.summaries, self.nonfinite, self.fill = goal, job, summaries, nonfinite, fill
        self.break_even = goal.break_even and goal.break_even.with_fill(fill)
        self.promise, self.ordinary = goal.promise, budgets.ordinary(goal.promise)
        self.parts = (1 + job.kinds[0]) * (1 + job.kinds[1])  # real products in one of this kind
        self.tail = self.break_even.tail if self.break_even else 0
        lines = REPAIR_TILE * FEW_REPAIRS / TILE_DOTS * nonfinite / job.entries
        self.least_repaired = nonfinite and min(lines, 1) + self.tail

    def _plan(self, budget: Budget, reason: str, used: float) -> Plan:
        repairs = self.promise.bound(used), self.nonfinite, self.least_repaired
        return Plan(self.job, budget, reason, self.summaries, *repairs, fill=self.fill)

    def _price(self, failing: int, repaired: float) -> float:
        if self.break_even and repaired:
            return (
                self.break_even.repairing(repaired)
                * self.ordinary.gemms
                / self.break_even.seconds(self.ordinary)
            )
        return self.parts * (self.goal.tile_repair * repaired + NATIVE_ENTRY * failing / self.job.entries)

    def _cost(self, plan: Plan) -> tuple[bool, float]:
        price = self._price(plan.failing or 0, plan.repaired)
        return self.goal.avoid_repairs and bool(plan.repairs), plan.budget.scheme.gemms + price

    def best(self, *plans: Plan | None) -> Plan | None:
        return min(filter(None, plans), key=self._cost, default=None)

    def settles(self, plan: Plan | None) -> bool:
        """Whether the plan is too cheap for a further proof to pay."""
        cheap = False, self.goal.cheap_enough + self._price(self.nonfinite, self.least_repaired)
        return plan is not None and self._cost(plan) <= cheap

    def has_time(self, best: Plan | None, proof: float, least: Scheme | None = None) -> bool:
        """Whether a proof that takes so long could still beat native, and the best plan yet."""
        if not self.break_even:
            return True
        least = least or self.ordinary
        known = self.break_even.seconds(best.budget.scheme, best.repaired) if best else math.inf
        gains = self.goal.avoid_repairs or proof + self.break_even.seconds(least) < known
        return gains and not self.break_even.is_lost(least, proof=proof)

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
        narrow = max(left.width, right.width) <= (max_bits or math.inf)
        narrow = narrow and (left.width + right.width <= EXACT_WIDTHS or self.goal.goes_deep)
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
        usual = (each for each in self.ladder(Floor.MOMENTS) if each.scheme is self.ordinary)
        return any(proof.worst_case(self.promise, each, *self.summaries) < NEAR_MISS for each in usual)

    def may_gain_from_roots(self, best: Plan | None) -> bool:
        if not (self.goal.goes_deep and (ladder := self.ladder(Floor.ROOTS))):
            return False
        least, proof = ladder[0].scheme, self.break_even.by_magnitudes if self.break_even else 0
        is_cheap = best is not None and self._cost(best) <= (False, least.gemms + 2 * FURTHER_PROOF)
        return not is_cheap and self.has_time(best, proof, least)

    def ladder(self, floor: Floor) -> tuple[Budget, ...]:
        """The budgets worth trying on each entry."""
        goal, break_even = self.goal, self.break_even
        rising = budgets.deep if floor is Floor.ROOTS else budgets.for_trials
        ladder = rising(self.promise, *self.summaries, goal.max_bits)
        if floor is Floor.MOMENTS:  # those alone are wanted only for a cheap plan
            ladder = ladder[: bisect.bisect(ladder, goal.cheap_enough, key=lambda each: each.scheme.gemms)]
        if break_even and not goal.avoid_repairs:  # or a plan that is only slow would count as unproved
            ladder = ladder[: bisect.bisect(ladder, False, key=lambda each: break_even.is_lost(each.scheme))]
        return ladder

    def trial(self, floor: Floor) -> Trial:
        magnitudes = None if floor is Floor.MOMENTS else OPEN
        return cached(proof.trial, self.promise, self.ladder(floor), magnitudes, floor is Floor.ROOTS)

    def by_entries(self, floor: Floor, tallies: NDArray[np.int64], levels: Levels | None) -> Plan:
        ladder = self.ladder(floor)
        per_dot = REPAIR_TILE**2 / TILE_DOTS / self.job.entries / occupancy_bits(self.job.shape.k)
        costs = []
        for level, (budget, (failing, dots, lines)) in enumerate(
            zip(ladder, tallies.T.tolist(), strict=False)
        ):
            unproved = failing > self.nonfinite
            share = dots * per_dot + self.tail * bool(lines) if unproved else self.least_repaired
            cost = budget.scheme.gemms + self._price(failing, share)
            costs.append((self.goal.avoid_repairs and unproved, cost, level, failing, share))
            if not unproved:
                break
        *_, level, failing, share = min(costs)
        plan = self._plan(ladder[level], f"proved entry by entry from {floor.value}", 1)
        repairs = Repairs(self.trial(floor), level, levels) if failing > self.nonfinite else None
        return plan._replace(failing=failing, repaired=share, repairs=repairs)

    def against_native(self, best: Plan | None, proof_gemms: int = 0) -> Plan | Native:
        entries, max_bits, break_even = self.job.entries, self.goal.max_bits, self.break_even
        if best is None:
            within = "" if max_bits is None else f" within max_bits={max_bits}"
            return Native(f"no precision{within} proves the promise", True, proof_gemms, max_bits is None)
        unproved = bool(best.failing)
        if break_even and break_even.is_lost(best.budget.scheme, best.repaired):
            needs = f"{best.budget.scheme.gemms} INT8 GEMMs" + f" and {best.failing} repairs" * unproved
            reason = f"native should be faster than the {needs} that this data needs"
            return Native(reason, unproved, proof_gemms, best.failing != self.nonfinite or not unproved)
        if best.failing and best.failing - self.nonfinite > entries / 2 and not break_even:
            return Native(f"{best.failing} of {entries} entries cannot be proved", True, proof_gemms, True)
        return best._replace(proof_gemms=proof_gemms)
