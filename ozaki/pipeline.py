"""Runs the stages over a product, block by block. The same loops drive the twin and the GPU.

measure → (plan, with prove) → encode → multiply → decode → repair
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.job import Factor, Job, Levels, Plan, Planes, Target, Trial
from ozaki.operand import Window
from ozaki.planning import tiling
from ozaki.planning.proof import LEVELS
from ozaki.planning.rows import ROW, Summary
from ozaki.planning.tiling import Block, Footprint, Tiling
from ozaki.schemes import strassen
from ozaki.schemes.scheme import CHUNK, MAGNITUDES, Budget, Encoding, Scaling, Scheme
from ozaki.workspace import ALIGNMENT, Buffer

CHUNK_RECORD = 32  # bytes that measuring holds for each chunk of a row
SURE_ROOM = 2**26  # the smallest block of any scheme fits in this
ONE_BYTE_EACH = Footprint(left=0, right=0, out=1)


def measure(
    job: Job,
    factors: Sequence[Factor],
    wait: bool = True,
    meanwhile: Callable[[], None] | None = None,
    name: str | None = None,
) -> None:
    """Fill in the rows of those factors that lack them and, at the price of one wait, their summaries.

    `meanwhile` may queue work for a GPU to do during that wait. A `name` makes the measuring repeatable.
    """
    workspace = job.workspace
    fresh = [factor for factor in factors if factor.rows is None]
    if not fresh:
        return
    mirrored = job.triangle and len(fresh) == 2
    distinct = fresh[:1] if mirrored else fresh

    def work() -> list[Buffer]:
        summaries = workspace.zeros(len(distinct) * 8 * len(Summary._fields))
        for factor in distinct:
            factor.rows = workspace.take(factor.stack.count * factor.stack.rows * ROW.itemsize)
        for slot, factor in enumerate(distinct):
            _measure_rows(job, factor, summaries, slot)
        return [summaries, *(factor.rows for factor in distinct)]

    summaries, *tables = workspace.repeatable(name, work) if name else work()
    for factor, rows in zip(distinct, tables, strict=True):
        factor.rows = rows
    if wait:
        figures = workspace.download(summaries, float, (len(distinct), len(Summary._fields)), meanwhile)
        for factor, each in zip(distinct, figures.tolist(), strict=True):
            factor.summary = Summary._make(each)
    if mirrored:
        fresh[1].rows, fresh[1].summary = fresh[0].rows, fresh[0].summary


def _measure_rows(job: Job, factor: Factor, summaries: Buffer, slot: int) -> None:
    stack, workspace = factor.stack, job.workspace
    row_bytes = -(-stack.columns // CHUNK) * CHUNK_RECORD
    room = min(workspace.room(tiling.padded(row_bytes, ALIGNMENT)), 2**27) // ALIGNMENT * ALIGNMENT
    most_rows = int(min(stack.count * stack.rows, max(room // row_bytes, 1), stack.capacity / stack.columns))
    mark = workspace.mark()
    scratch = workspace.take(most_rows * row_bytes)
    for window in tiling.row_windows(stack.count, stack.rows, stack.columns, most_rows):
        job.stages.measure(factor, window, scratch, summaries, slot)
    workspace.release(mark)


def rows_of(job: Job, factor: Factor) -> NDArray[Any]:
    """A measured factor's rows on the host, shaped batch × rows."""
    if factor.host_rows is None:
        shape = (*factor.stack.batch_shape, factor.stack.rows)
        factor.host_rows = job.workspace.download(factor.rows, ROW, shape)
    return factor.host_rows


def nonfinite_entries(job: Job) -> int:
    """How many entries of the result have an Inf or NaN in their row or column."""
    if all(factor.summary and not factor.summary.nonfinite for factor in (job.left, job.right)):
        return 0
    rows, columns = _finite_rows(job, job.left), _finite_rows(job, job.right)
    return job.entries - int(np.sum(rows * (rows + 1) // 2 if job.triangle else rows * columns))


def _finite_rows(job: Job, factor: Factor) -> NDArray[np.int64]:
    if factor.summary and not factor.summary.nonfinite:
        return np.full(factor.stack.batch_shape, factor.stack.rows, np.int64)
    return np.sum(rows_of(job, factor)["nonfinite"] == 0, axis=-1)


def allocate(job: Job, footprints: Sequence[Footprint]) -> tuple[Tiling, list[list[Buffer]]]:
    """One tiling for several uses at once, and each use's left, right and result buffers."""
    workspace = job.workspace
    together = functools.reduce(Footprint.plus, footprints)
    padding = (len(footprints) - 1) * (2 * tiling.OVERREAD + ALIGNMENT)
    least = sum(tiling.smallest(job.shape).buffers(together))
    room = workspace.room(least + padding) - padding
    mark = workspace.mark()
    while True:
        chosen = tiling.fitting(job.shape, together, room, job.triangle is not None)
        try:
            return chosen, [[workspace.take(size) for size in chosen.buffers(each)] for each in footprints]
        except MemoryError:
            workspace.release(mark)
            if room <= least:
                raise
            room = max(least, sum(chosen.buffers(together)) * 2 // 3)


def _footprint(job: Job, budget: Budget) -> Footprint:
    scheme = budget.scheme
    prepared = _prepared(job.left, scheme.left, budget.left), _prepared(job.right, scheme.right, budget.right)
    return Footprint(
        left=0 if prepared[0] else scheme.left.planes,
        right=0 if prepared[1] else scheme.right.planes,
        out=scheme.planes * (8 if scheme.wide else 1),
        longest_k=scheme.longest_k,
        limits=(job.left.stack.capacity, job.right.stack.capacity, math.inf),
        shared=_shared_scheme(job, budget) is not None,
        may_halve=not (job.triangle or any(prepared)) and job.stages.can_halve(scheme),
    )


def _prepared(factor: Factor, encoding: Encoding, scaling: Scaling) -> Planes | None:
    planes = factor.planes
    return planes if planes and planes.scaling == scaling and planes.encoding.covers(encoding) else None


def _shared_scheme(job: Job, budget: Budget) -> Scheme | None:
    """For a block on the diagonal of a rank-k update: the scheme that reads the left planes on both sides."""
    if not job.triangle:
        return None
    alike = job.left.stack.conjugate == job.right.stack.conjugate or budget is MAGNITUDES
    return budget.scheme if alike else budget.scheme.mirrored


class Multiplier:
    """Encodes and multiplies one block at a time, in buffers that all blocks share."""

    def __init__(self, job: Job, budget: Budget, chosen: Tiling, buffers: Sequence[Buffer]) -> None:
        self.job, self.budget, self.depth = job, budget, chosen.depth
        *self.buffers, self.sums = buffers
        self.sides = (
            (job.left, budget.scheme.left, budget.left, strassen.LEFT if chosen.halved else ()),
            (job.right, budget.scheme.right, budget.right, strassen.RIGHT if chosen.halved else ()),
        )
        self.latest: list[Planes | None] = [None, None]

    def multiply(self, block: Block) -> Buffer:
        job = self.job
        triangle = job.triangle if block.out.rows == block.out.columns else None
        shared = _shared_scheme(job, self.budget) if triangle else None
        for depth in tiling.pieces(job.shape.k, self.depth):
            part = block
            if depth != block.left.columns:
                part = Block(
                    block.left._replace(columns=depth), block.right._replace(columns=depth), block.out
                )
            left = self._encoded(0, part.left)
            right = left if shared else self._encoded(1, part.right)
            job.stages.multiply(shared or self.budget.scheme, left, right, part, self.sums, triangle)
        return self.sums

    def _encoded(self, side: int, window: Window) -> Planes:
        factor, encoding, scaling, links = self.sides[side]
        if prepared := _prepared(factor, encoding, scaling):
            return prepared
        planes = self.latest[side]
        if planes is None or planes.window != window:
            planes = self.latest[side] = Planes(self.buffers[side], window, encoding, scaling, links)
            self.job.stages.encode(factor, planes)
        return planes


def prove(job: Job, trial: Trial) -> tuple[NDArray[np.int64], Levels | None]:
    """For each level, the entries it leaves and their cost in dot products; and each entry's own level."""
    workspace, shape = job.workspace, job.shape
    tallies = workspace.zeros(2 * LEVELS * 8)
    size = shape.count * shape.m * shape.n
    kept = None
    if 4 * size + SURE_ROOM <= workspace.spare:
        with contextlib.suppress(MemoryError):
            kept = Levels(workspace.take(size), Window(0, shape.batch, range(shape.m), range(shape.n)))
    with workspace.scope():
        if trial.magnitudes:
            chosen, (buffers,) = allocate(job, [_footprint(job, MAGNITUDES)])
            multiplier = Multiplier(job, MAGNITUDES, chosen, buffers)
        else:
            chosen = tiling.fitting(shape, ONE_BYTE_EACH, 2**32, job.triangle is not None)
        for block in chosen.blocks(job.triangle):
            magnitudes = multiplier.multiply(block) if trial.magnitudes else None
            job.stages.prove(job, trial, block, magnitudes, kept, tallies)
    return workspace.download(tallies, np.int64, (2, LEVELS)), kept


def allocate_for(job: Job, plan: Plan, capacity: float) -> tuple[Tiling, list[list[Buffer]]]:
    """Everything that `emulate` needs, for blocks of the result of at most `capacity` entries."""
    main = _footprint(job, plan.budget)
    footprints = [main._replace(limits=(*main.limits[:2], capacity))]
    if plan.retrial:
        footprints += [ONE_BYTE_EACH, _footprint(job, MAGNITUDES)][: 1 + plan.retrial.magnitudes]
    allocated = allocate(job, footprints)
    job.workspace.check()
    return allocated


def emulate(job: Job, plan: Plan, target: Target) -> None:
    if plan.failing != 0 or job.left.shifts is not None:
        _emulate(job, plan, target)
        return
    steps = target.epilogue
    scalars = repr((steps.alpha, steps.beta))  # which tells the zeros apart
    name = plan.budget, job.left.planes is None, scalars, steps.activation, target.hermitian, target.fused
    job.workspace.repeatable(name, lambda: _emulate(job, plan, target))


def _emulate(job: Job, plan: Plan, target: Target) -> list[Buffer]:
    budget, retrial, stages, steps = plan.budget, plan.retrial, job.stages, target.epilogue
    chosen, buffers = allocate_for(
        job, plan, min(each.capacity for each in (target.out, steps.addend, steps.bias) if each)
    )
    multiplier = Multiplier(job, budget, chosen, buffers[0])
    prover = Multiplier(job, MAGNITUDES, chosen, buffers[2]) if len(buffers) > 2 else None
    target = target._replace(levels=plan.levels, level=plan.level)
    for block in chosen.blocks(job.triangle):
        if retrial:
            target = target._replace(levels=Levels(buffers[1][2], block.out))
            stages.prove(job, retrial, block, prover and prover.multiply(block), target.levels, None)
        stages.decode(job, budget, block, multiplier.multiply(block), target)
        if plan.failing != 0:
            stages.repair(job, block, target)
        job.workspace.deliver()
    return []
