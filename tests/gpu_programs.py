"""Programs for GPUs that need not be present."""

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
from ozaki.schemes import ozaki1, ozaki2
from ozaki.schemes.scheme import Scaling

WORKSPACE_LIMIT = 2**35


def card(capability=(9, 0)):
    gemm = "multiply_hopper" if capability == (9, 0) else "multiply_ampere"
    return dispatch.Card(0, "a card", capability, 3 * WORKSPACE_LIMIT, dispatch.H200, gemm)


def present():
    """The GPU, as this run's profile has it."""
    return availability.card(0).planned_as(resolve({}).profile)


def layout(shape, dtype=float, device=0, order="C"):
    return Layout.packed(shape, np.dtype(dtype), device, order)


def problem(a, b, scalars=None, **more):
    """Of `matmul`; or given `scalars`, of `zgemm`. The rest are further layouts, and options."""
    layouts = {"a": a, "b": b} | {name: more.pop(name) for name in ("bias", "c", "out") if name in more}
    settings = Settings(**{"method": "ozaki2", **more})
    device = next((each.device for each in layouts.values() if each.device is not None), None)
    (context := Context()).device = device
    signature = Signature(
        layouts, NUMPY, context, Scalars(*Scalars.kinds(*scalars, settings) if scalars else ()), settings
    )
    if scalars:
        return (
            blas._build_plan(signature, (blas.Level3Routine(0, 2), a.dtype, "c", False, False)).steps[-1].work
        )
    return matmul_plan.build_plan(signature, (None, None, None)).steps[-1].work


def structured(routine, a, b):
    (context := Context()).device = 0
    signature = Signature({"a": a, "b": b}, NUMPY, context, Scalars(), Settings(method="ozaki2"))
    return blas._build_plan(signature, (routine, a.dtype, "c", False, False)).steps[-1].work


def first(posed, on=None, workspace_limit=WORKSPACE_LIMIT, overlaps=()):
    return build.first(posed, Placement(on or card()), overlaps, False, True, False, workspace_limit)


def usual(on):
    """Those that well-scaled data, a proof entry by entry and a repair take."""
    opening = first(problem(layout((7000, 3000)), layout((3000, 5000)), method="auto"), on)
    setup = opening.outcome
    trial = proof.trial(setup.goal.promise, setup.candidates.budgets, OPEN)
    repairs = Repairs(trial, 0, Levels(Address("levels"), Window(0, (), range(7000), range(5000))))
    yield opening
    yield build.proving(on, setup.job, repairs, Address("tallies"), WORKSPACE_LIMIT)
    yield build.emulated(
        setup, setup.job, setup.candidates.budgets[-1], True, repairs, False, WORKSPACE_LIMIT
    )


def unusual(on):
    """One of every other sort of kernel."""
    real, both = (False, False), (True, True)
    large = first(problem(layout((16384, 16384)), layout((16384, 16384))), on).outcome
    yield build.emulated(large, large.job, large.candidates.budgets[-1], False, None, False, WORKSPACE_LIMIT)
    yield first(problem(layout((3000, 3000), complex), layout((3000, 3000), complex), method="auto"), on)
    steps = Measuring(builder := ProgramBuilder(on, WORKSPACE_LIMIT), large.job, TABLES).unroll(
        large.candidates.ladder
    )
    yield builder.program("selection on prepared factors", None, lambda: steps)
    z = layout((40, 40), complex)
    yield first(problem(z, z), on._replace(gemm="cublas"))
    yield first(problem(z, z, (2j, 3), c=z), on)
    hermitian = first(structured(routines.symmetric(0, 0, True), z, z), on)
    yield hermitian
    yield build.emulated(
        setup := hermitian.outcome,
        setup.job,
        setup.candidates.budgets[-1],
        True,
        None,
        False,
        WORKSPACE_LIMIT,
    )
    single = first(problem(layout((9, 9), "F"), layout((9, 9), "F")), on).outcome
    shifted = (Factor(side.stack, shifts=Address("shifts")) for side in single.job[:2])
    yield (
        balanced := build.measurement(
            on, single.job._replace(left=next(shifted), right=next(shifted)), "t", WORKSPACE_LIMIT
        )
    )
    yield build.emulated(
        single, balanced.outcome, ozaki1.triangle(4, both), True, None, False, WORKSPACE_LIMIT
    )
    exact = first(
        problem(layout((9, 9)), layout((9, 9)), (2, 1), c=layout((9, 9)), accuracy="exact"), on
    ).outcome
    bands = ozaki2.holding(*[Scaling(2.0**180, True)] * 2, 2.0**360, 9, real)
    yield build.emulated(exact, exact.job, bands, False, None, False, WORKSPACE_LIMIT)
