"""The search for the cheapest budget that provably keeps an error bound.

In order of cost, the proofs are: maxima over rows; each entry against the rows' moments; the maxima again
after balancing; each entry against an INT8 product of magnitudes. What the best budget leaves is repaired,
unless multiplying everything natively is cheaper.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from ozaki import pipeline
from ozaki.job import FEW_REPAIRS, REPAIR_TILE, Factor, Job, Native, Plan, Trial
from ozaki.planning import budgets, proof
from ozaki.planning.balance import balance, shifted
from ozaki.planning.proof import Promise
from ozaki.planning.rival import TILE_REPAIR, Rival
from ozaki.planning.rows import Summary, most_nonzeros
from ozaki.schemes.scheme import Budget
from ozaki.settings import Settings

# Costs are counted in full-size real INT8 products.
NATIVE_ENTRY = 27  # to compute every entry natively; it makes fewer repairs cheaper within a tile too
FURTHER_PROOF = 2  # about what the product of magnitudes costs, with its encoding and its verdict
NEAR_MISS = 1.2  # maxima come from different rows; where they fail by less, each entry's own will pass

# Limits on the product of the factors' spreads.
MOMENTS_REACH = 0.9  # from 1 on, the moments prove nothing
CONCENTRATED = 6  # past this, data is sparse, graded or wild

SAMPLE_ROWS = 256
EXACT_FACTORS = "the factors are exact in this many bits"
HOPELESS = "native should be faster, as a sample of the entries shows"


class Search:
    """Tries ever dearer proofs, until the best plan so far is too cheap for the next one to pay."""

    def __init__(self, job: Job, promise: Promise, settings: Settings, rival: Rival | None) -> None:
        self.job, self.promise, self.settings, self.rival = job, promise, settings, rival
        self.max_bits = settings.max_bits
        self.avoid_repairs = settings.fallback != "native"
        self.ordinary = budgets.ordinary(promise)
        self.parts = (1 + job.kinds[0]) * (1 + job.kinds[1])  # real products in one of this kind
        self.cheap_enough = self.ordinary.gemms + FURTHER_PROOF * (1 + any(job.kinds))
        self.nonfinite = pipeline.nonfinite_entries(job)
        self.nonfinite_repair = self.parts * TILE_REPAIR * min(REPAIR_TILE * self.nonfinite / job.entries, 1)
        self.near_miss, self.proof_gemms = False, 0

    def run(self) -> Plan | Native:
        job = self.job
        if self.nonfinite == job.entries:
            return Native("every entry meets an Inf or NaN", unproved=True)
        best, rival = self.by_maxima(), self.rival
        if self.promise.accuracy != "entrywise" or (self.settled(best) and not self.near_miss):
            return self._against_native(best)
        if rival and not rival.leaves_time(self.ordinary, magnitudes=False):
            return self._without_further_proof(best, rival)
        spread = _spread(job, job.left, job.right)
        if spread < MOMENTS_REACH:
            best = self._better(best, self._by_entries(magnitudes=False))
        if self.settled(best):
            return self._against_native(best)
        if rival and not rival.leaves_time(self.ordinary, magnitudes=True):
            return self._without_further_proof(best, rival)
        concentrated = spread > CONCENTRATED
        if (
            rival
            and (concentrated or rival.is_worth_a_sample())
            and self._sample_is_hopeless(rival, concentrated)
        ):
            return Native(HOPELESS, unproved=True)
        return self._against_native(self._dearer_proofs(best, may_balance=concentrated or not rival))

    def _without_further_proof(self, best: Plan | None, rival: Rival) -> Plan | Native:
        if best is None or rival.beats(best.budget.scheme, best.repair):
            return Native("native should be faster than the further proof that this data needs")
        return self._against_native(best)

    def _against_native(self, best: Plan | None) -> Plan | Native:
        entries, proof_gemms = self.job.entries, self.proof_gemms
        if best is None:
            within = "" if self.max_bits is None else f" within max_bits={self.max_bits}"
            return Native(f"no budget{within} proves the promise", True, proof_gemms)
        unproved = bool(best.failing)
        if best.failing and best.failing - self.nonfinite > entries / 2:
            return Native(f"{best.failing} of {entries} entries cannot be proved", True, proof_gemms)
        if self.rival and self.rival.beats(best.budget.scheme, best.repair):
            needs = f"{best.budget.scheme.gemms} INT8 GEMMs" + f" and {best.failing} repairs" * unproved
            return Native(
                f"native should be faster than the {needs} that this data needs", unproved, proof_gemms
            )
        return best._replace(proof_gemms=proof_gemms) if proof_gemms else best

    def _sample_is_hopeless(self, rival: Rival, concentrated: bool) -> bool:
        """Whether the product of a few rows and columns, planned alone, already loses to native."""
        job = self.job
        if self.avoid_repairs or job.shape.m * job.shape.n < (4 * SAMPLE_ROWS) ** 2:
            return False
        must_balance = not rival.leaves_time(self.ordinary, magnitudes=True, concentrated=concentrated)
        if must_balance and _spread_of_zeros(job, job.left, job.right) > CONCENTRATED:
            return True
        with job.sampled(SAMPLE_ROWS) as sample:
            if must_balance:
                balanced = shifted(sample)
                pipeline.measure(sample, balanced, wait=False)
                return not balanced or _spread(sample, *balanced) > CONCENTRATED
            pipeline.measure(sample, (sample.left, sample.right))
            search = Search(sample, self.promise, self.settings, None)
            best = search._dearer_proofs(search.by_maxima(), may_balance=concentrated)
        # A sample scatters failures that may really share their tiles, so they get the lowest price.
        return best is None or rival.beats(
            best.budget.scheme, self.parts * TILE_REPAIR * (best.failing or 0) / sample.entries
        )

    def _dearer_proofs(self, best: Plan | None, may_balance: bool) -> Plan | None:
        job, factors = self.job, (self.job.left, self.job.right)
        balanced = may_balance and balance(job)
        further = self.by_maxima() if balanced else None
        if not self.settled(further):
            self.proof_gemms = 1
            further = self._better(further, self._by_entries(magnitudes=True))
        if further is None or self._better(best, further) is best:
            job.left, job.right = factors
            return best
        return further._replace(reason=further.reason + ", after balancing along k" * balanced)

    def _cost(self, plan: Plan) -> tuple[bool, float]:
        return self.avoid_repairs and plan.trial is not None, plan.budget.scheme.gemms + plan.repair

    def _better(self, first: Plan | None, second: Plan | None) -> Plan | None:
        return min(filter(None, (first, second)), key=self._cost, default=None)

    def settled(self, plan: Plan | None) -> bool:
        return plan is not None and self._cost(plan) <= (False, self.cheap_enough + self.nonfinite_repair)

    def _plan(self, budget: Budget, reason: str, used: float) -> Plan:
        """`used` is the most of the tolerance that an entry takes."""
        bound = (
            None
            if isinstance(self.promise.accuracy, int)
            else 1 + used * (4 * math.sqrt(self.promise.least_k) - 1)
        )
        return Plan(budget, reason, bound, self.nonfinite, self.nonfinite_repair)

    def by_maxima(self) -> Plan | None:
        promise, (left, right) = self.promise, self.job.summaries
        for budget in self._prepared_budgets():
            if (used := proof.worst_case(promise, budget, left, right)) <= 1:
                return self._plan(budget, "the prepared planes are proved to suffice", used)
        # Rounding nothing is taken whenever it costs no more than ordinary data does.
        exact = self._exact_budget(left, right)
        if exact and exact.scheme.gemms <= self.ordinary.gemms:
            return self._plan(exact, EXACT_FACTORS, 0)
        for budget in budgets.ladder(promise, left, right, self.max_bits):
            if exact and budget.scheme.gemms >= exact.scheme.gemms:
                break
            if (used := proof.worst_case(promise, budget, left, right)) <= 1:
                return self._plan(budget, "proved from row and column statistics", used)
            if used == math.inf:  # no floor, at any budget
                break
            self.near_miss |= used < NEAR_MISS and budget.scheme is self.ordinary and not self.rival
        return exact and self._plan(exact, EXACT_FACTORS, 0)

    def _prepared_budgets(self) -> list[Budget]:
        job = self.job
        if self.max_bits is not None or not (job.left.budget or job.right.budget):
            return []
        made_for = sorted(filter(None, (job.left.budget, job.right.budget)), key=lambda each: each.left)
        alike = [(each, budgets.of_kinds(each, job.kinds)) for each in made_for]
        return [
            new for old, new in alike if old.left == new.left and new.scheme.method == self.promise.method
        ]

    def _exact_budget(self, left: Summary, right: Summary) -> Budget | None:
        if max(left.width, right.width) > (self.max_bits or math.inf) or left.width + right.width > 240:
            return None
        return budgets.exact(self.promise, left, right)

    def _by_entries(self, magnitudes: bool) -> Plan | None:
        job, promise = self.job, self.promise
        # Levels under the ordinary one seldom pass, and the moments alone are wanted only for a cheap plan.
        most = math.inf if magnitudes else self.cheap_enough
        rising = budgets.ladder(promise, *job.summaries, self.max_bits)
        worthwhile = itertools.takewhile(lambda budget: budget.scheme.gemms <= most, rising)
        ladder = [each for each in worthwhile if each.scheme.gemms >= self.ordinary.gemms][: proof.LEVELS - 1]
        if not ladder:
            return None
        left, right = (pipeline.rows_of(job, factor) for factor in (job.left, job.right))
        trial = Trial(
            job.workspace.upload(proof.row_terms(promise, left, [budget.left.room for budget in ladder])),
            job.workspace.upload(proof.row_terms(promise, right, [budget.right.room for budget in ladder])),
            proof.level_factors(promise, ladder),
            magnitudes,
        )
        tallies, levels = pipeline.prove(job, trial)
        reason = "proved entry by entry from " + (
            "a product of magnitudes" if magnitudes else "row statistics"
        )
        plans: list[Plan] = []
        for level, (budget, (failing, dots)) in enumerate(zip(ladder, tallies.T.tolist(), strict=False)):
            plan = self._plan(budget, reason, 1)
            if failing > self.nonfinite:
                repair = (
                    dots * TILE_REPAIR * REPAIR_TILE**2 / FEW_REPAIRS + failing * NATIVE_ENTRY
                ) / job.entries
                plan = plan._replace(
                    failing=failing, repair=self.parts * repair, trial=trial, level=level, levels=levels
                )
            plans.append(plan)
            if plan.trial is None:
                break
        return min(plans, key=self._cost)


def _spread(job: Job, *factors: Factor) -> float:
    """The product of the factors' typical deviation over mean. A row of which 1/n counts has √(n − 1)."""
    samples = (_some_rows(job, factor) for factor in factors)
    return math.prod(_median(rows["deviation"] / np.maximum(rows["mean"], 1e-30)) for rows in samples)


def _spread_of_zeros(job: Job, *factors: Factor) -> float:
    """The part of it that no balancing can remove."""
    samples = (_some_rows(job, factor) for factor in factors)
    return math.prod(math.sqrt(max(_median(job.shape.k / most_nonzeros(rows)) - 1, 0)) for rows in samples)


def _some_rows(job: Job, factor: Factor) -> NDArray[np.void]:
    rows = pipeline.rows_of(job, factor).ravel()
    rows = rows[:: max(rows.size // SAMPLE_ROWS, 1)]
    return rows.compress(rows["norm"] > 0)


def _median(values: NDArray[np.floating]) -> float:
    return float(np.sort(values)[values.size // 2]) if values.size else 0.0
