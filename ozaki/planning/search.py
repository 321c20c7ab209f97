"""The search for the cheapest plan that each kind of proof allows. engine/adp.py runs the proofs.

Costs are counted in real INT8 products of the full size.
"""

import bisect
import enum
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.cache import cached
from ozaki.core.job import OPEN, Job, Levels, Repairs, Trial
from ozaki.planning import budgets, proof
from ozaki.planning.plans import PROOF_GEMMS, Goal, Native, Plan
from ozaki.planning.proof import FEW_REPAIRS, REPAIR_TILE, TILE_DOTS
from ozaki.planning.rows import Summaries, occupancy_bits
from ozaki.schemes.scheme import Budget, Scheme

# A caller who names a scheme wants it used, so a plan that repairs every entry is charged this much extra.
REPAIR_PENALTY_GEMMS = 27
# If the factors' widths add up to more bits than this, rounding nothing costs more than repairing everything.
MOST_EXACT_WIDTH = 240
# A summary's maxima come from different rows. If they miss the test by less than this factor, each entry's
# own figures will pass it.
NEAR_MISS = 1.2

# These are the reasons that a report gives for a budget.
BY_MAXIMA = "proved from row and column statistics"
BY_NORMS = "enough moduli for these rows' norms"
PREPARED = "the prepared planes are proved to suffice"
EXACT_PRODUCT = "nothing is rounded but the result"
EXACT_FACTORS = "the factors are exact in this many bits"


class Floor(enum.Enum):
    """The source of the lower bound on |A||B| in a proof entry by entry. Reports quote the values."""

    MOMENTS = "row statistics"
    MAGNITUDES = "a product of magnitudes"
    ROOTS = "a product of the magnitudes' roots"


class EntryProof(NamedTuple):
    """A proof entry by entry: its floor, the budgets that it tries, and the prove stage's constants."""

    floor: Floor
    ladder: tuple[Budget, ...]
    trial: Trial


class _Cost(NamedTuple):
    """The key by which plans are ranked. Those with repairs that the caller wants to avoid come last."""

    has_unwanted_repairs: bool
    gemms: float


class _Choice(NamedTuple):
    """A level of a ladder, with its cost, the entries that fail there and their share of a native product."""

    cost: _Cost
    level: int
    failing: int
    repaired: float


class Search:
    """Makes and compares the plans for a job whose factors have been measured.

    `nonfinite` is the number of entries that meet an Inf or NaN, which every plan must repair. `fill` is the
    share of the product's blocks in which neither factor is all zero.
    """

    def __init__(
        self, goal: Goal, job: Job, summaries: Summaries, nonfinite: int = 0, fill: float = 1
    ) -> None:
        self.goal = goal
        self.job = job
        self.summaries = summaries
        self.nonfinite = nonfinite
        self.fill = fill
        self.promise = goal.promise
        self.ordinary = budgets.ordinary(goal.promise)
        self.break_even = goal.break_even.with_fill(fill) if goal.break_even else None
        self._tail = self.break_even.tail if self.break_even else 0
        # Non-finite entries fill whole rows or columns, each of which makes a whole line of tiles native.
        in_lines = REPAIR_TILE * FEW_REPAIRS / TILE_DOTS * nonfinite / job.entries
        self._nonfinite_share = min(in_lines, 1) + self._tail if nonfinite else 0

    def _plan(self, budget: Budget, reason: str, used: float) -> Plan:
        """Returns the plan for a budget under which no finite entry takes over `used` of its tolerance."""
        return Plan(
            self.job,
            budget,
            reason,
            self.summaries,
            bound=self.promise.bound(used),
            failing=self.nonfinite,
            repaired=self._nonfinite_share,
            fill=self.fill,
        )

    def _repair_gemms(self, failing: int, repaired: float) -> float:
        """Returns the cost of repairing `failing` entries, which take `repaired` of native's work."""
        if self.break_even and repaired:
            seconds = self.break_even.repair_seconds(repaired)
            return seconds * self.ordinary.gemms / self.break_even.seconds(self.ordinary)
        real_products = 2 ** sum(self.job.kinds)
        penalty = REPAIR_PENALTY_GEMMS * failing / self.job.entries
        return real_products * (self.goal.tile_repair * repaired + penalty)

    def _cost(self, plan: Plan) -> _Cost:
        """Returns the key that ranks a plan: whether it has unwanted repairs, and then its INT8 products."""
        gemms = plan.budget.scheme.gemms + self._repair_gemms(plan.failing or 0, plan.repaired)
        return _Cost(self.goal.avoid_repairs and bool(plan.repairs), gemms)

    def best(self, *plans: Plan | None) -> Plan | None:
        """Returns the cheapest of the plans that are not None, or None if there is no such plan."""
        return min(filter(None, plans), key=self._cost, default=None)

    def settles(self, plan: Plan | None) -> bool:
        """Returns whether there is a plan, and it is too cheap for a further proof to pay."""
        cheap = self.goal.cheap_gemms + self._repair_gemms(self.nonfinite, self._nonfinite_share)
        return plan is not None and self._cost(plan) <= _Cost(has_unwanted_repairs=False, gemms=cheap)

    def has_time(self, best: Plan | None, proof: float, least: Scheme | None = None) -> bool:
        """Returns whether a further proof of `proof` seconds could still beat native and the best plan yet.

        `least` is the cheapest scheme that the proof could give, by default the ordinary one.
        """
        if not self.break_even:
            return True
        least = least or self.ordinary
        best_seconds = self.break_even.seconds(best.budget.scheme, best.repaired) if best else math.inf
        gains = self.goal.avoid_repairs or proof + self.break_even.seconds(least) < best_seconds
        return gains and not self.break_even.is_lost(least, proof=proof)

    def exact(self) -> Plan:
        """Returns the plan for accuracy="exact", under which only the result is rounded."""
        return self._plan(budgets.exact(self.promise, *self.summaries), EXACT_PRODUCT, used=0)

    def fixed_point(self) -> Plan:
        """Returns Ozaki-II's plan for a number of bits, with just enough moduli for the measured norms."""
        left, right = self.summaries
        return self._plan(budgets.fixed_point(self.promise, (left.norm, right.norm)), BY_NORMS, used=0)

    def by_maxima(self) -> Plan | None:
        """Returns a plan that the two summaries alone prove, or None if they prove none.

        It takes a budget that reuses a prepared factor's planes if it can, and otherwise a cheap one.
        """
        promise, max_bits = self.promise, self.goal.max_bits
        left, right = self.summaries
        for budget in self.goal.prepared_budgets(self.job):
            used = proof.worst_case(promise, budget, left, right)
            if used <= 1:
                return self._plan(budget, PREPARED, used)

        is_allowed = max(left.width, right.width) <= (max_bits or math.inf)
        is_affordable = left.width + right.width <= MOST_EXACT_WIDTH or self.goal.allows_deep_budgets
        exact = budgets.exact(promise, left, right) if is_allowed and is_affordable else None
        # The exact budget is taken at once if it costs no more than the ordinary one. Without a floor, no
        # budget that rounds anything is proved, unless a factor is all zero.
        has_floor = proof.floor_share(promise.accuracy, left, right) > proof.LEAST_FLOOR_SHARE
        may_round = has_floor or not (left.norm and right.norm)
        if may_round and (not exact or exact.scheme.gemms > self.ordinary.gemms):
            for budget in budgets.ladder(promise, left, right, max_bits):
                if exact and budget.scheme.gemms >= exact.scheme.gemms:
                    break
                used = proof.worst_case(promise, budget, left, right)
                if used <= 1:
                    return self._plan(budget, BY_MAXIMA, used)
        return self._plan(exact, EXACT_FACTORS, used=0) if exact else None

    def is_near_miss(self, best: Plan | None) -> bool:
        """Returns whether a proof entry by entry would surely bring the budget down to the ordinary one."""
        if best and best.budget.scheme.gemms <= self.ordinary.gemms:
            return False
        ordinary = (each for each in self.ladder(Floor.MOMENTS) if each.scheme is self.ordinary)
        return any(proof.worst_case(self.promise, each, *self.summaries) < NEAR_MISS for each in ordinary)

    def may_gain_from_roots(self, best: Plan | None) -> bool:
        """Returns whether the proof from fourth roots, with its large budgets, could beat the best plan."""
        if not self.goal.allows_deep_budgets:
            return False
        ladder = self.ladder(Floor.ROOTS)
        if not ladder:
            return False
        least = ladder[0].scheme
        cheap = _Cost(has_unwanted_repairs=False, gemms=least.gemms + 2 * PROOF_GEMMS)
        if best is not None and self._cost(best) <= cheap:
            return False
        return self.has_time(best, self.break_even.by_magnitudes if self.break_even else 0, least)

    def ladder(self, floor: Floor) -> tuple[Budget, ...]:
        """Returns the budgets that are worth trying on each entry with this floor, cheapest first."""
        goal, break_even = self.goal, self.break_even
        make_ladder = budgets.deep if floor is Floor.ROOTS else budgets.trial_ladder
        ladder = make_ladder(self.promise, *self.summaries, goal.max_bits)
        if floor is Floor.MOMENTS:
            # The moments are tried alone only in the hope of a cheap plan.
            ladder = ladder[: bisect.bisect(ladder, goal.cheap_gemms, key=lambda each: each.scheme.gemms)]
        if break_even and not goal.avoid_repairs:
            # Budgets that lose to native are left out. They stay for a caller who hears of fallbacks, or a
            # product that is only slow would be reported as unproved.
            ladder = ladder[: bisect.bisect(ladder, False, key=lambda each: break_even.is_lost(each.scheme))]
        return ladder

    def entry_proof(self, floor: Floor) -> EntryProof | None:
        """Returns the proof that tests each entry against `ladder(floor)`, or None if that is empty."""
        if not (ladder := self.ladder(floor)):
            return None
        magnitudes = None if floor is Floor.MOMENTS else OPEN
        trial = cached(proof.trial, self.promise, ladder, magnitudes, floor is Floor.ROOTS)
        return EntryProof(floor, ladder, trial)

    def by_entries(self, entry_proof: EntryProof, tallies: NDArray[np.int64], levels: Levels | None) -> Plan:
        """Returns the plan at the level where INT8 products and repairs together cost least.

        `tallies` and `levels` are what the prove stage found for the proof. See `proof.TALLIES`.
        """
        floor, ladder, trial = entry_proof
        share_per_dot = REPAIR_TILE**2 / TILE_DOTS / self.job.entries / occupancy_bits(self.job.shape.k)
        chosen = None
        for level, budget in enumerate(ladder):
            if chosen and chosen.cost <= _Cost(has_unwanted_repairs=False, gemms=budget.scheme.gemms):
                break  # From here on, the INT8 products alone cost at least as much as the best level.
            failing, dots, whole_squares = tallies[:, level].tolist()
            unproved = failing > self.nonfinite
            if unproved:
                repaired = dots * share_per_dot + (self._tail if whole_squares else 0)
            else:
                repaired = self._nonfinite_share
            gemms = budget.scheme.gemms + self._repair_gemms(failing, repaired)
            cost = _Cost(self.goal.avoid_repairs and unproved, gemms)
            if not chosen or cost < chosen.cost:
                chosen = _Choice(cost, level, failing, repaired)
            if not unproved:
                break
        assert chosen
        plan = self._plan(ladder[chosen.level], f"proved entry by entry from {floor.value}", used=1)
        repairs = Repairs(trial, chosen.level, levels) if chosen.failing > self.nonfinite else None
        return plan._replace(failing=chosen.failing, repaired=chosen.repaired, repairs=repairs)

    def against_native(self, best: Plan | None, proof_gemms: int = 0) -> Plan | Native:
        """Returns the final decision: the best plan, or `Native` if there is none or it is not worth running.

        Where times are estimated, a plan must beat native's. Otherwise it must prove half of the entries.
        """
        if best is None:
            max_bits = self.goal.max_bits
            within = "" if max_bits is None else f" within max_bits={max_bits}"
            reason = f"no precision{within} proves the promise"
            return Native(reason, unproved=True, proof_gemms=proof_gemms, is_expensive=max_bits is None)
        if self.break_even:
            if self.break_even.is_lost(best.budget.scheme, best.repaired):
                needs = f"{best.budget.scheme.gemms} INT8 GEMMs"
                if best.failing:
                    needs += f" and {best.failing} repairs"
                repairs_only_nonfinite = bool(best.failing) and best.failing == self.nonfinite
                return Native(
                    f"native should be faster than the {needs} that this data needs",
                    unproved=bool(best.failing),
                    proof_gemms=proof_gemms,
                    is_expensive=not repairs_only_nonfinite,
                )
        elif best.failing and best.failing - self.nonfinite > self.job.entries / 2:
            reason = f"{best.failing} of {self.job.entries} entries cannot be proved"
            return Native(reason, unproved=True, proof_gemms=proof_gemms, is_expensive=True)
        return best._replace(proof_gemms=proof_gemms)
