"""The one product routine behind every public function: place it, decide how, run it, report it."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

import numpy as np

from ozaki import decision, epilogue, layout, pipeline, placement, report, shortcuts
from ozaki.job import Factor, Job, Native, Plan, Target
from ozaki.operand import PLAIN, Epilogue, Shape, Stack, Triangle, on_gpu
from ozaki.placement import Place
from ozaki.planning.dispatch import Work
from ozaki.prepared import Prepared
from ozaki.report import Report
from ozaki.settings import Settings
from ozaki.workspace import Workspace

_OTHER: dict[Triangle | None, Triangle | None] = {None: None, "upper": "lower", "lower": "upper"}


def multiply(
    left: Stack,
    right: Stack,
    out: Stack,
    settings: Settings,
    steps: Epilogue = PLAIN,
    triangle: Triangle | None = None,
    column_major: bool = False,
) -> shortcuts.Shortcut | None:
    """out[b, i, j] = steps(Σₜ left[b, i, t] · right[b, j, t]).

    The factors' batch axes broadcast to `out`'s. With a `triangle`, both factors hold the same
    array and the rest of `out` is left alone. Nothing is written before the last chance of an error.
    `column_major` is the order in which the calling function makes a result when it is given no `out`.
    Returns the way to repeat the product, if that is one cuBLAS call whatever the data.
    """
    call = None if triangle else shortcuts.describe(left, right, out, settings, steps, column_major)
    if shortcut := call and shortcuts.repeat(call, left, right, out, steps):
        return shortcut
    may_be_native = decision.native_allowed(settings, out.dtype)
    given, gemm = (left, right), None
    asked = shape = shape_of(left, right)
    hermitian = triangle is not None and left.conjugate != right.conjugate
    if (steps.addend is None) != (steps.beta == 0):
        steps = dataclasses.replace(steps, beta=0.0, addend=None)
    if on_gpu(settings.workspace) and any(
        stack and layout.may_overlap(stack.array, settings.workspace)
        for stack in (left, right, out, steps.addend, steps.bias)
    ):
        raise ValueError("the workspace buffer overlaps an operand or the result")
    left, right, steps = _clear_of(out, left, right, steps)
    if _rows_are_adjacent(out):  # the stages write fastest along rows
        left, right, out, triangle = right, left, out.transposed(), _OTHER[triangle]
        steps, shape, column_major = steps.mapped(Stack.transposed), shape_of(left, right), not column_major

    work = work_of(left, right, shape, out.dtype, triangle, column_major)
    where = placement.place(
        (left.array, right.array, out.array), work, settings, _must_emulate(settings, may_be_native)
    )
    with where.workspace(settings.workspace) as workspace:
        if steps.alpha == 0 or 0 in (shape.m, shape.n, shape.k, *shape.batch):
            job = Job(
                Factor(left), Factor(right), shape._replace(m=0), out.dtype, None, where.stages, workspace, 0
            )
            outcome: Plan | Native = _write_without_product(out, steps, triangle, hermitian)
        else:
            job = _job(left, right, shape, out.dtype, triangle, where, workspace)
            steps = steps.mapped(lambda stack: workspace.readable(stack, is_factor=False))
            target = Target(
                workspace.writable(out, triangle), steps, hermitian, _rounds_once(steps, settings)
            )
            stacks = job.left.stack, job.right.stack, target.out, steps.addend, steps.bias
            workspace.operands = (settings, triangle), stacks
            outcome = decision.decide(job, where, work, settings, may_be_native)
            decision.announce_fallback(outcome, job, settings)
            if isinstance(outcome, Plan):
                pipeline.emulate(job, outcome, target)
            else:
                workspace.room(0)
                workspace.check()
                gemm = job.stages.native(job, target)
            workspace.finish()
    if call and gemm and given in ((left, right), (right, left)) and _by_shape_alone(outcome, workspace):
        shortcut = shortcuts.remember(
            call, gemm, left is not given[0], decision.report_of(outcome, job, asked, settings)
        )
    if report.wanted():
        report.publish(decision.report_of(outcome, job, asked, settings))
    return shortcut


def explain(left: Stack, right: Stack, dtype: np.dtype[Any], settings: Settings) -> Report:
    """The report that `multiply` would give. The factors are measured and the proof is made."""
    may_be_native = decision.native_allowed(settings, dtype)
    shape = shape_of(left, right)
    work = work_of(left, right, shape, dtype)
    where = placement.place((left.array, right.array), work, settings, _must_emulate(settings, may_be_native))
    with where.workspace(settings.workspace) as workspace:
        if 0 in (shape.m, shape.n, shape.k, *shape.batch):
            job = Job(
                Factor(left), Factor(right), shape._replace(m=0), dtype, None, where.stages, workspace, 0
            )
            return decision.report_of(_NOTHING_TO_MULTIPLY, job, shape, settings)
        job = _job(left, right, shape, dtype, None, where, workspace)
        capacity = math.inf
        if not (on_gpu(left.array) or on_gpu(right.array)):
            result = np.broadcast_to(np.zeros((), dtype), (*shape.batch, shape.m, shape.n))
            capacity = workspace.writable(Stack(result, len(shape.batch)), None).capacity
        outcome = decision.decide(job, where, work, settings, may_be_native)
        if isinstance(outcome, Plan):
            pipeline.allocate_for(job, outcome, capacity)
        return decision.report_of(outcome, job, shape, settings)


def shape_of(left: Stack, right: Stack) -> Shape:
    batches = left.batch_shape, right.batch_shape
    batch = batches[0] if batches[0] == batches[1] else np.broadcast_shapes(*batches)
    return Shape(left.rows, right.rows, left.columns, batch, batches)


def work_of(
    left: Stack,
    right: Stack,
    shape: Shape,
    dtype: np.dtype[Any],
    triangle: Triangle | None = None,
    column_major: bool = False,
) -> Work:
    kinds = left.dtype.kind == "c", right.dtype.kind == "c"
    prepared = isinstance(left, Prepared), isinstance(right, Prepared)
    return Work(shape, kinds, decision.precision(dtype), 0.5 if triangle else 1.0, prepared, column_major)


def _must_emulate(settings: Settings, may_be_native: bool) -> bool:
    return not may_be_native or settings.method not in ("auto", "native")


def _job(
    left: Stack,
    right: Stack,
    shape: Shape,
    dtype: np.dtype[Any],
    triangle: Triangle | None,
    where: Place,
    workspace: Workspace,
) -> Job:
    def factor(stack: Stack) -> Factor:
        if isinstance(stack, Prepared) and stack.stages is where.stages:
            return dataclasses.replace(stack.factor, stack=stack)
        return Factor(workspace.readable(stack, is_factor=True))

    return Job(factor(left), factor(right), shape, dtype, triangle, where.stages, workspace, shape.k)


def _by_shape_alone(outcome: Plan | Native, workspace: Workspace) -> bool:
    """Whether the product went native with no look at the data, and with nothing to warn of."""
    return isinstance(outcome, Native) and not outcome.unproved and not workspace.peak


def _rows_are_adjacent(out: Stack) -> bool:
    _, rows, columns = layout.groups(out)
    return 0 < abs(rows[0][1]) < abs(columns[0][1])


def _clear_of(out: Stack, left: Stack, right: Stack, steps: Epilogue) -> tuple[Stack, Stack, Epilogue]:
    """Copy the inputs that writing to `out` would change before they are read."""

    def safe(stack: Stack) -> Stack:
        return stack.holding(stack.array.copy()) if layout.may_overlap(stack.array, out.array) else stack

    addend = steps.addend if steps.addend is None or steps.addend.array is out.array else safe(steps.addend)
    if steps.bias or addend is not steps.addend:
        steps = dataclasses.replace(steps, addend=addend, bias=steps.bias and safe(steps.bias))
    return safe(left), safe(right), steps


def _rounds_once(steps: Epilogue, settings: Settings) -> bool:
    """Whether alpha and beta belong inside the exact product's one rounding."""
    if settings.accuracy != "exact" or (steps.alpha == 1 and steps.addend is None):
        return False
    return all(not x.imag and abs(math.frexp(x.real)[0]) in (0, 0.5) for x in (steps.alpha, steps.beta))


_NOTHING_TO_MULTIPLY = Native("there is nothing to multiply")


def _write_without_product(out: Stack, steps: Epilogue, triangle: Triangle | None, hermitian: bool) -> Native:
    xp = sys.modules["cupy"] if on_gpu(out.array) else np
    if out.array.size:
        values = epilogue.times(steps.beta, steps.addend.array) if steps.addend else xp.zeros_like(out.array)
        values = epilogue.activated(values, steps.bias and steps.bias.array, steps.activation)
        xp.copyto(out.array, values, where=xp.asarray(layout.in_triangle(out.whole, triangle, xp)))
        if hermitian:
            epilogue.make_diagonal_real(out.array)
    return _NOTHING_TO_MULTIPLY
