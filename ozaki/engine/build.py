"""The programs. Each builder is pure, and takes as its last argument the room that it may use."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ozaki.core.cache import cached
from ozaki.core.job import Factor, Gate, Job, Repairs, Target
from ozaki.core.profile import Profile
from ozaki.core.stack import Address, Shape, View
from ozaki.core.steps import UNSETTLED, Encode, Panel, Step
from ozaki.engine import emulation
from ozaki.engine.emulation import Emulation
from ozaki.engine.measuring import Measuring
from ozaki.engine.native import native_steps
from ozaki.engine.placement import Placement, method_for
from ozaki.engine.problem import Problem
from ozaki.engine.program import SCRATCH, Program, ProgramBuilder, Region
from ozaki.engine.run import too_small
from ozaki.engine.staging import TABLES, Arrival, Names, table
from ozaki.planning import budgets, selection, tiling
from ozaki.planning.break_even import BreakEven
from ozaki.planning.dispatch import Card
from ozaki.planning.plans import Goal, Native, Plan, tile_repair
from ozaki.planning.proof import Promise
from ozaki.planning.screening import NO_SCREENING, Screening, screening
from ozaki.schemes.scheme import MAGNITUDES, Budget

MOST_INDICES = 2**31 - 2**10  # the kernels index rows and columns, padding included, with 32 bits
MOST_GATED_BYTES = (
    3 * 2**29
)  # a product that needs more is so long that it may as well wait for the selection
MOST_OVERSTEPPED = 2**20  # past a cap, by the tables that are needed to tell how much would do


@dataclass(frozen=True, eq=False)
class Setup:
    """What the first program leaves for any later ones."""

    problem: Problem
    card: Card | None
    profile: Profile | None  # None on the CPU, unless the reference acts as a card
    usual_limit: int
    job: Job
    target: Target
    departure: tuple[Step, ...]  # once the target is complete
    reason: str
    captured: bool
    native: Native | None = None  # if no data is needed to choose native
    goal: Goal | None = None
    plan: Plan | None = None  # if the host cannot wait to hear of the data
    screening: Screening = NO_SCREENING
    candidates: selection.Candidates | None = None  # if the program ends with a selection
    gated: int = -1  # the level for which it then makes the product too


def first(
    problem: Problem,
    place: Placement,
    overlaps: Names,
    captured: bool,
    waits: bool,
    dry: bool,
    workspace_limit: int,
) -> Program[Setup]:
    """Every call starts with this program, and most end with it."""
    card, settings, builder = place.card, problem.settings, ProgramBuilder(place.card, workspace_limit)
    method, reason = method_for(problem, place)
    if method != "native":
        check_size(problem.job.shape)
    arrival = Arrival(problem, builder, overlaps, captured, native=method == "native")
    job, target = arrival.job, arrival.target
    setup = Setup(
        problem, card, place.profile, place.workspace_limit, job, target, arrival.departure, reason, captured
    )
    if method == "native":
        # The caller may want to hear first that a scheme will not run. A group is never native as one.
        later = problem.is_group or (problem.multiplies and settings.method not in ("auto", "native"))
        setup = replace(setup, native=Native(reason, unproved=later))
        if later:
            return builder.program("arrival", setup, lambda: arrival.steps)
        product = partial(native_steps, builder, job, target, problem.multiplies, captured)
        return builder.program("native product", setup, lambda: chain(arrival.steps, product()), final=True)

    bits, may_lose = problem.work.precision, not (problem.must_emulate or problem.is_group)
    promise = Promise(method, settings.accuracy, bits, job.kinds, job.shape.k, problem.least_k)
    break_even = cached(BreakEven, place.profile, problem.work) if place.profile and may_lose else None
    repair = tile_repair(place.profile or settings.profile)
    goal = Goal(promise, settings.max_bits, settings.fallback != "native", repair, break_even)
    measuring = Measuring(builder, job, TABLES)
    job, setup = measuring.job, replace(setup, job=measuring.job, goal=goal)
    if settings.workspace is not None and builder.least > max(workspace_limit, MOST_OVERSTEPPED):
        usual = emulation.footprint(job, MAGNITUDES._replace(scheme=budgets.ordinary(promise)), card)
        raise too_small(
            workspace_limit, builder.sizes[TABLES] + sum(tiling.smallest(job.shape).buffers(usual))
        )
    if not waits:
        plan = goal.blind_plan(job, Gate(measuring.selection, UNSETTLED))
        setup, ladder = replace(setup, plan=plan), plan.repairs and selection.only(promise, plan.budget)
        return builder.program(
            "measurement", setup, lambda: chain(arrival.steps, measuring.unroll(ladder, False))
        )

    # Host arrays take so long to arrive that a proof made in vain hardly counts.
    may_sample = not (problem.crosses and card) and tiling.fits_axes(job.shape, job.shape.batch)
    screen, candidates = screening(goal, may_sample), selection.candidates(goal, job)
    gated = _gated(builder, job, target, candidates, measuring.selection)
    level, title = (candidates.likeliest, "emulated product") if gated else (-1, "measurement")
    setup = replace(setup, screening=screen, candidates=candidates, gated=level)
    measure = partial(measuring.unroll, candidates.ladder, True, screen.sampling)
    return builder.program(title, setup, lambda: chain(arrival.steps, measure(), [] if dry else gated))


def _gated(
    builder: ProgramBuilder, job: Job, target: Target, found: selection.Candidates, at: Address
) -> list[Step]:
    """The product for the likeliest selection, queued behind it so that the GPU need not wait for the host."""
    if found.likeliest < 0 or any(x and x.slots for x in (job.left.stack, job.right.stack, *target[:3])):
        return []
    builder.reuse(SCRATCH)
    product = Emulation(builder, job, target, found.budgets[found.likeliest], repair=False, repairs=None)
    cost, workspace_limit = product.cost, min(builder.workspace_limit - builder.held, MOST_GATED_BYTES)
    if sum(tiling.uncut(job.shape).buffers(cost)) > workspace_limit:
        return []
    chosen = tiling.fitting(job.shape, cost, workspace_limit, job.triangle is not None)
    is_whole = chosen[:5] == tiling.uncut(job.shape)[:5]
    return list(product.unroll(chosen, Gate(at, found.likeliest))) if is_whole else []


def check_size(shape: Shape) -> None:
    left, right = shape.factor_counts
    if max(left * shape.m, right * shape.n, shape.k, shape.count) > MOST_INDICES:
        raise ValueError(
            f"a product of {shape.count} × {shape.m} × {shape.n} × {shape.k} is too long: "
            f"a factor may have {MOST_INDICES} rows in all, and as many columns"
        )


def emulated(
    setup: Setup,
    job: Job,
    budget: Budget,
    repair: bool,
    repairs: Repairs | None,
    sparse: bool,
    workspace_limit: int,
) -> Program[Native | None]:
    """The product under a plan; or native, with the reason as outcome, if that is faster in this room."""
    builder, break_even = ProgramBuilder(setup.card, workspace_limit), setup.goal and setup.goal.break_even
    product = Emulation(builder, job, setup.target, budget, repair, repairs)
    # Strassen's sums of quadrants would fill the blocks of zeros.
    costs = [each._replace(may_strassen=False) if sparse else each for each in product.uses.values()]
    chosen = emulation.cut(builder, job, costs)
    lead = (
        max(break_even.speedup(budget.scheme), 1)
        if break_even and workspace_limit < setup.usual_limit
        else None
    )
    if lead and chosen.slowdown(product.cost) > lead:
        is_capped = setup.problem.settings.workspace is not None
        where = "this workspace" if is_capped else "the little memory that the GPU has free"
        return native(setup, Native(f"native should be faster than emulation in {where}"), workspace_limit)
    return builder.program("emulated product", None, lambda: product.unroll(chosen), final=True)


def native(setup: Setup, outcome: Native | None, workspace_limit: int) -> Program[Native | None]:
    builder = ProgramBuilder(setup.card, workspace_limit)
    steps = partial(native_steps, builder, setup.job, setup.target, captured=setup.captured)
    return builder.program("native product", outcome, steps, final=True)


def departure(setup: Setup, workspace_limit: int) -> Program[None]:
    return ProgramBuilder(setup.card, workspace_limit).program(
        "departure", None, lambda: setup.departure, final=True
    )


def measurement(card: Card | None, job: Job, name: str, workspace_limit: int) -> Program[Job]:
    measuring = Measuring(builder := ProgramBuilder(card, workspace_limit), job, Region(name, lasting=True))
    return builder.program("measurement", measuring.job, measuring.unroll)


def proving(
    card: Card | None, job: Job, repairs: Repairs, tallies: Address, workspace_limit: int
) -> Program[None]:
    steps = emulation.proving(
        builder := ProgramBuilder(card, workspace_limit), job, repairs.trial, repairs.levels, tallies
    )
    return builder.program("proof", None, steps)


def encoding(card: Card | None, factor: Factor, workspace_limit: int) -> Program[None]:
    assert factor.planes
    panel = Panel(View(factor.stack, whole := factor.stack.whole), table(factor, whole), None)
    step = Encode(((panel, factor.planes),), complete=True)
    return ProgramBuilder(card, workspace_limit).program("encoding", None, lambda: [step])
