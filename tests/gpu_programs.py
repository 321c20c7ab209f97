"""Helpers that build problems and programs for GPUs that need not be present."""

import numpy as np

from ozaki.api import blas, matmul_plan, routines
from ozaki.api.call_plan import Signature
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import Context
from ozaki.core.job import OPEN, Factor, Levels, Repairs
from ozaki.core.layout import Layout
from ozaki.core.settings import Settings, resolve
from ozaki.core.stack import Address, Window
from ozaki.cuda import availability
from ozaki.engine import build
from ozaki.engine.measuring import Measuring
from ozaki.engine.placement import Placement
from ozaki.engine.problem import Scalars
from ozaki.engine.program import ProgramBuilder
from ozaki.engine.staging import TABLES
from ozaki.planning import dispatch, proof
from ozaki.planning.plans import EmulationChoices
from ozaki.schemes import ozaki1, ozaki2
from ozaki.schemes.scheme import Scaling

WORKSPACE_LIMIT = 2**35


def card(capability=(9, 0)):
    """Returns an imaginary card of this compute capability, with an H200's profile."""
    gemm = "multiply_hopper" if capability == (9, 0) else "multiply_ampere"
    return dispatch.Card(0, "a card", capability, 3 * WORKSPACE_LIMIT, dispatch.H200, gemm)


def present():
    """Returns the machine's real GPU, planned for with this run's profile."""
    return availability.card(0).planned_as(resolve({}).profile)


def layout(shape, dtype=float, device=0, order="C"):
    return Layout.packed(shape, np.dtype(dtype), device, order)


def problem(a, b, scalars=None, **more):
    """Returns the problem of `matmul` on these layouts, or with `scalars` that of `zgemm` with `trans_b=2`.

    The keywords are options, or the layouts of "bias", "c" and "out".
    """
    layouts = {"a": a, "b": b} | {name: more.pop(name) for name in ("bias", "c", "out") if name in more}
    settings = Settings(**{"method": "ozaki2", **more})
    device = next((each.device for each in layouts.values() if each.device is not None), None)
    context = Context()
    context.device = device
    kinds = Scalars.kinds(*scalars, settings) if scalars else ()
    signature = Signature(layouts, NUMPY, context, Scalars(*kinds), settings)
    if scalars:
        return (
            blas._build_plan(signature, (blas.Level3Routine(0, 2), a.dtype, "c", False, False)).steps[-1].work
        )
    return matmul_plan.build_plan(signature, (None, None, None)).steps[-1].work


def structured(routine, a, b):
    """Returns the problem of a Level 3 routine, such as `hemm`, on these layouts."""
    context = Context()
    context.device = 0
    signature = Signature({"a": a, "b": b}, NUMPY, context, Scalars(), Settings(method="ozaki2"))
    return blas._build_plan(signature, (routine, a.dtype, "c", False, False)).steps[-1].work


def first(product, on=None, workspace_limit=WORKSPACE_LIMIT, overlaps=()):
    """Returns the first program of a problem, for the card `on`, which by default is a Hopper."""
    placement = Placement(on or card())
    return build.first(
        product,
        placement,
        overlaps,
        captured=False,
        may_wait=True,
        dry=False,
        workspace_limit=workspace_limit,
    )


def emulated(setup, budget=None, job=None, repair=False, repairs=None, workspace_limit=WORKSPACE_LIMIT):
    """Returns the program that follows a first one. By default it takes the largest candidate budget."""
    budget = budget or setup.candidates.budgets[-1]
    return build.emulated(setup, job or setup.job, EmulationChoices(budget, repair, repairs), workspace_limit)


def usual(on):
    """Yields the programs that well-scaled data, a proof entry by entry and a repair take."""
    opening = first(problem(layout((7000, 3000)), layout((3000, 5000)), method="auto"), on)
    setup = opening.outcome
    trial = proof.trial(setup.goal.promise, setup.candidates.budgets, OPEN)
    repairs = Repairs(trial, 0, Levels(Address("levels"), Window(0, (), range(7000), range(5000))))
    yield opening
    yield build.proving(on, setup.job, trial, repairs.levels, WORKSPACE_LIMIT)
    yield emulated(setup, repair=True, repairs=repairs)


def unusual(on):
    """Yields programs that between them launch every other sort of kernel."""
    real, both = (False, False), (True, True)
    large = first(problem(layout((16384, 16384)), layout((16384, 16384))), on).outcome
    yield emulated(large)
    yield first(problem(layout((3000, 3000), complex), layout((3000, 3000), complex), method="auto"), on)

    builder = ProgramBuilder(on, WORKSPACE_LIMIT)
    steps = Measuring(builder, large.job, TABLES).unroll(large.candidates.ladder)
    yield builder.program("selection on prepared factors", None, lambda: steps)

    z = layout((40, 40), complex)
    yield first(problem(z, z), on._replace(gemm="cublas"))
    yield first(problem(z, z, (2j, 3), c=z), on)
    hermitian = first(structured(routines.symmetric(0, 0, True), z, z), on)
    yield hermitian
    yield emulated(hermitian.outcome, repair=True)

    single = first(problem(layout((9, 9), "F"), layout((9, 9), "F")), on).outcome
    left = Factor(single.job.left.stack, shifts=Address("shifts"))
    right = Factor(single.job.right.stack, shifts=Address("shifts"))
    balanced = build.measurement(on, single.job._replace(left=left, right=right), "t", WORKSPACE_LIMIT)
    yield balanced
    yield emulated(single, ozaki1.triangle(4, both), balanced.outcome, repair=True)

    small = layout((9, 9))
    exact = first(problem(small, small, (2, 1), c=small, accuracy="exact"), on).outcome
    scaling = Scaling(2.0**180, True)
    yield emulated(exact, ozaki2.budget_for_size(scaling, scaling, 2.0**360, 9, real))
