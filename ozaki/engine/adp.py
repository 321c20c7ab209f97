"""Automatic dynamic precision (ADP), for data that the selection does not settle.

It gathers ever costlier evidence, until no more can pay. In order of cost, the proofs are: maxima over rows;
each entry against the rows' moments; the maxima again after balancing; each entry against a product of
magnitudes; and where FP64 is weak, against a product of their roots. What the best budget leaves is repaired,
unless multiplying everything natively is cheaper.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from ozaki.core.job import Factor, Job
from ozaki.engine import build
from ozaki.engine.entry_proofs import EntryProofs
from ozaki.engine.run import Run
from ozaki.planning import balance
from ozaki.planning.plans import Goal, Native, Plan
from ozaki.planning.rows import FIGURES, ROW, Summaries, Summary
from ozaki.planning.search import Floor, Search
from ozaki.planning.selection import MOMENTS_REACH, Selection
from ozaki.schemes.scheme import MAGNITUDES

TOO_EXPENSIVE = Native(
    "native should be faster than the further proof that this data needs", is_expensive=True
)


class Evidence:
    """A measured job, on which further proofs can be run.

    What measuring left on the device is brought to the host when it is first asked for.
    """

    def __init__(self, proofs: EntryProofs, goal: Goal, selection: Selection) -> None:
        self.proofs = proofs
        self.run = proofs.run
        self.job = proofs.job
        self.goal = goal
        self.selection = selection

    @functools.cached_property
    def rows(self) -> list[NDArray[np.void]]:
        """Returns the measured records of each factor's rows, shaped batch × rows."""
        return _download_rows(self.run, self.job)

    @functools.cached_property
    def search(self) -> Search:
        """Returns the search for this job's cheapest plan, with its non-finite entries counted."""
        summaries = self.selection.summaries
        nonfinite = 0
        if any(summary.nonfinite for summary in summaries):
            finite_rows, finite_columns = (records["nonfinite"] == 0 for records in self.rows)
            nonfinite = self.job.entries - self.job.entries_among(finite_rows, finite_columns)
        return Search(self.goal, self.job, summaries, nonfinite, self.selection.fill)

    def balanced(self) -> "Evidence | None":
        """Balances the factors along k and measures them again.

        Returns the evidence for the balanced job, or None if balancing does not make its norms smaller.
        """
        if self.job.gram:
            return None  # The factors are the same matrix, so neither is graded against the other.
        run = self.run
        mark = run.mark()
        left, right = self.job.left.stack, self.job.right.stack
        columns = self._measure("columns'", Factor(left.transposed()), Factor(right.transposed()))
        shifts = balance.shifts(_download_rows(run, columns))
        run.release(mark)
        if shifts is None:
            return None
        left_shifts = run.upload("left shifts", shifts)
        right_shifts = run.upload("right shifts", -shifts)
        job = self._measure("balanced", Factor(left, shifts=left_shifts), Factor(right, shifts=right_shifts))
        if balance.is_worth_keeping(self.rows, _download_rows(run, job)):
            summaries = download_summary(run, job.left), download_summary(run, job.right)
            proofs = EntryProofs(run, job, "balanced")
            return Evidence(proofs, self.goal, self.selection._replace(summaries=summaries))
        run.release(mark)
        return None

    def prove_each_entry(self, floor: Floor) -> Plan | None:
        """Proves each entry against this lower bound on |A||B|, and returns the cheapest plan found.

        Returns None, and runs nothing, if no budget is worth trying.
        """
        if not (entry_proof := self.search.entry_proof(floor)):
            return None
        return self.search.by_entries(entry_proof, *self.proofs.findings(entry_proof.trial))

    def _measure(self, name: str, left: Factor, right: Factor) -> Job:
        """Measures other views of the same two factors, and returns the job that has them."""
        job = self.job._replace(left=left, right=right)
        return self.run.execute(build.measurement, self.run.card, job, f"{name} tables")


def _download_rows(run: Run, job: Job) -> list[NDArray[np.void]]:
    """Returns the measured records of each factor's rows, shaped batch × rows."""
    tables = []
    for factor in job.left, job.right:
        assert factor.rows
        tables.append(run.download(factor.rows, ROW, (*factor.stack.batch_shape, factor.stack.rows)))
    return tables


def download_summary(run: Run, factor: Factor) -> Summary:
    """Returns the maxima over a measured factor's rows."""
    assert factor.summary
    return Summary._make(run.download(factor.summary, float, (FIGURES,)).tolist())


@np.errstate(all="ignore")
def plan(evidence: Evidence) -> Plan | Native:
    """Returns the cheapest plan that the proofs worth making allow, or else why the product is native."""
    goal, job, search = evidence.goal, evidence.job, evidence.search
    if goal.promise.accuracy == "exact":
        best = search.exact()
        if best.budget.scheme.gemms > 1.5 * search.ordinary.gemms and (balanced := evidence.balanced()):
            # Smaller norms may come with wider rows, so the balanced plan is not always the cheaper one.
            return search.best(best, balanced.search.exact()) or best
        return best
    if goal.is_fixed_point:
        return search.fixed_point()
    # The BLAS may spread an Inf or NaN through the zeros of a triangular factor, which repairs never do.
    if search.nonfinite == job.entries and not job.triangular:
        return Native("every entry meets an Inf or NaN", unproved=True)
    if goal.promise.accuracy == "entrywise":
        return _plan_entrywise(evidence)
    return search.against_native(search.by_maxima())


def plan_without_repairs(goal: Goal, job: Job, summaries: Summaries) -> Plan | Native:
    """Returns the plan for a group of products if the maxima over rows settle all of them.

    A group cannot be repaired as a whole, so otherwise the result is `Native`, and its members go one by one.
    """
    search = Search(goal, job, summaries)
    if not any(summary.nonfinite for summary in summaries):
        if goal.is_fixed_point:
            return search.fixed_point()
        if goal.promise.accuracy == "exact":
            return search.exact()
        best = search.by_maxima()
        if best and search.settles(best):
            return best
    return Native("its members need proofs of their own")


def _plan_entrywise(evidence: Evidence) -> Plan | Native:
    """Does the work of `plan` for the default accuracy, by trying each proof in order of cost."""
    search = evidence.search
    break_even = search.break_even
    graded = evidence.selection.graded

    best = search.by_maxima()
    if search.settles(best) and (break_even or not search.is_near_miss(best)):
        return search.against_native(best)

    seconds = break_even.by_moments if break_even else 0
    if evidence.selection.spread < MOMENTS_REACH and search.has_time(best, seconds):
        best = search.best(best, evidence.prove_each_entry(Floor.MOMENTS))
    if search.settles(best):
        return search.against_native(best)

    # `further` is the best plan from the proofs that follow, which use the balanced job if there is one.
    may_balance = not break_even or (graded and search.has_time(best, break_even.balancing))
    balanced = evidence.balanced() if may_balance else None
    further = balanced.search.by_maxima() if balanced else None

    proof_gemms = 0
    seconds = break_even.by_magnitudes if break_even else 0
    if not search.settles(further) and search.has_time(best, seconds):
        latest = balanced or evidence
        further = search.best(further, latest.prove_each_entry(Floor.MAGNITUDES))
        proof_gemms += MAGNITUDES.scheme.gemms
        if latest.search.may_gain_from_roots(search.best(best, further)):
            further = search.best(further, latest.prove_each_entry(Floor.ROOTS))
            proof_gemms += MAGNITUDES.scheme.gemms
    if further and balanced:
        further = further._replace(reason=f"{further.reason}, after balancing along k")
    best = search.best(best, further)

    if break_even and not proof_gemms and (not best or break_even.is_lost(best.budget.scheme, best.repaired)):
        return TOO_EXPENSIVE
    outcome = search.against_native(best, proof_gemms)
    skipped_balancing = graded and not may_balance
    if skipped_balancing and isinstance(outcome, Native):
        # Balancing might have proved the product, so this is a choice for speed and not a fallback.
        return outcome._replace(unproved=False)
    return outcome
