"""The programs. Each builder is pure, and takes as its last argument the room that it may use."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ozaki.core.job import Factor, Job, Levels, Repairs, Target, Trial
from ozaki.core.stack import Address, Shape, View
from ozaki.core.steps import Encode, Gate, Judge, Panel, Step
from ozaki.engine import emulation
from ozaki.engine.emulation import Emulation, Measuring
from ozaki.engine.native import NativeProduct
from ozaki.engine.problem import Problem
from ozaki.engine.program import Draft, Program, Region
from ozaki.engine.run import too_small, usual_room
from ozaki.engine.transit import TABLES, Arrival, table
from ozaki.planning import budgets, dispatch, tiling, verdict
from ozaki.planning.dispatch import Card
from ozaki.planning.proof import Promise
from ozaki.planning.race import Race
from ozaki.planning.search import Goal, Native
from ozaki.planning.verdict import Candidates
from ozaki.schemes.scheme import MAGNITUDES, Budget

MOST_INDICES = 2**31 - 2**10  # the kernels index rows and columns, padding included, with 32 bits
MOST_GATED_BYTES = (
    3 * 2**29
)  # a product that needs more is so long that waiting for the verdict costs nothing
SCREENED_ROWS = 64
MOST_OVERSTEPPED_TABLES = 2**20


class Placement(NamedTuple):
    card: Card | None
    why: str = ""  # for the CPU
    obstacle: str | None = None  # what keeps this call from emulating


@dataclass(frozen=True, eq=False)
class Setup:
    """What the first program leaves for any later ones."""

    problem: Problem
    card: Card | None
    job: Job
    target: Target
    departure: tuple[Step, ...]  # once the target is complete
    reason: str
    native: Native | None = None  # if no data is needed to choose native
    goal: Goal | None = None
    candidates: Candidates | None = None  # if the program ends with a verdict
    gated: int = -1  # the level for which it then makes the product too


def first(
    problem: Problem,
    placement: Placement,
    overlapping: tuple[str, ...],
    capturing: bool,
    waits: bool,
    room: int,
) -> Program[Setup]:
    """Every call starts with this program, and most end with it."""
    card, settings = placement.card, problem.settings
    draft = Draft(card, room)
    method, reason = method_for(problem, placement)
    if method != "native":
        check_size(problem.job.shape)
    arrival = Arrival(problem, draft, overlapping, capturing)
    job, target = arrival.job, arrival.target

    if method == "native":
        outcome = Native(reason, unproved=problem.multiplies and settings.method not in ("auto", "native"))
        setup = Setup(problem, card, job, target, arrival.departure, reason, outcome)
        if outcome.unproved:  # the caller may want to hear of that first
            return draft.program("arrival", lambda: arrival.steps, setup, final=False)
        product = NativeProduct(draft, job, target, problem.multiplies, capturing)
        return draft.program(
            "native product", lambda: itertools.chain(arrival.steps, product.steps()), setup, final=True
        )

    promise = Promise(
        method, settings.accuracy, problem.work.precision, job.kinds, job.shape.k, problem.least_k
    )
    races = card and settings.method == "auto" and problem.may_be_native and not job.left.stack.ragged
    race = Race(card.profile, problem.work) if card and races else None
    goal = Goal(promise, settings.max_bits, settings.fallback != "native", race)
    if is_screened(goal, job):
        setup = Setup(problem, card, job, target, arrival.departure, reason, goal=goal)
        return draft.program("arrival", lambda: arrival.steps, setup, final=False)

    measuring = Measuring(draft, job, TABLES)
    job, candidates, gated, after = measuring.job, None, -1, list[Step]()
    if settings.workspace is not None and draft.least > max(room, MOST_OVERSTEPPED_TABLES):
        usual = Budget(budgets.ordinary(promise), *MAGNITUDES[1:])
        blocks = sum(tiling.smallest(job.shape).buffers(emulation.footprint(job, usual, card)))
        raise too_small(room, draft.sizes[TABLES] + blocks)
    if waits:
        assert job.left.summary and job.right.summary
        candidates = verdict.candidates(goal, job)
        after.append(Judge(job.left.summary, job.right.summary, candidates.ladder, measuring.verdict))
        after += _gated_product(draft, job, target, candidates, measuring.verdict)
        gated = candidates.likeliest if len(after) > 1 else -1
    setup = Setup(problem, card, job, target, arrival.departure, reason, None, goal, candidates, gated)
    return draft.program(
        "emulated product" if gated >= 0 else "measurement",
        lambda: itertools.chain(arrival.steps, measuring.steps(), after),
        setup,
        final=False,
    )


def _gated_product(draft: Draft, job: Job, target: Target, candidates: Candidates, at: Address) -> list[Step]:
    """The product for the likeliest verdict, queued behind it so that the GPU need not wait for the host."""
    if candidates.likeliest < 0 or any(
        stack and stack.slots for stack in (job.left.stack, job.right.stack, *target[:3])
    ):
        return []
    product = Emulation(draft, job, target, candidates.budgets[candidates.likeliest], repair=False)
    cost, room = product.uses["product"], min(draft.room - draft.held, MOST_GATED_BYTES)
    if sum(tiling.Tiling(job.shape, job.shape.batch, *job.shape[:3]).buffers(cost)) > room:
        return []
    chosen = tiling.fitting(job.shape, cost, room, job.triangle is not None)
    return list(product.steps(chosen, Gate(at, candidates.likeliest))) if chosen.is_whole else []


def method_for(problem: Problem, placement: Placement) -> tuple[str, str]:
    """The method to try, before any data is seen, and why."""
    settings, card = problem.settings, placement.card
    if not problem.multiplies:
        return "native", "there is nothing to multiply"
    if obstacle := placement.obstacle or (settings.method != "native" and card and card.obstacle):
        if not problem.may_be_native:
            raise RuntimeError(f"accuracy={settings.accuracy!r} needs emulation, but {obstacle}")
        return "native", obstacle
    if settings.method != "auto":
        return settings.method, f'method="{settings.method}"'
    if card is None and problem.may_be_native:
        return "native", f"the BLAS is fastest on a CPU, and {placement.why}"
    profile = card.profile if card else dispatch.H200
    return dispatch.choose(profile, problem.work, settings.accuracy, problem.may_be_native)


def is_screened(goal: Goal, job: Job) -> bool:
    """Whether the factors are so slow to measure that a few of their rows are tried first."""
    if goal.promise.accuracy != "entrywise" or goal.avoid_repairs or max(job.shape[:2]) < 8 * SCREENED_ROWS:
        return False
    return bool(goal.race and goal.race.is_worth_screening())


def check_size(shape: Shape) -> None:
    left, right = shape.factor_counts
    if max(left * shape.m, right * shape.n, shape.k, shape.count) > MOST_INDICES:
        raise ValueError(
            f"a product of {shape.count} × {shape.m} × {shape.n} × {shape.k} is too long: "
            f"a factor may have {MOST_INDICES} rows in all, and as many columns"
        )


def emulated(
    setup: Setup, job: Job, budget: Budget, repair: bool, repairs: Repairs | None, room: int
) -> Program[Native | None]:
    """The product under a plan; or the native one, if in this little room that is faster."""
    draft = Draft(setup.card, room)
    product = Emulation(draft, job, setup.target, budget, repair, repairs)
    chosen = emulation.cut(draft, job, list(product.uses.values()))
    race = setup.goal and setup.goal.race
    if (
        race
        and room < usual_room(setup.card)
        and race.is_lost(budget.scheme, 0, chosen.slowdown(product.uses["product"]))
    ):
        capped = setup.problem.settings.workspace is not None
        where = "this workspace" if capped else "the little memory that the GPU has free"
        return native(setup, Native(f"native should be faster than emulation in {where}"), room)
    return draft.program("emulated product", lambda: product.steps(chosen), None, final=True)


def native(setup: Setup, outcome: Native | None, room: int) -> Program[Native | None]:
    draft = Draft(setup.card, room)
    return draft.program(
        "native product", NativeProduct(draft, setup.job, setup.target, True).steps, outcome, final=True
    )


def departure(setup: Setup, room: int) -> Program[None]:
    return Draft(setup.card, room).program("departure", lambda: setup.departure, None, final=True)


def measurement(card: Card | None, job: Job, name: str, room: int) -> Program[Job]:
    draft = Draft(card, room)
    measuring = Measuring(draft, job, Region(name, lasting=True))
    return draft.program("measurement", measuring.steps, measuring.job, final=False)


def proof(
    card: Card | None, job: Job, trial: Trial, levels: Levels | None, tallies: Address, room: int
) -> Program[None]:
    draft = Draft(card, room)
    return draft.program("proof", emulation.proving(draft, job, trial, levels, tallies), None, final=False)


def encoding(card: Card | None, factor: Factor, room: int) -> Program[None]:
    planes = factor.planes
    assert planes
    panel = Panel(View(factor.stack, planes.window), table(factor, planes.window), None)
    return Draft(card, room).program("encoding", lambda: [Encode(((panel, planes),))], None, final=False)
