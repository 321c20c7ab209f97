"""Separate products of differing shapes, gathered into a few batches on the GPU."""

import contextlib
import dataclasses
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from ozaki.core.cache import cached
from ozaki.core.context import OutOfMemory
from ozaki.core.job import Factor, Target
from ozaki.core.layout import Sizes
from ozaki.core.observers import observed
from ozaki.engine import product
from ozaki.engine.problem import Problem
from ozaki.engine.staging import is_reachable
from ozaki.report import Report, publish, reports_wanted

Member: TypeAlias = tuple[Problem, dict[str, int]]  # of two matrices into a new one, with its addresses


def multiply(members: list[Member], context: Any, workspace: Any) -> None:
    """Makes each member's product, and publishes their reports in the same order."""
    with observed([problem for problem, _ in members], context, members[0][0].settings):
        _multiply(members, context, workspace)


def _multiply(members: list[Member], context: Any, workspace: Any) -> None:
    classes, done = defaultdict(list), dict[int, Report]()
    for index, (problem, _) in enumerate(members):
        classes[cached(_size_class, problem)].append(index)
    for size_class, indices in classes.items():
        if size_class and len(indices) > 1:
            with contextlib.suppress(OutOfMemory):  # alone, each may still find a way
                reports = _together([members[index] for index in indices], context, workspace)
                done.update(zip(indices, reports, strict=False))
    for index, (problem, at) in enumerate(members):
        made = done.get(index) or product.multiply(problem, context, at, workspace, reports=reports_wanted())
        if made:
            publish(made)


def _size_class(problem: Problem) -> object:
    """Equal for products that can be padded to one shape at most twice as long each way; None for loners."""
    types, (m, n, k) = tuple(stack.dtype for stack in problem.stacks), problem.sizes
    if problem.crosses or not problem.multiplies or types[:2] != problem.types:
        return None
    sizes = (m - 1) // 256, (n - 1) // 256, (k - 1) // 128
    return all(map(is_reachable, problem.stacks)) and (*map(int.bit_length, sizes), *types)


def _padded(like: Problem, count: int, sizes: Sizes, least_k: int) -> Problem:
    (m, n, k), (a, b, c) = sizes, (stack._replace(ragged=True) for stack in like.stacks)
    left, right = Factor(a.resized((count,), m, k)), Factor(b.resized((count,), n, k))
    target = Target(c.resized((count,), m, n))
    return Problem(left, right, target, c.dtype, like.settings, least_k=least_k, is_new=True)


def _together(members: list[Member], context: Any, workspace: Any) -> list[Report]:
    """Their reports; or none, with nothing written, if they are better computed one by one."""
    sizes, names = [problem.sizes for problem, _ in members], ("a", "b", "out")
    largest, least_k = tuple(np.max(sizes, 0).tolist()), min(k for *_, k in sizes)
    problem = cached(_padded, members[0][0], len(members), largest, least_k)
    if context.is_capturing():
        return []
    # For each stack, a Member of view.cuh.
    records = [[(at[x], *cached(_member, each)[i]) for each, at in members] for i, x in enumerate(names)]
    tables = np.array(records)
    start, _owner = context.allocate(tables.nbytes)
    context.upload(start, tables)
    addresses = {name: start + number * tables[0].nbytes for number, name in enumerate(names)}
    whole = product.multiply(problem, context, addresses, workspace)
    if whole is None or whole.method == "native":
        return []
    reason = f"{whole.reason}; one of a group of {len(members)}"
    return [dataclasses.replace(whole, shape=size, batch=1, reason=reason) for size in sizes]


def _member(problem: Problem) -> list[Sizes]:
    return [(each.rows, each.columns, each.groups[1][0][1], each.groups[2][0][1]) for each in problem.stacks]
