"""Finds from a dry run's sample how hard a call's data is, by rehearsing the engine's proof on the CPU."""

import copy
import math

import numpy as np

from ozaki.api import call_plan, level3
from ozaki.api.call_plan import PlanBuilder
from ozaki.api.routines import Level3Routine
from ozaki.core.layout import Array
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.engine import product
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.estimates import Call, Difficulty
from ozaki.hooks.preload.ledger import Factors
from ozaki.planning import dispatch
from ozaki.planning.dispatch import Work
from ozaki.planning.rows import SLAB
from ozaki.planning.search import BY_MAXIMA
from ozaki.planning.selection import DENSE
from ozaki.report import Report

# If the GPU's own selection settles nothing, the host takes so much longer than the engine's plans allow for.
SEARCHING_SECONDS = 250e-6
LEAST_RUN = 8  # Fewer nonzeros than this in a row are taken to be scattered.


def difficulty(call: Call, factors: Factors, profile: Profile) -> Difficulty:
    """Returns the difficulty of a call whose largest product has these rows in its two factors."""
    work = estimates.largest_product(call)
    report, fill = _rehearsed(work, factors, profile), _fill(factors, work.shape.k)
    if report.method == "native" or not report.speedup:
        return Difficulty(math.inf, fill)
    seconds = dispatch.estimates(profile, work, "entrywise")
    slowdown = seconds.pop("native") / report.speedup / min(seconds.values())
    if fill < DENSE:  # The report has counted some of the same zeros.
        slowdown = max(slowdown, 1)
    return Difficulty(slowdown, fill, 0 if BY_MAXIMA in report.reason else SEARCHING_SECONDS)


def _rehearsed(work: Work, factors: Factors, profile: Profile) -> Report:
    """Returns the report of the sample's product, when every choice is priced as for the whole `work`."""
    reports = []

    def rehearse(
        build_plan: PlanBuilder[Level3Routine],
        routine: Level3Routine,
        values: dict[str, Array],
        settings: Settings,
        *_scalars: complex,
    ) -> None:
        plan, addresses, _owners = call_plan.prepare(build_plan, routine, values, settings, ())
        problem = copy.copy(plan.steps[-1].work)
        assert isinstance(problem, Problem)
        problem.work = work
        reports.append(product.multiply(problem, plan.signature.context, addresses, None, dry=True))

    left, right = factors
    result = np.empty((len(left), len(right)), left.dtype)
    level3.gemm(1, left, right, 0, result, 0, 1, Settings(profile=profile), execute=rehearse)
    assert reports[0]
    return reports[0]


def _fill(factors: Factors, k: int) -> float:
    """Returns about the share of a product's blocks in which neither factor is all zero.

    Only the zeros at the ends of a row that is dense between them count, as in a band or a triangle. A sample
    cannot tell whether the others line up in blocks.
    """
    nonzero = factors != 0
    columns = nonzero.shape[-1]
    starts, stops = nonzero.argmax(axis=-1), columns - nonzero[..., ::-1].argmax(axis=-1)
    is_scattered = nonzero.sum(axis=-1) < np.maximum((stops - starts) / 2, LEAST_RUN)
    starts[is_scattered], stops[is_scattered] = 0, columns
    overlaps = np.minimum.outer(*stops) - np.maximum.outer(*starts)
    return float(np.clip(overlaps / columns + SLAB / k, 0, 1).mean())
