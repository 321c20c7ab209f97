"""The one product routine behind every public function. It places a problem, runs it and reports."""

import contextlib

from ozaki.core.cache import cached
from ozaki.core.context import Context, GpuUnavailable, KernelError, OutOfMemory
from ozaki.core.layout import Array, meeting
from ozaki.core.steps import HOPELESS, UNSETTLED
from ozaki.engine import adp, build, outcomes
from ozaki.engine.build import Setup
from ozaki.engine.entry_proofs import EntryProofs
from ozaki.engine.placement import Placement, may_move_to_cpu, place, rehearsal
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.engine.streak import NATIVE, Ending, Streak
from ozaki.planning.plans import EmulationChoices, Native, Plan
from ozaki.planning.selection import CONCENTRATED, Selection
from ozaki.report import Report

LEAST_FREE = 2**28  # With fewer bytes free, host arrays would go to the GPU in pieces too small to gain.
BY_SAMPLE = Native("native should be faster, as a sample of the entries shows", is_expensive=True)


def multiply(
    problem: Problem,
    context: Context,
    addresses: dict[str, int],
    workspace: int | Array | None,
    scalars: tuple[complex, complex] = (1, 0),
    reports: bool = True,
    dry: bool = False,
) -> Report | None:
    """Computes the problem's product on the arrays at these addresses, and returns its report if `reports`.

    `scalars` are alpha and beta, and the context must have been entered. If the GPU lacks the memory or a
    kernel, the product starts again natively or on the CPU, where the options allow that. An error leaves
    `out` alone. With `dry` the proof is made, but nothing is multiplied.
    """
    placement = (dry and rehearsal(problem)) or problem.placement or place(problem)
    alpha, beta = scalars
    while True:
        run = Run(context, placement, addresses, alpha, beta, dry)
        try:
            if context.device is not None or placement.card is None:
                return _run_programs(problem, placement, run, workspace, reports)
            from ozaki.cuda.visit import visit

            with visit(placement.card.number, run.owners) as gpu:
                run.context = gpu
                return _run_programs(problem, placement, run, workspace, reports)
        except (OutOfMemory, KernelError, GpuUnavailable) as error:
            second_choice = _placement_after(error, problem, placement)
            if second_choice is None:
                # The caller is given the allocator's own error, if there was one.
                raise (error.__cause__ if isinstance(error.__cause__, MemoryError) else error) from None
            placement = second_choice
            run.release()


def _placement_after(error: Exception, problem: Problem, failed: Placement) -> Placement | None:
    """Returns where and how a product starts again after this error, or None if it must fail."""
    on_host = problem.device is None
    if on_host:
        may_start_again = may_move_to_cpu(error, problem.settings, problem.must_emulate)
    else:
        may_start_again = not problem.must_emulate
    if failed.obstacle or not (failed.card and may_start_again):
        return None
    why = outcomes.obstacle(error)
    return cached(Placement, None if on_host else failed.card, why, None if problem.must_emulate else why)


def _run_programs(
    problem: Problem, placement: Placement, run: Run, workspace: int | Array | None, reports: bool
) -> Report | None:
    """Runs the first program and any others that its selection calls for, and returns any report."""
    overlapping: tuple[str, ...] = ()
    if problem.hazards:
        out = run.addresses[problem.target.out.at.name]
        overlapping = tuple([name for name, unsafe in problem.hazards if out - run.addresses[name] in unsafe])
    captured = False
    may_wait = True
    if workspace is not None or (problem.has_host_stacks and placement.card):
        _limit_memory(problem, run, workspace)
        if run.buffer_start is not None:
            captured = run.context.is_capturing()
            may_wait = _may_wait(problem, captured)
    setup = run.execute(build.first, problem, placement, overlapping, captured, may_wait, run.dry)

    outcome: Plan | Native | None = setup.native
    if setup.streak:
        outcome = _follow_selection(setup, setup.streak, run, reports)
    elif not setup.native or setup.native.unproved:
        outcome = _carry_out(setup, run, outcome or _plan(setup, EntryProofs(run, setup.job), ()))
    if setup.copy_back:
        run.execute(build.copy_back, setup)
    return outcomes.report_of(setup, outcome, run.peak) if reports and outcome else None


def _follow_selection(setup: Setup, streak: Streak, run: Run, reports: bool) -> Plan | Native | None:
    """Waits for the selection, and queues what is left of the product. Returns how that is computed.

    Unless `reports` are wanted, the result may be None for an emulated product.
    """
    outcome: Plan | Native | None
    guess, proofs = streak.guess, EntryProofs(run, setup.job)
    if guess is NATIVE:
        run.execute(build.native, setup, None)
        selected = run.selection()
        outcome = BY_SAMPLE if selected[0] == HOPELESS else _plan(setup, proofs, selected)
        if isinstance(outcome, Plan):
            outcome = _carry_out(setup, run, outcome)
    elif (selected := run.selection())[0] == setup.gated_level:
        # The first program is already computing the product, so only the report needs the plan.
        outcome = _plan(setup, proofs, selected) if reports else None
    elif selected[0] == HOPELESS:
        # The GPU stands idle, so the native product is queued before anything else is done.
        outcome = run.execute(build.native, setup, BY_SAMPLE)
    else:
        queued = _queue_guess(setup, proofs, guess) if guess and selected[0] == UNSETTLED else None
        outcome = _plan(setup, proofs, selected)
        if not (isinstance(outcome, Plan) and outcome.job is setup.job and outcome.choices == queued):
            outcome = _carry_out(setup, run, outcome)
        proofs.discard_the_rest()

    if isinstance(outcome, Native):
        streak.count(NATIVE)
    elif outcome and selected[0] == UNSETTLED and outcome.job is setup.job:
        # A product whose factors were balanced has a job of its own, and is never guessed.
        streak.count(Ending(tuple(proofs.asked_for), outcome.choices))
    else:
        streak.count(None)
    return outcome


def _queue_guess(setup: Setup, proofs: EntryProofs, guess: Ending) -> EmulationChoices | None:
    """Queues a guess's proofs and its emulated product. Returns that product, or None if memory is short."""
    assert guess.emulation
    repairs = guess.emulation.repairs
    with contextlib.suppress(OutOfMemory):
        kept_levels = [proofs.queue(trial) for trial in guess.trials]
        if not repairs or repairs.levels in kept_levels:
            native = proofs.run.execute(build.emulated, setup, setup.job, guess.emulation)
            return None if native else guess.emulation
    return None


def _limit_memory(problem: Problem, run: Run, workspace: int | Array | None) -> None:
    """Holds a run to the caller's workspace, and a run on host arrays to the memory that the GPU has free."""
    if workspace is not None:
        run.set_workspace(workspace)
    if run.buffer_start is not None:
        assert run.cap is not None
        for stack in problem.stacks:
            if stack.device is None:
                continue
            if run.buffer_start - run[stack.at] in meeting(stack.layout.byte_range, range(run.cap)):
                raise ValueError("the workspace buffer overlaps an operand or the result")
    elif problem.has_host_stacks and run.card and problem.work.bytes > 2**20:
        free = run.context.free()
        if free < LEAST_FREE and problem.device is None and not problem.must_emulate:
            raise OutOfMemory
        # Host arrays are uploaded whole only if that leaves enough memory for the product.
        if free < 2 * run.usual_limit:
            run.usual_limit = 1 << int(free // 6).bit_length()  # Few limits mean few programs to build.


def _may_wait(problem: Problem, captured: bool) -> bool:
    """Returns whether a call that was given a workspace buffer is planned to wait for the GPU's selection.

    A captured call for which this is true has no fixed plan, and fails when it comes to wait.
    """
    settings = problem.settings
    fixed_bits = settings.method == "ozaki2" and isinstance(settings.accuracy, int) and not problem.is_group
    if captured:
        proves_on_gpu = settings.accuracy in ("entrywise", "normwise") and settings.max_bits is None
        return not (fixed_bits or proves_on_gpu)
    # With a fixed number of bits, only the wish to be told of fallbacks makes a call wait.
    return not fixed_bits or settings.fallback != "native"


def _carry_out(setup: Setup, run: Run, outcome: Plan | Native) -> Plan | Native:
    """Computes the product as `outcome` says, after any warning of a fallback, and returns how it was done.

    The result is a new `Native` if the plan would lose to native in the memory that can be had. A group that
    is not emulated is left uncomputed, for `group.py` to take its members one by one.
    """
    if not (run.dry or setup.problem.is_group):
        outcomes.announce_fallback(setup, outcome)
    if isinstance(outcome, Native):
        if not setup.problem.is_group:
            run.execute(build.native, setup, None)
        return outcome
    return run.execute(build.emulated, setup, outcome.job, outcome.choices) or outcome


def _plan(setup: Setup, proofs: EntryProofs, selected: tuple[float, ...]) -> Plan | Native:
    """Returns how to compute a measured product, given the fields of its `Selection` if it has one.

    If the selection names no budget, this runs the further proofs of `adp.py`.
    """
    goal = setup.goal
    assert goal
    accuracy = setup.problem.settings.accuracy
    if goal.is_fixed_point and goal.max_bits is not None and goal.max_bits < int(accuracy):
        return Native(f"{accuracy} bits are more than max_bits={goal.max_bits}", unproved=True)
    if setup.plan:
        return setup.plan
    assert setup.candidates
    selection = Selection.of(selected)
    if selection.level >= 0:
        budget = setup.candidates.budgets[selection.level]
        bound = goal.promise.bound(selection.used)
        reason = setup.candidates.reason
        return Plan(setup.job, budget, reason, selection.summaries, bound, fill=selection.fill)
    if selection.is_too_hard(setup.screening.spans):
        return adp.TOO_EXPENSIVE
    if setup.problem.is_group:
        return adp.plan_without_repairs(goal, setup.job, selection.summaries)
    # Without a sample to tell, data whose rows are concentrated is taken to be graded along k.
    graded = selection.graded if setup.screening.sampling else selection.spread > CONCENTRATED
    return adp.plan(adp.Evidence(proofs, goal, selection._replace(graded=graded)))
