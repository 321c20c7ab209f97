"""Separate products of differing shapes, gathered into a few batches on the GPU."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import NamedTuple

from ozaki import decision, pipeline, placement, product, report
from ozaki.job import Factor, Job, Target
from ozaki.operand import PLAIN, Shape, Stack, on_gpu
from ozaki.planning import adp
from ozaki.prepared import Prepared
from ozaki.report import Report
from ozaki.settings import Settings


class Member(NamedTuple):
    left: Stack
    right: Stack
    out: Stack


def multiply_group(lefts: list[Stack], rights: list[Stack], outs: list[Stack], settings: Settings) -> None:
    """`product.multiply` for each triple of two-dimensional stacks. Reports come in the same order."""
    members = list(map(Member, lefts, rights, outs))
    classes = defaultdict(list)
    for index, member in enumerate(members):
        classes[_size_class(member)].append(index)
    done: dict[int, Report] = {}
    for size_class, indices in classes.items():
        if size_class and len(indices) > 1:
            done.update(
                zip(indices, _multiply_together([members[i] for i in indices], settings), strict=False)
            )
    for index, member in enumerate(members):
        if index in done:
            report.publish(done[index])
        else:
            product.multiply(*member, settings)


def _size_class(member: Member) -> object:
    """Equal for products that can be padded to one shape at most twice as long each way; None for loners."""
    if not all(
        on_gpu(stack.array) and stack.array.size and not isinstance(stack, Prepared) for stack in member
    ):
        return None
    sizes = (member.left.rows - 1) // 256, (member.right.rows - 1) // 256, (member.left.columns - 1) // 128
    types = ((stack.dtype, stack.conjugate, stack.array.device.id) for stack in member)
    return (*map(int.bit_length, sizes), *types)


def _multiply_together(members: list[Member], settings: Settings) -> list[Report]:
    """Their reports; or none, with nothing written, if they are better computed one by one."""
    from ozaki.cuda.view import Group

    first, batch = members[0], (len(members),)
    sizes = [(member.left.rows, member.right.rows, member.left.columns) for member in members]
    m, n, k = map(max, zip(*sizes, strict=True))
    shape, dtype = Shape(m, n, k, batch, (batch, batch)), first.out.dtype
    work = product.work_of(first.left, first.right, shape, dtype)
    where = placement.place([first.out.array], work, settings, emulated=True)
    scheme, reason = decision.method(where, work, settings, decision.native_allowed(settings, dtype))
    if scheme == "native":
        return []
    with where.workspace(settings.workspace) as workspace:
        left, right, out = (Group(list(stacks), workspace) for stacks in zip(*members, strict=True))
        job = Job(
            Factor(left),
            Factor(right),
            shape,
            dtype,
            None,
            where.stages,
            workspace,
            min(size[2] for size in sizes),
        )
        plan = adp.plan_without_repairs(job, decision.promise_of(job, scheme, settings), settings)
        if plan is None:
            return []
        pipeline.emulate(job, plan, Target(out, PLAIN, hermitian=False, fused=False))
    plan = plan._replace(reason=f"{reason}; one of a group of {len(members)}; {plan.reason}")
    whole = decision.report_of(plan, job, shape, settings)
    return [dataclasses.replace(whole, shape=size, batch=1) for size in sizes]
