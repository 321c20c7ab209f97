"""The one product routine behind every public function: place it, run its programs, report it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ozaki import report
from ozaki.core.layout import meeting
from ozaki.core.site import HOST, KernelError, OutOfMemory, Site
from ozaki.engine import adp, build, outcomes
from ozaki.engine.build import Placement, Setup
from ozaki.engine.placement import place
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.planning import budgets
from ozaki.planning.rows import Summary
from ozaki.planning.search import Native, Plan
from ozaki.report import Report


def multiply(
    problem: Problem,
    site: Site,
    addresses: dict[str, int],
    workspace: Any,
    alpha: complex = 1,
    beta: complex = 0,
    dry: bool = False,
) -> Report | None:
    """Solve the problem for these addresses, at a site that has been entered. An error leaves `out` alone.

    With `dry` the factors are measured and the proof is made, but all that comes of it is the report.
    """
    placement = place(problem)
    while True:
        run = Run(site if placement.card else HOST, placement.card, addresses, workspace, alpha, beta, dry)
        try:
            if placement.card and site.device is None:
                from ozaki.cuda.site import Visit

                with Visit(placement.card.number, run.owners) as run.site:
                    return _solve(problem, placement, run)
            return _solve(problem, placement, run)
        except (OutOfMemory, KernelError) as error:
            if problem.must_emulate or placement.obstacle or not placement.card:
                raise (error.__cause__ if isinstance(error.__cause__, MemoryError) else error) from None
            cause = "the GPU has too little memory free"
            if isinstance(error, KernelError):
                cause = str(error).partition("\n")[0]
                outcomes.warn_once(cause)
            placement = Placement(None if problem.device is None else placement.card, obstacle=cause)
            run.release()


def _solve(problem: Problem, placement: Placement, run: Run) -> Report | None:
    setup, reports = start(problem, placement, run), run.dry or report.wanted()
    outcome: Plan | Native | None = setup.native
    verdict = run.verdict() if setup.candidates else None
    if verdict and verdict[0] == setup.gated >= 0:
        outcome = by_verdict(setup, verdict) if reports else None
    elif not outcome or outcome.unproved:  # type: ignore[union-attr]
        outcome = outcome or (verdict and by_verdict(setup, verdict)) or _by_search(setup, run, verdict)
        outcome = finish(setup, outcome, run)
    if setup.departure:
        run.execute(build.departure, setup)
    made = outcomes.report_of(setup, outcome, run.peak) if reports and outcome else None
    if made and not run.dry:
        report.publish(made)
    return made


def start(problem: Problem, placement: Placement, run: Run) -> Setup:
    """Run the first program."""
    addresses, settings, capturing, waits = run.addresses, problem.settings, False, True
    out = addresses["out"]
    overlapping = tuple([name for name, distances in problem.hazards if out - addresses[name] in distances])
    if run.base is not None:
        _check_buffer(problem, run)
        capturing = run.site.is_capturing()
        # With fixed bits and the caller's buffer, only a wish to hear of fallbacks makes a call wait.
        fixed = settings.method == "ozaki2" and isinstance(settings.accuracy, int)
        waits = not fixed or (settings.fallback != "native" and not capturing)
    elif problem.crosses and placement.card and problem.work.bytes > 2**20:
        run.fit_what_is_free(may_retreat=problem.device is None and not problem.must_emulate)
    return run.execute(build.first, problem, placement, overlapping, capturing, waits)


def _check_buffer(problem: Problem, run: Run) -> None:
    for stack in problem.stacks:
        if stack.device is not None and run.base - run[stack.at] in meeting(
            stack.layout.reach, range(run.cap)
        ):
            raise ValueError("the workspace buffer overlaps an operand or the result")


def summaries_in(verdict: tuple[Any, ...]) -> tuple[Summary, Summary]:
    split = 2 + len(Summary._fields)
    return Summary._make(verdict[2:split]), Summary._make(verdict[split:])


def by_verdict(setup: Setup, verdict: tuple[Any, ...]) -> Plan | None:
    level, used = verdict[:2]
    if level < 0 or not (setup.candidates and setup.goal):
        return None
    budget, reason = setup.candidates.budgets[level], setup.candidates.reason
    return Plan(setup.job, budget, reason, summaries_in(verdict), setup.goal.promise.bound(used))


@np.errstate(all="ignore")
def _by_search(setup: Setup, run: Run, verdict: tuple[Any, ...] | None) -> Plan | Native:
    goal, job = setup.goal, setup.job
    assert goal
    accuracy = goal.promise.accuracy
    if goal.is_fixed_point and goal.max_bits is not None and goal.max_bits < int(accuracy):
        return Native(f"{accuracy} bits are more than max_bits={goal.max_bits}", unproved=True)
    if verdict:
        return adp.plan(adp.Evidence(run, goal, job, "job", summaries_in(verdict)))
    if goal.is_fixed_point:  # and it must not wait
        reason = "enough moduli for any data; entries that meet an Inf or NaN are not counted"
        return Plan(job, budgets.fixed_point(goal.promise), reason, failing=None)
    with run.scope():
        if isinstance(adp.plan(adp.sample(run, goal, job, build.SCREENED_ROWS)), Native):
            return Native(adp.HOPELESS)
    return adp.plan(adp.Evidence(run, goal, job, "job"))


def finish(setup: Setup, outcome: Plan | Native, run: Run) -> Plan | Native:
    """Make the product, and tell how."""
    if not run.dry:
        outcomes.announce_fallback(setup, outcome)
    if isinstance(outcome, Native):
        return run.execute(build.native, setup, None) or outcome
    return (
        run.execute(build.emulated, setup, outcome.job, outcome.budget, outcome.failing != 0, outcome.repairs)
        or outcome
    )
