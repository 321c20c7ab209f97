"""Predicts from its shapes alone how a `Pair` will run: whether natively, and in how much scratch memory."""

import os

from ozaki.api.frameworks.pair import Pair
from ozaki.core.cache import cached
from ozaki.core.layout import Device, Layout, Sizes
from ozaki.engine import build, outcomes
from ozaki.engine.build import Setup
from ozaki.engine.placement import method_for, place
from ozaki.engine.problem import Problem
from ozaki.engine.program import Program, Region
from ozaki.planning.plans import EmulationChoices
from ozaki.report import Report


def native_report(pair: Pair, a: Sizes, b: Sizes, device: Device) -> Report | None:
    """Returns the product's report if it is sure to be native and the framework may make it, or else None.

    Both operands must have the result's type. Only in double precision is a framework's product sure to keep
    its type's accuracy.
    """
    if pair.alpha != 1 or pair.dtype.char not in "dD" or not has_plain_blas(device):
        return None
    problems = pair.problems(Layout.packed(a, pair.dtype, device), Layout.packed(b, pair.dtype, device))
    if not problems:
        return None
    (problem,) = problems
    if problem.must_emulate:
        return None
    method, _reason = method_for(problem, place(problem))
    if method != "native":
        return None
    setup = _first_program(problem).outcome
    return setup.native and outcomes.report_of(setup, setup.native, 0)


def has_plain_blas(device: Device) -> bool:
    """Returns whether a framework's own product on this device is ordinary FP64 arithmetic.

    It is not on a CPU, where XLA flushes subnormal numbers. Nor is it if cuBLAS has been told to emulate, or
    if ozaki's preloaded library catches the calls of cuBLAS.
    """
    cublas_emulates = os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "0") != "0"
    is_preloaded = "libozaki" in os.environ.get("LD_PRELOAD", "")
    return device is not None and not cublas_emulates and not is_preloaded


def scratch_bytes(pair: Pair, a: Layout, b: Layout) -> int:
    """Returns enough GPU scratch for any budget that the first selection can name.

    Harder data may need more.
    """
    memory: list[tuple[Region, int]] = []
    for problem in pair.problems(a, b):
        first = _first_program(problem)
        memory += first.memory
        setup = first.outcome
        workspace_limit = _workspace_limit(problem, setup.usual_limit)
        budgets = setup.candidates.budgets if setup.candidates else ()
        for budget in budgets:
            memory += build.emulated(setup, setup.job, EmulationChoices(budget), workspace_limit).memory
    on_gpu = [(region, size) for region, size in memory if not region.on_host]
    lasting = sum(size for region, size in on_gpu if region.lasting)
    largest = max((size for _region, size in on_gpu), default=0)
    return lasting + largest


def _first_program(problem: Problem) -> Program[Setup]:
    """Returns the program that a call starts with, if nothing overlaps and no CUDA graph captures it."""
    placement = place(problem)
    workspace_limit = _workspace_limit(problem, placement.workspace_limit)
    return cached(build.first, problem, placement, (), False, True, False, workspace_limit)


def _workspace_limit(problem: Problem, default: int) -> int:
    """Returns the number of bytes that the caller gave as `workspace`, or else the default."""
    workspace = problem.settings.workspace
    return workspace if isinstance(workspace, int) else default
