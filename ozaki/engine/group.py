"""Separate products of differing shapes, gathered into a few batches on the GPU."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from ozaki.core.cache import cached
from ozaki.core.context import Context, OutOfMemory
from ozaki.core.job import Factor, Target
from ozaki.core.layout import Array, Sizes
from ozaki.core.observers import observed
from ozaki.engine import product
from ozaki.engine.problem import Problem
from ozaki.engine.staging import is_reachable
from ozaki.report import Report, publish, reports_wanted

# A member multiplies two matrices, "a" and "b", into a new one, "out". It comes with their addresses.
Member: TypeAlias = tuple[Problem, dict[str, int]]


def multiply(members: list[Member], context: Context, workspace: int | Array | None) -> None:
    """Computes each member's product, and publishes their reports in the same order."""
    problems = [problem for problem, _ in members]
    with observed(problems, context, problems[0].settings):
        classes = defaultdict(list)
        for index, problem in enumerate(problems):
            classes[cached(_size_class, problem)].append(index)
        done: dict[int, Report] = {}
        for size_class, indices in classes.items():
            if size_class and len(indices) > 1:
                with contextlib.suppress(OutOfMemory):  # Each member may still fit by itself.
                    reports = _multiply_as_batch([members[index] for index in indices], context, workspace)
                    done.update(zip(indices, reports, strict=False))
        for index, (problem, addresses) in enumerate(members):
            report = done.get(index)
            if report is None:
                report = product.multiply(problem, context, addresses, workspace, reports=reports_wanted())
            if report:
                publish(report)


def _size_class(problem: Problem) -> Hashable | None:
    """Returns a key that is equal for products that can share a batch, or None for one that must go alone.

    They can if they have the same types, and can be padded to one shape at most twice as long each way.
    """
    factor_types = problem.job.left.stack.dtype, problem.job.right.stack.dtype
    if problem.has_host_stacks or not problem.multiplies or factor_types != problem.types:
        return None
    if not all(map(is_reachable, problem.stacks)):
        return None
    m, n, k = problem.sizes
    octaves = (size.bit_length() for size in ((m - 1) // 256, (n - 1) // 256, (k - 1) // 128))
    return *octaves, *(stack.dtype for stack in problem.stacks)


def _batch_problem(like: Problem, count: int, sizes: Sizes, least_k: int) -> Problem:
    """Returns the problem of `count` products such as `like`, each read as if padded to these m, n and k."""
    m, n, k = sizes
    a, b, out = (stack._replace(ragged=True) for stack in like.stacks)
    left = Factor(a.resized((count,), m, k))
    right = Factor(b.resized((count,), n, k))
    target = Target(out.resized((count,), m, n))
    return Problem(left, right, target, out.dtype, like.settings, least_k=least_k, is_new=True)


def _multiply_as_batch(
    members: list[Member], context: Context, workspace: int | Array | None
) -> list[Report]:
    """Emulates members of one size class together, and returns their reports.

    If they are better computed one by one, it writes nothing and returns an empty list.
    """
    problems = [problem for problem, _ in members]
    sizes = [problem.sizes for problem in problems]
    largest = tuple(np.max(sizes, 0).tolist())
    least_k = min(k for _, _, k in sizes)
    batch = cached(_batch_problem, problems[0], len(members), largest, least_k)
    if context.is_capturing():
        return []

    # Each of the batch's stacks is addressed by a table, which has a `Member` of view.cuh for each matrix.
    names = "a", "b", "out"
    records: dict[str, list[Sizes]] = {name: [] for name in names}
    for problem, addresses in members:
        for name, shape_and_strides in zip(names, cached(_shapes_and_strides, problem), strict=True):
            records[name].append((addresses[name], *shape_and_strides))
    tables = np.array([records[name] for name in names])
    start, _owner = context.allocate(tables.nbytes)
    context.upload(start, tables)
    table_addresses = {name: start + number * tables[0].nbytes for number, name in enumerate(names)}
    report = product.multiply(batch, context, table_addresses, workspace)
    if report is None or report.method == "native":
        return []
    reason = f"{report.reason}; one of a group of {len(members)}"
    return [dataclasses.replace(report, shape=size, batch=1, reason=reason) for size in sizes]


def _shapes_and_strides(problem: Problem) -> list[Sizes]:
    """Returns the rows, columns, row stride and column stride of each of a member's three matrices."""
    records: list[Sizes] = []
    for stack in problem.stacks:
        _, row_axes, column_axes = stack.groups
        _, row_stride = row_axes[0]
        _, column_stride = column_axes[0]
        records.append((stack.rows, stack.columns, row_stride, column_stride))
    return records
