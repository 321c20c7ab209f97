"""The functions that build each kind of program.

They are pure, so their programs are cached. The last argument of each is the workspace limit: the number of
bytes that the program may use.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ozaki.core.cache import cached
from ozaki.core.job import Factor, Gate, Job, Levels, Target, Trial
from ozaki.core.profile import Profile
from ozaki.core.stack import Address, Shape, View
from ozaki.core.steps import UNSETTLED, Clear, Encode, Panel, Post, Step
from ozaki.engine import emulation
from ozaki.engine.emulation import Emulation
from ozaki.engine.measuring import Measuring
from ozaki.engine.native import native_steps
from ozaki.engine.placement import Placement, method_for
from ozaki.engine.problem import Problem, target_stacks
from ozaki.engine.program import SCRATCH, Program, ProgramBuilder, Region
from ozaki.engine.run import workspace_too_small
from ozaki.engine.staging import TABLES, Staging, table_of
from ozaki.engine.streak import Streak
from ozaki.planning import budgets, selection, tiling
from ozaki.planning.break_even import BreakEven
from ozaki.planning.dispatch import Card
from ozaki.planning.plans import EmulationChoices, Goal, Native, Plan, tile_repair
from ozaki.planning.proof import TALLY_BYTES, Promise
from ozaki.planning.screening import NO_SCREENING, Screening, screening
from ozaki.schemes.scheme import MAGNITUDES

MOST_INDICES = 2**31 - 2**10  # The kernels index rows and columns, padding included, with 32 bits.
# A product that needs more scratch than this takes so long that it may as well wait for the selection.
MOST_GATED_BYTES = 3 * 2**29
# Under too small a cap, measuring may still take this many bytes, to find out how large a cap would do.
MOST_BYTES_PAST_CAP = 2**20


@dataclass(frozen=True, eq=False)
class Setup:
    """The outcome of a call's first program: what it decided, and what any later programs need to know."""

    problem: Problem
    card: Card | None
    profile: Profile | None  # It is None on the CPU, unless the reference acts as a card.
    usual_limit: int  # This is the workspace limit when there is no cap and memory is not short.
    job: Job  # This and the target name the staged copies, where any were made.
    target: Target
    copy_back: tuple[Step, ...]  # Once a staged result is complete, these steps copy it to the caller's.
    reason: str  # This says why the method was chosen.
    captured: bool  # The call is being captured in a CUDA graph.
    native: Native | None = None  # It is set if native was chosen without looking at the data.
    goal: Goal | None = None
    plan: Plan | None = None  # It is set if the host may not wait to learn about the data.
    screening: Screening = NO_SCREENING
    candidates: selection.Candidates | None = None  # It is set if the host will read a selection.
    gated_level: int | None = None  # If the selection is this level, the program computes the product too.
    streak: Streak | None = None  # It is set with the candidates, and is all that calls change in a setup.


def first(
    problem: Problem,
    placement: Placement,
    overlapping: tuple[str, ...],
    captured: bool,
    may_wait: bool,
    dry: bool,
    workspace_limit: int,
) -> Program[Setup]:
    """Builds the program with which every call starts, and most end.

    It stages the operands, of which those named in `overlapping` share memory with the result. Then it either
    multiplies natively, or measures the factors and queues the product for the likeliest selection. Unless
    the host `may_wait` for the selection, it only measures, and the plan is one that holds for any data.
    """
    card = placement.card
    settings = problem.settings
    method, reason = method_for(problem, placement)
    if method != "native":
        check_size(problem.job.shape)
    builder = ProgramBuilder(card, workspace_limit)
    staging = Staging(problem, builder, overlapping, captured, native=method == "native")
    setup = Setup(
        problem=problem,
        card=card,
        profile=placement.profile,
        usual_limit=placement.workspace_limit,
        job=staging.job,
        target=staging.target,
        copy_back=staging.copy_back,
        reason=reason,
        captured=captured,
    )
    if method == "native":
        return _first_if_native(builder, staging, setup)

    goal = _goal(problem, placement, method, staging.job)
    promise = goal.promise
    measuring = Measuring(builder, staging.job, TABLES)
    job = measuring.job
    setup = replace(setup, job=job, goal=goal)
    if settings.workspace is not None and builder.least_limit > max(workspace_limit, MOST_BYTES_PAST_CAP):
        # The factors are not measured, so the error names the memory that well-scaled data would need.
        ordinary = emulation.footprint(job, MAGNITUDES._replace(scheme=budgets.ordinary(promise)), card)
        least = builder.sizes[TABLES] + sum(tiling.smallest(job.shape).buffers(ordinary))
        raise workspace_too_small(workspace_limit, least)

    if not may_wait:
        # A selection among this one budget lets the GPU skip the product of magnitudes on easy data.
        plan = goal.blind_plan(job, Gate(measuring.selection, UNSETTLED))
        ladder = selection.single_rung_ladder(promise, plan.budget) if plan.repairs else None
        measure = partial(measuring.unroll, ladder, awaited=False)
        return builder.program(
            "measurement", replace(setup, plan=plan), lambda: chain(staging.steps, measure())
        )

    # Host arrays take so long to arrive that a proof made in vain hardly counts.
    may_sample = not (problem.has_host_stacks and card) and tiling.fits_axes(job.shape, job.shape.batch)
    screen = screening(goal, may_sample)
    candidates = selection.candidates(goal, job)
    gated = _gated_product(builder, job, staging.target, candidates, measuring.selection)
    gated_level = candidates.likeliest if gated else None
    streak = Streak() if dry or overlapping else Streak.of(problem, goal)
    setup = replace(setup, screening=screen, candidates=candidates, gated_level=gated_level, streak=streak)
    measure = partial(measuring.unroll, candidates.ladder, awaited=True, sampling=screen.sampling)
    title = "emulated product" if gated else "measurement"
    sequel = tuple if dry else partial(_candidate_products, setup)
    return builder.program(
        title, setup, lambda: chain(staging.steps, measure(), [] if dry else gated), sequel=sequel
    )


def _candidate_products(setup: Setup) -> Iterator[Step]:
    """Yields the first steps of the product under each budget that may be selected, the likeliest first."""
    assert setup.candidates
    found, likeliest = setup.candidates.budgets, setup.candidates.likeliest
    for budget in *found[likeliest:], *found[:likeliest]:
        yield from emulated(setup, setup.job, EmulationChoices(budget), setup.usual_limit).head


def _first_if_native(builder: ProgramBuilder, staging: Staging, setup: Setup) -> Program[Setup]:
    """Builds the first program of a product for which native was chosen without looking at the data."""
    problem = setup.problem
    # If the caller named a scheme, a warning or an error may have to come before the product. A group is not
    # multiplied natively as a whole. In both cases this program only stages the operands.
    deferred = problem.is_group or (problem.multiplies and problem.settings.method not in ("auto", "native"))
    setup = replace(setup, native=Native(setup.reason, unproved=deferred))
    if deferred:
        return builder.program("staging", setup, lambda: staging.steps)
    product = partial(native_steps, builder, setup.job, setup.target, problem.multiplies, setup.captured)
    return builder.program(
        "native product", setup, lambda: chain(staging.steps, product()), writes_result=True
    )


def _goal(problem: Problem, placement: Placement, method: str, job: Job) -> Goal:
    """Returns what the search for a budget must prove, and what it knows of the costs."""
    settings = problem.settings
    promise = Promise(
        method, settings.accuracy, problem.work.precision, job.kinds, job.shape.k, problem.least_k
    )
    break_even = None
    if placement.profile and not (problem.must_emulate or problem.is_group):
        break_even = cached(BreakEven, placement.profile, problem.work)
    avoid_repairs = settings.fallback != "native"
    repair_cost = tile_repair(placement.profile or settings.profile)
    return Goal(promise, settings.max_bits, avoid_repairs, repair_cost, break_even)


def _gated_product(
    builder: ProgramBuilder, job: Job, target: Target, candidates: selection.Candidates, selection_at: Address
) -> list[Step]:
    """Returns the product's steps for the likeliest budget, which do nothing if another one is selected.

    They are queued behind the selection, so that the GPU need not wait for the host. The list is empty if a
    stack is streamed, or if the product is too large to be computed in one block.
    """
    stacks = job.left.stack, job.right.stack, *target_stacks(target)
    if candidates.likeliest < 0 or any(stack.slots for stack in stacks):
        return []
    builder.reuse(SCRATCH)
    budget = candidates.budgets[candidates.likeliest]
    product = Emulation(builder, job, target, budget, repair=False, repairs=None)
    workspace_limit = min(builder.workspace_limit - builder.held, MOST_GATED_BYTES)
    uncut = tiling.uncut(job.shape)
    if sum(uncut.buffers(product.footprint)) > workspace_limit:
        return []
    chosen = tiling.fitting(job.shape, product.footprint, workspace_limit, job.triangle is not None)
    if chosen._replace(strassen=False) != uncut:
        return []
    return list(product.unroll(chosen, Gate(selection_at, candidates.likeliest)))


def check_size(shape: Shape) -> None:
    """Raises a `ValueError` if a product has more rows or columns than the kernels can index."""
    left_count, right_count = shape.factor_counts
    if max(left_count * shape.m, right_count * shape.n, shape.k, shape.count) > MOST_INDICES:
        raise ValueError(
            f"a product of {shape.count} × {shape.m} × {shape.n} × {shape.k} is too long: "
            f"a factor may have {MOST_INDICES} rows in all, and as many columns"
        )


def emulated(
    setup: Setup, job: Job, choices: EmulationChoices, workspace_limit: int
) -> Program[Native | None]:
    """Builds the program that emulates a measured product as has been chosen. Its outcome is None.

    If the limit forces blocks so small that native is faster, the program is native instead, and its outcome
    says why.
    """
    builder = ProgramBuilder(setup.card, workspace_limit)
    product = Emulation(builder, job, setup.target, choices.budget, choices.repair, choices.repairs)
    footprints = list(product.footprints.values())
    if choices.sparse:  # Strassen's sums of quadrants would fill the blocks of zeros.
        footprints = [each._replace(may_strassen=False) for each in footprints]
    chosen = emulation.choose_tiling(builder, job, footprints)

    break_even = setup.goal.break_even if setup.goal else None
    if break_even and workspace_limit < setup.usual_limit:
        speedup = max(break_even.speedup(choices.budget.scheme), 1)
        if chosen.slowdown(product.footprint) > speedup:
            is_capped = setup.problem.settings.workspace is not None
            where = "this workspace" if is_capped else "the little memory that the GPU has free"
            outcome = Native(f"native should be faster than emulation in {where}")
            return native(setup, outcome, workspace_limit)
    return builder.program("emulated product", None, lambda: product.unroll(chosen), writes_result=True)


def native(setup: Setup, outcome: Native | None, workspace_limit: int) -> Program[Native | None]:
    """Builds the program that multiplies the staged operands natively, and gives it this outcome."""
    builder = ProgramBuilder(setup.card, workspace_limit)
    steps = partial(native_steps, builder, setup.job, setup.target, captured=setup.captured)
    return builder.program("native product", outcome, steps, writes_result=True)


def copy_back(setup: Setup, workspace_limit: int) -> Program[None]:
    """Builds the program that copies a staged result to the caller's array."""
    builder = ProgramBuilder(setup.card, workspace_limit)
    return builder.program("copy back", None, lambda: setup.copy_back, writes_result=True)


def measurement(card: Card | None, job: Job, name: str, workspace_limit: int) -> Program[Job]:
    """Builds the program that measures a job's factors into a lasting region of this name.

    Its outcome is the job with the addresses of its factors' tables.
    """
    builder = ProgramBuilder(card, workspace_limit)
    measuring = Measuring(builder, job, Region(name, lasting=True))
    return builder.program("measurement", measuring.job, measuring.unroll)


def proving(
    card: Card | None, job: Job, trial: Trial, levels: Levels | None, workspace_limit: int
) -> Program[None]:
    """Builds the program that tries a trial's budgets on every entry, and fills in any `levels`.

    It ends by posting the tallies of what each budget would leave to repair.
    """
    builder = ProgramBuilder(card, workspace_limit)
    tallies = builder.take(SCRATCH, "tallies", TALLY_BYTES)
    steps = emulation.proof_steps(builder, job, trial, levels, tallies)
    return builder.program(
        "proof", None, lambda: chain([Clear(tallies, TALLY_BYTES)], steps(), [Post(tallies, TALLY_BYTES)])
    )


def encoding(card: Card | None, factor: Factor, workspace_limit: int) -> Program[None]:
    """Builds the program that writes all the planes of a prepared factor, which has been measured."""
    assert factor.planes
    whole = factor.stack.whole
    panel = Panel(View(factor.stack, whole), table_of(factor, whole), shifts=None)
    step = Encode(((panel, factor.planes),), complete=True)
    return ProgramBuilder(card, workspace_limit).program("encoding", None, lambda: [step])
