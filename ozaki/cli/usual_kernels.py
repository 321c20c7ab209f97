"""Finds the kernels that programs usually need, by planning sample products for a card and running none."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from ozaki.api import level3
from ozaki.api.call_plan import PlanBuilder, Signature
from ozaki.api.routines import Level3Routine
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import Context
from ozaki.core.job import OPEN, Factor, Job, Levels, Repairs
from ozaki.core.layout import Layout
from ozaki.core.settings import Settings
from ozaki.core.stack import Address, Window
from ozaki.core.steps import Step
from ozaki.cuda import entrywise_launches, solver_launches
from ozaki.cuda.launches import Launch, launches
from ozaki.cuda.variants import Variant
from ozaki.engine import build
from ozaki.engine.build import Setup
from ozaki.engine.placement import Placement
from ozaki.engine.problem import Problem, Scalars
from ozaki.engine.program import Program
from ozaki.planning import budgets, proof
from ozaki.planning.dispatch import Card
from ozaki.planning.plans import EmulationChoices
from ozaki.schemes import ozaki2
from ozaki.schemes.scheme import Budget

_Samples: TypeAlias = Callable[[Layout, Settings], Iterator[Problem]]

_DOUBLE_TYPES = np.dtype(np.float64), np.dtype(np.complex128)
# A product of the first order is emulated in one block. One of the second takes Strassen's algorithm.
_MEDIUM_ORDER, _LARGE_ORDER = 4096, 16384
# Data seldom gains with more than so many moduli beyond the ordinary number, even if it has blocks of zeros.
_MOST_FURTHER_MODULI = 14
_LONGER_LEVEL = 5  # On this level of a ladder, the integers take one more word than on the lowest.


def usual_variants(card: Card, settings: Settings) -> list[Variant]:
    """Returns the variants that double precision usually needs on a card, with the commonest first.

    They are for the solvers, and for products under the options' method, at their accuracy and "normwise".
    """
    if card.obstacle:
        return []
    method = "auto" if settings.method == "native" else settings.method
    accuracies = dict.fromkeys([settings.accuracy, "normwise"])  # Cholesky's updates are "normwise".
    choices = [Settings(accuracy=accuracy, method=method) for accuracy in accuracies]

    def first_programs(products: _Samples, order: int) -> list[Program[Setup]]:
        layouts = [Layout.packed((order, order), dtype, card.number, "F") for dtype in _DOUBLE_TYPES]
        samples = (products(layout, each) for each in choices for layout in layouts)
        return _first_programs(card, itertools.chain.from_iterable(samples))

    def launches_of(steps: Iterable[Step]) -> Iterator[Launch]:
        return (launch for step in steps for launch in launches(step, card))

    general = first_programs(_general_products, _MEDIUM_ORDER)
    structured = first_programs(_structured_products, _MEDIUM_ORDER)
    large = first_programs(_plain_products, _LARGE_ORDER) + first_programs(_structured_products, _LARGE_ORDER)
    found = itertools.chain(
        launches_of(step for first in general for step in (*first.head, *first.sequel())),
        _solver_launches(card),
        launches_of(step for first in general for step in _steps_for_hard_data(first.outcome)),
        launches_of(step for first in large + structured for step in (*first.head, *first.sequel())),
        launches_of(step for first in general for step in _steps_for_other_moduli(first.outcome)),
        launches_of(step for first in structured for step in _steps_for_hard_data(first.outcome)),
    )
    return list(dict.fromkeys(launch.variant for launch in found))


def _plain_products(a: Layout, settings: Settings) -> Iterator[Problem]:
    """Yields the product of two matrices with this layout."""
    yield from level3.gemm(1, a, a, 0, a, 0, 0, settings, execute=_plan) or ()


def _general_products(a: Layout, settings: Settings) -> Iterator[Problem]:
    """Yields that product in each transposition, then an update, and then a rank-k update."""
    for trans_a, trans_b in itertools.product((0, 1), repeat=2):
        yield from level3.gemm(1, a, a, 0, a, trans_a, trans_b, settings, execute=_plan) or ()
    yield from level3.gemm(-1, a, a, 1, a, 0, 0, settings, execute=_plan) or ()
    yield from level3.rank_k(-1, a, 1, a, 0, 1, a.dtype.kind == "c", settings, _plan) or ()


def _structured_products(a: Layout, settings: Settings) -> Iterator[Problem]:
    """Yields the products of a symmetric or Hermitian matrix, and of a triangular one, with a general one."""
    yield from level3.symm(1, a, a, 0, a, 0, 1, a.dtype.kind == "c", settings, _plan) or ()
    yield from level3.trmm(1, a, a, 0, 1, 0, 0, settings, a, _plan) or ()


def _plan(
    build_plan: PlanBuilder[Level3Routine],
    routine: Level3Routine,
    layouts: dict[str, Layout],
    settings: Settings,
    alpha: complex,
    beta: complex,
) -> list[Problem]:
    """Does what `level3.problems` does, for layouts that have no arrays."""
    context = Context()
    context.device = layouts["a"].device
    scalars = Scalars() if alpha == 1 and beta == 0 else Scalars(*Scalars.kinds(alpha, beta, settings))
    plan = build_plan(Signature(layouts, NUMPY, context, scalars, settings), routine)
    return [step.work for step in plan.steps if isinstance(step.work, Problem)]


def _first_programs(card: Card, problems: Iterable[Problem]) -> list[Program[Setup]]:
    """Returns the first program of each problem that the card would try to emulate."""
    placement = Placement(card)
    limit = placement.workspace_limit
    programs = (
        build.first(problem, placement, (), captured=False, may_wait=True, dry=False, workspace_limit=limit)
        for problem in problems
    )
    return [program for program in programs if not program.outcome.native]


def _steps_for_hard_data(setup: Setup) -> Iterator[Step]:
    """Yields the steps that prove each entry and repair those that fail, without and with balancing."""
    assert setup.goal
    promise, job, limit = setup.goal.promise, setup.job, setup.usual_limit
    if promise.accuracy != "entrywise":
        return
    ladder = budgets.generic_ladder(promise)
    levels = Levels(Address("levels"), Window(0, job.shape.batch, range(job.shape.m), range(job.shape.n)))
    repairs = Repairs(proof.trial(promise, ladder, OPEN), 0, levels)
    jobs = [job]
    if not job.gram:
        left, right = (Factor(side.stack, shifts=Address("shifts")) for side in (job.left, job.right))
        balanced = build.measurement(setup.card, job._replace(left=left, right=right), "balanced", limit)
        jobs.append(balanced.outcome)
        yield from balanced.head
    for each in jobs:
        yield from build.proving(setup.card, each, repairs.trial, levels, limit).head
        for budget in ladder[0], ladder[_LONGER_LEVEL]:
            yield from _emulated(setup, each, budget, repairs)


def _steps_for_other_moduli(setup: Setup) -> Iterator[Step]:
    """Yields the product's steps for each number of moduli that is not rare, the likeliest first.

    Hard data needs more than the ordinary number, and data of few bits, such as whole numbers, needs fewer.
    """
    assert setup.goal
    promise = setup.goal.promise
    if promise.method != "ozaki2":
        return
    ordinary = len({each.modulus for each in budgets.ordinary(promise).sums})
    most = min(ordinary + _MOST_FURTHER_MODULI, ozaki2.most_moduli(promise.kinds))
    for count in *range(ordinary, most + 1), *range(ordinary - 1, 0, -1):
        budget = ozaki2.split_capacity(count, promise.kinds, spans=(np.inf, np.inf), limits=(np.inf, np.inf))
        yield from _emulated(setup, setup.job, budget, None)


def _emulated(setup: Setup, job: Job, budget: Budget, repairs: Repairs | None) -> tuple[Step, ...]:
    """Returns the first steps of a dense product under this budget."""
    return build.emulated(
        setup, job, EmulationChoices(budget, repairs is not None, repairs), setup.usual_limit
    ).head


def _solver_launches(card: Card) -> Iterator[Launch]:
    """Yields a launch of each of the solvers' kernels."""
    yield from solver_launches.samples(card)
    for threads, dtype in itertools.product(solver_launches.PANEL_THREADS, _DOUBLE_TYPES):
        yield from solver_launches.recursion_samples(dtype, card, Settings(), threads)
    for dtype in _DOUBLE_TYPES:
        yield from entrywise_launches.samples(dtype)
