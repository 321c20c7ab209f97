"""The one product routine behind every public function: place it, run its programs, report it."""

import math
from typing import Any

from ozaki.core.cache import cached
from ozaki.core.context import Context, GpuUnavailable, KernelError, OutOfMemory
from ozaki.core.layout import meeting
from ozaki.core.steps import HOPELESS
from ozaki.engine import adp, build, outcomes
from ozaki.engine.build import Setup
from ozaki.engine.placement import Placement, may_move_to_cpu, place, rehearsal
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.planning.plans import Native, Plan
from ozaki.planning.selection import CONCENTRATED, DENSE, Selection
from ozaki.report import Report

LEAST_FREE = 2**28  # with less, host arrays would cross to the GPU in pieces too small to gain
BY_SAMPLE = Native("native should be faster, as a sample of the entries shows", is_expensive=True)


def multiply(
    problem: Problem,
    context: Context,
    addresses: dict[str, int],
    workspace: Any,
    scalars: tuple[complex, complex] = (1, 0),
    reports: bool = True,
    dry: bool = False,
) -> Report | None:
    """Solve the problem for these addresses, alpha and beta, at a context that has been entered.

    An error leaves `out` alone. With `dry` the proof is made, but nothing is multiplied.
    """
    placement = (dry and rehearsal(problem)) or problem.placement or place(problem)
    while True:
        run = Run(context, placement, addresses, *scalars, dry)
        try:
            if context.device is not None or placement.card is None:
                return _solve(problem, placement, run, workspace, reports)
            from ozaki.cuda.visit import visit

            with visit(placement.card.number, run.owners) as run.context:
                return _solve(problem, placement, run, workspace, reports)
        except (OutOfMemory, KernelError, GpuUnavailable) as error:
            on_host, forced = problem.device is None, problem.must_emulate
            may_start_again = may_move_to_cpu(error, problem.settings, forced) if on_host else not forced
            if placement.obstacle or not (placement.card and may_start_again):
                raise (error.__cause__ if isinstance(error.__cause__, MemoryError) else error) from None
            why = outcomes.obstacle(error)
            placement = cached(Placement, None if on_host else placement.card, why, None if forced else why)
            run.release()


def _solve(problem: Problem, placement: Placement, run: Run, workspace: Any, reports: bool) -> Report | None:
    overlaps, conditions = [], (False, True)
    if problem.hazards:
        out = run.addresses[problem.target.out.at.name]
        overlaps = [name for name, distances in problem.hazards if out - run.addresses[name] in distances]
    if workspace is not None or (problem.crosses and placement.card):
        conditions = _limit_memory(problem, run, workspace)
    setup = run.execute(build.first, problem, placement, tuple(overlaps), *conditions, run.dry)
    outcome: Plan | Native | None = setup.native
    words = run.selection() if setup.candidates else ()
    if words and words[0] == setup.gated >= 0:  # the product is under way
        outcome = _plan(setup, run, words) if reports else None
    elif words and words[0] == HOPELESS:  # the GPU stands idle, so nothing else comes first
        outcome = run.execute(build.native, setup, BY_SAMPLE)
    elif not setup.native or setup.native.unproved:
        outcome = _finish(setup, run, outcome or _plan(setup, run, words))
    if setup.departure:
        run.execute(build.departure, setup)
    return outcomes.report_of(setup, outcome, run.peak) if reports and outcome else None


def _limit_memory(problem: Problem, run: Run, workspace: Any) -> tuple[bool, bool]:
    """Returns whether the call is being captured, and whether it may wait for the GPU."""
    if workspace is not None:
        run.limit(workspace)
    if run.base is None:
        # Host arrays are uploaded whole only if that leaves room for the product.
        free = run.context.free() if problem.crosses and run.card and problem.work.bytes > 2**20 else math.inf
        if free < LEAST_FREE and problem.device is None and not problem.must_emulate:
            raise OutOfMemory
        if free < 2 * run.usual:
            run.usual = 1 << int(free // 6).bit_length()  # few sizes, so that programs are shared
        return False, True
    on_device = (stack for stack in problem.stacks if stack.device is not None)
    if any(run.base - run[each.at] in meeting(each.layout.reach, range(run.cap)) for each in on_device):
        raise ValueError("the workspace buffer overlaps an operand or the result")
    (accuracy, method, fallback, max_bits, *_), captured = problem.settings, run.context.is_capturing()
    fixed = method == "ozaki2" and isinstance(accuracy, int) and not problem.is_group
    if captured:
        return True, not (fixed or (accuracy in ("entrywise", "normwise") and max_bits is None))
    # With fixed bits and the caller's buffer, only a wish to hear of fallbacks makes a call wait.
    return False, not fixed or fallback != "native"


def _finish(setup: Setup, run: Run, outcome: Plan | Native) -> Plan | Native:
    """Make the product, and tell how that was."""
    if not (run.dry or setup.problem.is_group):
        outcomes.announce_fallback(setup, outcome)
    if isinstance(outcome, Plan):
        plan = outcome.job, outcome.budget, outcome.failing != 0, outcome.repairs, outcome.fill < DENSE
        return run.execute(build.emulated, setup, *plan) or outcome
    return outcome if setup.problem.is_group else run.execute(build.native, setup, None) or outcome


def _plan(setup: Setup, run: Run, words: tuple[Any, ...]) -> Plan | Native:
    goal, job, accuracy = setup.goal, setup.job, setup.problem.settings.accuracy
    assert goal
    if goal.is_fixed_point and goal.max_bits is not None and goal.max_bits < int(accuracy):
        return Native(f"{accuracy} bits are more than max_bits={goal.max_bits}", unproved=True)
    if setup.plan:
        return setup.plan
    assert setup.candidates
    if (selection := Selection.of(words)).level >= 0:
        budget, bound = setup.candidates.budgets[selection.level], goal.promise.bound(selection.used)
        return Plan(job, budget, setup.candidates.reason, selection.summaries, bound, fill=selection.fill)
    if selection.is_past(setup.screening.spans):
        return adp.TOO_EXPENSIVE
    if setup.problem.is_group:
        return adp.plan_without_repairs(goal, job, selection.summaries)
    graded = selection.graded if setup.screening.sampling else selection.spread > CONCENTRATED
    return adp.plan(adp.Evidence(run, goal, job, "job", selection._replace(graded=graded)))
