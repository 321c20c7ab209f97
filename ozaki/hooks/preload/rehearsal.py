"""Finds from a dry run's sample how hard a call's data is, by rehearsing the engine's proof on the CPU."""

import copy
import math

import numpy as np
from numpy.typing import NDArray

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
from ozaki.planning import budgets, dispatch
from ozaki.planning.dispatch import Work
from ozaki.planning.plans import DENSE
from ozaki.planning.proof import Promise
from ozaki.planning.rows import SLAB
from ozaki.planning.search import BY_MAXIMA
from ozaki.report import Report

# If the GPU's own selection settles nothing, the host takes so much longer than the engine's plans allow for.
SEARCHING_SECONDS = 170e-6


def difficulty(call: Call, factors: Factors, profile: Profile) -> Difficulty:
    """Returns the difficulty of a call whose largest product has these rows in its two factors."""
    work = estimates.largest_product(call)
    report, fill = _rehearsed(work, factors, profile), _fill(factors, work.shape.k)
    if report.method == "native" or not report.speedup:
        return Difficulty(math.inf, fill)
    seconds = dispatch.estimates(profile, work, "entrywise")
    slowdown = seconds.pop("native") / report.speedup / min(seconds.values())
    if fill < DENSE:  # The report's time has counted some of the same zeros, but its INT8 products have not.
        k = work.shape.k
        ordinary = budgets.ordinary(Promise(report.method, "entrywise", work.precision, work.kinds, k, k))
        slowdown = max(slowdown, report.int8_gemms / ordinary.gemms, 1)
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

    A block is occupied if any row of its slab has a nonzero there, and a sample has only two of those rows.
    The more often these two occupy different blocks, the more blocks the other rows are taken to occupy.
    """
    columns = factors.shape[-1]
    starts = np.unique(np.arange(0, k, SLAB) * columns // k)
    occupied = np.logical_or.reduceat(factors != 0, starts, axis=-1)
    seen = occupied.mean(axis=(1, 2))
    seen_twice = (occupied[:, ::2] & occupied[:, 1::2]).mean(axis=(1, 2))
    fills = [min(once**2 / twice, 1) if twice else 1 for once, twice in zip(seen, seen_twice, strict=True)]
    return float(math.prod(fills))


def traits(factors: Factors) -> NDArray[np.floating]:
    """Returns a few figures, in bits, in which samples of like difficulty agree. They are quick to find.

    They are the share of nonzeros, the span of a typical row, and by how much a typical entry's terms fall
    short of its rows' norms.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(factors).astype(float)
        left, right = sizes = np.nan_to_num(sizes / sizes.max(axis=-1, keepdims=True))
        spans = -np.log2(sizes.min(axis=-1, where=sizes > 0, initial=1))
        norms = np.linalg.norm(sizes, axis=-1)
        shortfalls = np.log2(np.outer(*norms) / (left @ right.T))
    typical_shortfall = np.nan_to_num(shortfalls, posinf=0).mean()
    return np.array([np.log2((np.count_nonzero(sizes) + 1) / sizes.size), spans.mean(), typical_shortfall])
