"""ADP: measures the factors, and picks the budget that the promised accuracy needs."""

from __future__ import annotations

from ozaki import pipeline
from ozaki.job import Job, Native, Plan
from ozaki.planning import budgets, head_start
from ozaki.planning.balance import balance
from ozaki.planning.proof import Promise
from ozaki.planning.rival import Rival
from ozaki.planning.search import HOPELESS, Search
from ozaki.settings import Settings

EXACT = "nothing is rounded but the result"
GLANCE_ROWS = 64


def plan(job: Job, promise: Promise, settings: Settings, rival: Rival | None, wait: bool) -> Plan | Native:
    """Measure the factors and decide. Without `wait`, which needs a number of bits, nothing is read back."""
    if rival and _loses_at_a_glance(job, promise, settings, rival):
        return Native(HOPELESS)
    pipeline.measure(job, (job.left, job.right), wait, lambda: head_start.encode(job, promise), "factors")
    if promise.accuracy == "exact":
        return _exact(job, promise)
    if isinstance(promise.accuracy, int) and promise.method == "ozaki2":
        return _fixed_point(job, promise, settings.max_bits, wait)
    return Search(job, promise, settings, rival).run()


def plan_without_repairs(job: Job, promise: Promise, settings: Settings) -> Plan | None:
    """The plan for data so well-behaved that maxima over rows settle everything."""
    pipeline.measure(job, (job.left, job.right))
    left, right = job.summaries
    if left.nonfinite or right.nonfinite:
        return None
    if promise.accuracy == "exact":
        budget = budgets.exact(promise, left, right)
        return budget and Plan(budget, EXACT, 1.0)
    if isinstance(promise.accuracy, int) and promise.method == "ozaki2":
        fixed = _fixed_point(job, promise, settings.max_bits, wait=True)
        return fixed if isinstance(fixed, Plan) else None
    search = Search(job, promise, settings, None)
    best = search.by_maxima()
    return best if search.settled(best) else None


def _loses_at_a_glance(job: Job, promise: Promise, settings: Settings, rival: Rival) -> bool:
    """Whether a few rows of factors that are slow to measure already send the product to native."""
    if promise.accuracy != "entrywise" or settings.fallback != "native" or not rival.is_worth_a_glance():
        return False
    if max(job.shape.m, job.shape.n) < 8 * GLANCE_ROWS:
        return False
    with job.sampled(GLANCE_ROWS) as sample:
        pipeline.measure(sample, (sample.left, sample.right))
        return isinstance(Search(sample, promise, settings, rival).run(), Native)


def _exact(job: Job, promise: Promise) -> Plan:
    budget, factors = budgets.exact(promise, *job.summaries), (job.left, job.right)
    if (budget is None or budget.scheme.gemms > 1.5 * budgets.ordinary(promise).gemms) and balance(job):
        balanced = budgets.exact(promise, *job.summaries)
        if balanced and (budget is None or balanced.scheme.gemms < budget.scheme.gemms):
            budget = balanced
        else:  # smaller norms may come with wider rows
            job.left, job.right = factors
    if budget is None:
        width = max(side.width for side in job.summaries)
        raise ValueError(
            f'accuracy="exact" takes rows and columns that span up to {budgets.WIDEST_EXACT} bits from the '
            f"highest set bit to the lowest, and one here spans {width:.0f}"
        )
    return Plan(budget, EXACT, 1.0, pipeline.nonfinite_entries(job))


def _fixed_point(job: Job, promise: Promise, max_bits: int | None, wait: bool) -> Plan | Native:
    assert isinstance(promise.accuracy, int)
    if max_bits is not None and max_bits < promise.accuracy:
        return Native(f"{promise.accuracy} bits are more than max_bits={max_bits}", unproved=True)
    if not wait:
        return Plan(
            budgets.fixed_point(promise),
            "enough moduli for any data; entries that meet an Inf or NaN are not counted",
            failing=None,
        )
    left, right = job.summaries
    budget = budgets.fixed_point(promise, (left.norm, right.norm))
    return Plan(budget, "enough moduli for these rows' norms", failing=pipeline.nonfinite_entries(job))
