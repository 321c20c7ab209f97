"""ADP, for data that the verdict does not settle: gathers ever dearer evidence, until no more can pay.

In order of cost, the proofs are: maxima over rows; each entry against the rows' moments; the maxima again
after balancing; each entry against an INT8 product of magnitudes. What the best budget leaves is repaired,
unless multiplying everything natively is cheaper.
"""

import contextlib
import functools

import numpy as np
from numpy.typing import NDArray

from ozaki.core.job import Factor, Job, Levels, Repairs, Trial
from ozaki.core.site import OutOfMemory
from ozaki.core.stack import Window
from ozaki.engine import build
from ozaki.engine.run import Run
from ozaki.planning import balance, proof, search
from ozaki.planning.race import TILE_REPAIR, Race
from ozaki.planning.rows import FIGURES, ROW, Summaries, Summary
from ozaki.planning.search import CONCENTRATED, MOMENTS_REACH, SAMPLE_ROWS, Goal, Native, Plan, Search

HOPELESS = "native should be faster, as a sample of the entries shows"
SURE_ROOM = 2**26  # the smallest block of any scheme fits in this


class Evidence:
    """A measured job. What is on the device is brought to the host when it is first asked for."""

    def __init__(self, run: Run, goal: Goal, job: Job, name: str, summaries: Summaries | None = None) -> None:
        self.run, self.goal, self.name, self._summaries = run, goal, name, summaries
        self.job = job if summaries else run.execute(build.measurement, run.card, job, f"{name} tables")

    @functools.cached_property
    def rows(self) -> list[NDArray[np.void]]:
        """Each factor's, shaped batch × rows."""
        return [self.run.download(x.rows, ROW, (*x.stack.batch_shape, x.stack.rows)) for x in self.job[:2]]

    @functools.cached_property
    def search(self) -> Search:
        job = self.job
        summaries = self._summaries or (summary(self.run, job.left), summary(self.run, job.right))
        nonfinite = 0
        if summaries[0].nonfinite or summaries[1].nonfinite:
            rows, columns = (np.sum(side["nonfinite"] == 0, axis=-1) for side in self.rows)
            nonfinite = job.entries - int(np.sum(rows * (rows + 1) // 2 if job.triangle else rows * columns))
        return Search(self.goal, job, summaries, nonfinite)

    def shifted(self) -> "Evidence | None":
        """The job balanced along k; None if its largest entries already meet."""
        run, job = self.run, self.job
        if job.triangle:
            return None  # the factors are the same matrix
        with run.scope():
            left, right = (Factor(side.stack.transposed()) for side in job[:2])
            columns = Evidence(run, self.goal, job._replace(left=left, right=right), "columns'")
            shifts = balance.shifts(columns.rows)
        if shifts is None:
            return None
        name = f"balanced {self.name}"
        left = Factor(job.left.stack, shifts=run.upload(f"{name} left shifts", shifts))
        right = Factor(job.right.stack, shifts=run.upload(f"{name} right shifts", -shifts))
        return Evidence(run, self.goal, job._replace(left=left, right=right), name)

    def balanced(self) -> "Evidence | None":
        """The same, if that makes the norms smaller."""
        mark = self.run.mark()
        if (other := self.shifted()) and balance.is_worth_keeping(self.rows, other.rows):
            return other
        self.run.release(*mark)
        return None

    def by_entries(self, magnitudes: bool) -> Plan | None:
        run, job, promise, shape = self.run, self.job, self.goal.promise, self.job.shape
        if not (ladder := self.search.trial_ladder(magnitudes)):
            return None
        name = f"{self.name} {'magnitudes' if magnitudes else 'moments'}"
        rooms = [each.left.room for each in ladder], [each.right.room for each in ladder]
        left = run.upload(f"{name} left terms", proof.row_terms(promise, self.rows[0], rooms[0]))
        right = run.upload(f"{name} right terms", proof.row_terms(promise, self.rows[1], rooms[1]))
        trial = Trial(left, right, proof.level_factors(promise, ladder), magnitudes)
        tallies, levels = run.upload(f"{name} tallies", np.zeros((2, proof.LEVELS), np.int64)), None
        if 4 * (size := shape.count * shape.m * shape.n) + SURE_ROOM <= run.spare:
            with contextlib.suppress(OutOfMemory):
                whole = Window(0, shape.batch, range(shape.m), range(shape.n))
                levels = Levels(run.take(f"{name} levels", size), whole)
        run.execute(build.proof, run.card, job, Repairs(trial, 0, levels), tallies)
        return self.search.by_entries(ladder, trial, run.download(tallies, "q", (2, proof.LEVELS)), levels)

    def dearer_proofs(self, best: Plan | None, may_balance: bool) -> tuple[Plan | None, int]:
        """The best plan, and the INT8 products that were spent on it."""
        balanced = self.balanced() if may_balance else None
        further = balanced.search.by_maxima() if balanced else None
        if gemms := int(not self.search.settles(further)):
            further = self.search.best(further, (balanced or self).by_entries(magnitudes=True))
        if further and balanced:
            further = further._replace(reason=f"{further.reason}, after balancing along k")
        return self.search.best(best, further), gemms


def summary(run: Run, factor: Factor) -> Summary:
    return Summary._make(run.download(factor.summary, float, (FIGURES,)).tolist())


def sample(run: Run, goal: Goal, job: Job, rows: int) -> Evidence:
    """The product of about so many rows of each factor."""
    left, right = (Factor(side.stack.sampled(rows)) for side in job[:2])
    shape = job.shape._replace(m=left.stack.rows, n=right.stack.rows)
    return Evidence(run, goal, job._replace(left=left, right=right, shape=shape), f"sample of {rows}")


def plan(evidence: Evidence) -> Plan | Native:
    goal, job, found = evidence.goal, evidence.job, evidence.search
    if goal.promise.accuracy == "exact":
        best = found.exact()
        if best.budget.scheme.gemms > 1.5 * found.ordinary.gemms and (balanced := evidence.balanced()):
            return found.best(best, balanced.search.exact()) or best  # smaller norms may come with wider rows
        return best
    if goal.is_fixed_point:
        return found.fixed_point()
    if found.nonfinite == job.entries:
        return Native("every entry meets an Inf or NaN", unproved=True)
    if goal.promise.accuracy == "entrywise":
        return _entrywise(evidence)
    return found.against_native(found.by_maxima())


def plan_without_repairs(goal: Goal, job: Job, summaries: Summaries) -> Plan | Native:
    """For a group: the plan for data so well-behaved that maxima over rows settle everything."""
    found, best = Search(goal, job, summaries, 0), None
    if not any(side.nonfinite for side in summaries):
        if goal.promise.accuracy == "exact" or goal.is_fixed_point:
            return found.fixed_point() if goal.is_fixed_point else found.exact()
        best = found.by_maxima()
    return best if best and found.settles(best) else Native("its members need proofs of their own")


def _entrywise(evidence: Evidence) -> Plan | Native:
    found, race = evidence.search, evidence.goal.race
    best = found.by_maxima()
    if found.settles(best) and (race or not found.is_near_miss(best)):
        return found.against_native(best)
    if race and not race.leaves_time(found.ordinary, magnitudes=False):
        return _without_further_proof(found, best, race)
    spread = search.spread(evidence.rows)
    if spread < MOMENTS_REACH:
        best = found.best(best, evidence.by_entries(magnitudes=False))
    if found.settles(best):
        return found.against_native(best)
    if race and not race.leaves_time(found.ordinary, magnitudes=True):
        return _without_further_proof(found, best, race)
    concentrated = spread > CONCENTRATED
    if race and _sample_is_hopeless(evidence, race, concentrated):
        return Native(HOPELESS, unproved=True)
    return found.against_native(*evidence.dearer_proofs(best, may_balance=concentrated or not race))


def _without_further_proof(found: Search, best: Plan | None, race: Race) -> Plan | Native:
    if best is None or race.is_lost(best.budget.scheme, best.repair_cost):
        return Native("native should be faster than the further proof that this data needs")
    return found.against_native(best)


def _sample_is_hopeless(evidence: Evidence, race: Race, concentrated: bool) -> bool:
    """Whether the product of a few rows and columns, planned alone, already loses to native."""
    run, goal, job = evidence.run, evidence.goal, evidence.job
    is_small = job.shape.m * job.shape.n < (4 * SAMPLE_ROWS) ** 2
    if goal.avoid_repairs or is_small or not (concentrated or race.is_worth_a_sample()):
        return False
    must_balance = not race.leaves_time(evidence.search.ordinary, magnitudes=True, concentrated=concentrated)
    if must_balance and search.spread_of_zeros(evidence.rows, job.shape.k) > CONCENTRATED:
        return True
    with run.scope():
        few = sample(run, goal._replace(race=None), job, SAMPLE_ROWS)
        if must_balance:
            balanced = few.shifted()
            return not balanced or search.spread(balanced.rows) > CONCENTRATED
        best, _ = few.dearer_proofs(few.search.by_maxima(), may_balance=concentrated)
    # A sample scatters failures that may really share their tiles, so they get the lowest price.
    price = few.search.parts * TILE_REPAIR / few.job.entries
    return best is None or race.is_lost(best.budget.scheme, price * (best.failing or 0))
