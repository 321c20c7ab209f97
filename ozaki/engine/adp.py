"""ADP, for data that the selection does not settle: gathers ever costlier evidence, until no more can pay.

In order of cost, the proofs are: maxima over rows; each entry against the rows' moments; the maxima again
after balancing; each entry against a product of magnitudes; and where FP64 is weak, against one of their
roots. What the best budget leaves is repaired, unless multiplying everything natively is cheaper.
"""

import contextlib
import functools

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import OutOfMemory
from ozaki.core.job import Factor, Job, Levels, Repairs
from ozaki.core.stack import Window
from ozaki.engine import build
from ozaki.engine.run import Run
from ozaki.planning import balance, proof
from ozaki.planning.plans import Goal, Native, Plan
from ozaki.planning.rows import FIGURES, ROW, Summaries, Summary
from ozaki.planning.search import Floor, Search
from ozaki.planning.selection import MOMENTS_REACH, Selection
from ozaki.schemes.scheme import MAGNITUDES

SURE_WORKSPACE = 2**26  # the smallest block of any scheme fits in this
TOO_EXPENSIVE = Native(
    "native should be faster than the further proof that this data needs", is_expensive=True
)


class Evidence:
    """A measured job. What is on the device is brought to the host when it is first asked for."""

    def __init__(self, run: Run, goal: Goal, job: Job, name: str, selection: Selection) -> None:
        self.run, self.goal, self.job, self.name, self.selection = run, goal, job, name, selection

    def measured(self, name: str, left: Factor, right: Factor) -> Job:
        """With other views of the same factors."""
        job = self.job._replace(left=left, right=right)
        return self.run.execute(build.measurement, self.run.card, job, f"{name} tables")

    @functools.cached_property
    def rows(self) -> list[NDArray[np.void]]:
        return _rows(self.run, self.job)

    @functools.cached_property
    def search(self) -> Search:
        job, summaries, nonfinite = self.job, self.selection.summaries, 0
        if summaries[0].nonfinite or summaries[1].nonfinite:
            nonfinite = job.entries - job.entries_among(*(side["nonfinite"] == 0 for side in self.rows))
        return Search(self.goal, job, summaries, nonfinite, self.selection.fill)

    def balanced(self) -> "Evidence | None":
        """The job balanced along k; None if that would not make its norms smaller."""
        run, job, mark = self.run, self.job, self.run.mark()
        if job.gram:
            return None  # the factors are the same matrix
        left, right = job.left.stack, job.right.stack
        columns = self.measured("columns'", Factor(left.transposed()), Factor(right.transposed()))
        shifts = balance.shifts(_rows(run, columns))
        run.release(*mark)
        if shifts is None:
            return None
        up, down = run.upload("left shifts", shifts), run.upload("right shifts", -shifts)
        other = self.measured("balanced", Factor(left, shifts=up), Factor(right, shifts=down))
        if balance.is_worth_keeping(self.rows, _rows(run, other)):
            summaries = summary(run, other.left), summary(run, other.right)
            return Evidence(run, self.goal, other, "balanced", self.selection._replace(summaries=summaries))
        run.release(*mark)
        return None

    def by_entries(self, floor: Floor) -> Plan | None:
        run, job, shape = self.run, self.job, self.job.shape
        if not self.search.ladder(floor):
            return None
        name, trial = f"{self.name} {floor.name.lower()}", self.search.trial(floor)
        tallies, levels = run.upload(f"{name} tallies", np.zeros(proof.TALLIES, np.int64)), None
        if 4 * (size := shape.count * shape.m * shape.n) + SURE_WORKSPACE <= run.spare:
            with contextlib.suppress(OutOfMemory):
                whole = Window(0, shape.batch, range(shape.m), range(shape.n))
                levels = Levels(run.take(f"{name} levels", size), whole)
        run.execute(build.proving, run.card, job, Repairs(trial, 0, levels), tallies)
        return self.search.by_entries(floor, run.download(tallies, "q", proof.TALLIES), levels)


def _rows(run: Run, job: Job) -> list[NDArray[np.void]]:
    """Each factor's, shaped batch × rows."""
    return [run.download(x.rows, ROW, (*x.stack.batch_shape, x.stack.rows)) for x in job[:2]]


def summary(run: Run, factor: Factor) -> Summary:
    return Summary._make(run.download(factor.summary, float, (FIGURES,)).tolist())


@np.errstate(all="ignore")
def plan(evidence: Evidence) -> Plan | Native:
    goal, job, found = evidence.goal, evidence.job, evidence.search
    if goal.promise.accuracy == "exact":
        best = found.exact()
        if best.budget.scheme.gemms > 1.5 * found.ordinary.gemms and (balanced := evidence.balanced()):
            return found.best(best, balanced.search.exact()) or best  # smaller norms may come with wider rows
        return best
    if goal.is_fixed_point:
        return found.fixed_point()
    # The BLAS may spread an Inf or NaN through the zeros of a triangular factor, which repairs never do.
    if found.nonfinite == job.entries and not job.triangular:
        return Native("every entry meets an Inf or NaN", unproved=True)
    if goal.promise.accuracy == "entrywise":
        return _entrywise(evidence)
    return found.against_native(found.by_maxima())


def plan_without_repairs(goal: Goal, job: Job, summaries: Summaries) -> Plan | Native:
    """For a group: the plan for data so well-behaved that maxima over rows settle everything."""
    found, best = Search(goal, job, summaries), None
    if not any(side.nonfinite for side in summaries):
        if goal.promise.accuracy == "exact" or goal.is_fixed_point:
            return found.fixed_point() if goal.is_fixed_point else found.exact()
        best = found.by_maxima()
    return best if best and found.settles(best) else Native("its members need proofs of their own")


def _entrywise(evidence: Evidence) -> Plan | Native:
    found, break_even, (*_, spread, graded) = evidence.search, evidence.search.break_even, evidence.selection
    best = found.by_maxima()
    if found.settles(best) and (break_even or not found.is_near_miss(best)):
        return found.against_native(best)
    if spread < MOMENTS_REACH and found.has_time(best, break_even.by_moments if break_even else 0):
        best = found.best(best, evidence.by_entries(Floor.MOMENTS))
    if found.settles(best):
        return found.against_native(best)

    may_balance = not break_even or (graded and found.has_time(best, break_even.balancing))
    balanced = evidence.balanced() if may_balance else None
    further, gemms = balanced.search.by_maxima() if balanced else None, 0
    if not found.settles(further) and found.has_time(best, break_even.by_magnitudes if break_even else 0):
        further = found.best(further, (closer := balanced or evidence).by_entries(Floor.MAGNITUDES))
        gemms = MAGNITUDES.scheme.gemms
        if closer.search.may_gain_from_roots(found.best(best, further)):
            further, gemms = found.best(further, closer.by_entries(Floor.ROOTS)), 2 * gemms
    if further and balanced:
        further = further._replace(reason=f"{further.reason}, after balancing along k")
    best = found.best(best, further)
    if break_even and not gemms and (best is None or break_even.is_lost(best.budget.scheme, best.repaired)):
        return TOO_EXPENSIVE
    outcome = found.against_native(best, gemms)
    skipped_balancing = graded and not may_balance  # so it is not known to be unprovable
    return outcome._replace(unproved=False) if skipped_balancing and isinstance(outcome, Native) else outcome
