"""Separate products of differing shapes, gathered into a few batches on the GPU."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ozaki import report
from ozaki.core.cache import cached
from ozaki.core.job import Factor, Target
from ozaki.core.layout import DType
from ozaki.core.settings import Settings
from ozaki.core.site import KernelError, OutOfMemory, Site
from ozaki.core.stack import Address, Stack
from ozaki.engine import adp, build, outcomes, product
from ozaki.engine.placement import place
from ozaki.engine.problem import Problem
from ozaki.engine.run import Run
from ozaki.engine.transit import is_reachable
from ozaki.report import Report

Member: TypeAlias = tuple[
    Problem, dict[str, int]
]  # the product of two matrices into a new one, and its addresses


def multiply(members: Sequence[Member], site: Site, workspace: Any) -> None:
    """`product.multiply` for each member. Reports come in the same order."""
    classes = defaultdict(list)
    for index, (problem, _) in enumerate(members):
        classes[cached(_size_class, problem)].append(index)
    done: dict[int, Report] = {}
    for size_class, indices in classes.items():
        if size_class and len(indices) > 1:
            try:
                done.update(
                    zip(indices, _together([members[i] for i in indices], site, workspace), strict=False)
                )
            except (OutOfMemory, KernelError):
                continue  # alone, each may still find a way
    for index, (problem, addresses) in enumerate(members):
        if index in done:
            report.publish(done[index])
        else:
            product.multiply(problem, site, addresses, workspace)


def _size_class(problem: Problem) -> object:
    """Equal for products that can be padded to one shape at most twice as long each way; None for loners."""
    types = tuple(stack.dtype for stack in problem.stacks)
    if (
        problem.crosses
        or not problem.multiplies
        or types[:2] != problem.types
        or not all(map(is_reachable, problem.stacks))
    ):
        return None
    m, n, k = problem.sizes
    return (*map(int.bit_length, ((m - 1) // 256, (n - 1) // 256, (k - 1) // 128)), *types)


def _padded(
    count: int,
    sizes: tuple[int, int, int],
    least_k: int,
    types: tuple[DType, ...],
    device: int,
    settings: Settings,
) -> Problem:
    m, n, k = sizes
    left, right, out = (
        Stack(Address(name), dtype, device, ((count, 0),), ((rows, 0),), ((columns, 0),), ragged=True)
        for name, dtype, rows, columns in zip(("a", "b", "out"), types, (m, n, m), (k, k, n), strict=True)
    )
    return Problem(Factor(left), Factor(right), Target(out), out.dtype, settings, least_k=least_k)


def _together(members: list[Member], site: Site, workspace: Any) -> list[Report]:
    """Their reports; or none, with nothing written, if they are better computed one by one."""
    first, sizes = members[0][0], [problem.sizes for problem, _ in members]
    largest, least_k = tuple(map(max, zip(*sizes, strict=True))), min(k for _, _, k in sizes)
    types = tuple(stack.dtype for stack in first.stacks)
    problem = cached(_padded, len(members), largest, least_k, types, first.device, first.settings)
    placement = place(problem)
    if cached(build.method_for, problem, placement)[0] == "native":
        return []
    run = Run(site, placement.card, {}, workspace)
    for number, name in enumerate(("a", "b", "out")):
        stacks = [(each.stacks[number], addresses[name]) for each, addresses in members]
        rows = [
            (at, each.rows, each.columns, each.groups[1][0][1], each.groups[2][0][1]) for each, at in stacks
        ]
        run.upload(name, np.array(rows, np.int64))  # view.cuh's Member
    setup = run.execute(build.first, problem, placement, (), False, True)
    verdict = run.verdict()
    assert setup.goal
    plan = product.by_verdict(setup, verdict) or adp.plan_without_repairs(
        setup.goal, setup.job, product.summaries_in(verdict)
    )
    if plan is None:
        return []
    if not verdict[0] == setup.gated >= 0:
        product.finish(setup, plan, run)
    plan = plan._replace(reason=f"one of a group of {len(members)}; {plan.reason}")
    whole = outcomes.report_of(setup, plan, run.peak)
    return [dataclasses.replace(whole, shape=size, batch=1) for size in sizes]
