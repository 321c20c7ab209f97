"""The one product routine behind every public function: place it, run its programs, report it."""

from typing import Any

import numpy as np

from ozaki.core.layout import meeting
from ozaki.core.site import HOST, KernelError, OutOfMemory, Site
from ozaki.engine import adp, build, outcomes
from ozaki.engine.build import Setup
from ozaki.engine.placement import Placement, place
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
    reports: bool = True,
    dry: bool = False,
) -> Report | None:
    """Solve the problem for these addresses, at a site that has been entered. An error leaves `out` alone.

    With `dry` the factors are measured and the proof is made, but nothing is multiplied.
    """
    placement = place(problem)
    while True:
        run = Run(site if placement.card else HOST, placement.card, addresses, workspace, alpha, beta, dry)
        try:
            if placement.card is None or site.device is not None:
                return _solve(problem, placement, run, reports)
            from ozaki.cuda.site import Visit

            with Visit(placement.card.number, run.owners) as run.site:
                return _solve(problem, placement, run, reports)
        except (OutOfMemory, KernelError) as error:
            if problem.must_emulate or placement.obstacle or not placement.card:
                raise (error.__cause__ if isinstance(error.__cause__, MemoryError) else error) from None
            placement = Placement(
                None if problem.device is None else placement.card, "", outcomes.obstacle(error)
            )
            run.release()


def _solve(problem: Problem, placement: Placement, run: Run, reports: bool) -> Report | None:
    setup = _start(problem, placement, run)
    outcome: Plan | Native | None = setup.native
    verdict = run.verdict() if setup.candidates else None
    if verdict and verdict[0] == setup.gated >= 0:  # the product is under way
        outcome = _plan(setup, run, verdict) if reports else None
    elif not setup.native or setup.native.unproved:
        outcome = outcome or _plan(setup, run, verdict)
        if not (run.dry or problem.is_group):
            outcomes.announce_fallback(setup, outcome)
        if isinstance(outcome, Plan):
            plan = outcome.job, outcome.budget, outcome.failing != 0, outcome.repairs
            outcome = run.execute(build.emulated, setup, *plan) or outcome
        elif not problem.is_group:
            run.execute(build.native, setup, None)
    if setup.departure:
        run.execute(build.departure, setup)
    return outcomes.report_of(setup, outcome, run.peak) if reports and outcome else None


def _start(problem: Problem, placement: Placement, run: Run) -> Setup:
    addresses, settings, capturing, waits = run.addresses, problem.settings, False, True
    out = addresses[problem.target.out.at.name]
    overlapping = tuple([name for name, distances in problem.hazards if out - addresses[name] in distances])
    if run.base is not None:
        for stack in problem.stacks:
            if stack.device is not None and run.base - run[stack.at] in meeting(
                stack.layout.reach, range(run.cap)
            ):
                raise ValueError("the workspace buffer overlaps an operand or the result")
        capturing = run.site.is_capturing()
        # With fixed bits and the caller's buffer, only a wish to hear of fallbacks makes a call wait.
        fixed = settings.method == "ozaki2" and isinstance(settings.accuracy, int) and not problem.is_group
        waits = not fixed or (settings.fallback != "native" and not capturing)
    elif problem.crosses and placement.card and problem.work.bytes > 2**20:
        run.fit_what_is_free(may_retreat=problem.device is None and not problem.must_emulate)
    return run.execute(build.first, problem, placement, overlapping, capturing, waits, run.dry)


@np.errstate(all="ignore")
def _plan(setup: Setup, run: Run, verdict: tuple[Any, ...] | None) -> Plan | Native:
    goal, job, accuracy = setup.goal, setup.job, setup.problem.settings.accuracy
    assert goal
    if goal.is_fixed_point and goal.max_bits is not None and goal.max_bits < int(accuracy):
        return Native(f"{accuracy} bits are more than max_bits={goal.max_bits}", unproved=True)
    if verdict and setup.candidates:
        (level, used), summaries = verdict[:2], (Summary._make(verdict[2:13]), Summary._make(verdict[13:]))
        if level >= 0:
            budget, reason = setup.candidates.budgets[level], setup.candidates.reason
            return Plan(job, budget, reason, summaries, goal.promise.bound(used))
        if setup.problem.is_group:
            return adp.plan_without_repairs(goal, job, summaries)
        return adp.plan(adp.Evidence(run, goal, job, "job", summaries))
    if goal.is_fixed_point:  # and it must not wait
        reason = "enough moduli for any data; entries that meet an Inf or NaN are not counted"
        return Plan(job, budgets.fixed_point(goal.promise), reason, failing=None)
    with run.scope():
        if isinstance(adp.plan(adp.sample(run, goal, job, build.SCREENED_ROWS)), Native):
            return Native(adp.HOPELESS)
    return adp.plan(adp.Evidence(run, goal, job, "job"))
