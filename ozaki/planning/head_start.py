"""Encoding for the likeliest budget before it is proved, so that the GPU works while the host plans.

The scales are found on the device, from each row's record and the budget's room, so encode need not wait.
Planes that the plan does not match are ignored, like those of a factor prepared for another budget.
"""

from __future__ import annotations

import math

from ozaki.job import Job, Planes
from ozaki.planning import budgets, tiling
from ozaki.planning.proof import Promise
from ozaki.workspace import Buffer

# Encoding this much takes about as long as planning does, so a wrong guess costs little.
MOST_BYTES = 3 * 2**28
# A number of bits cannot be guessed wrongly; past this the gain is too small to matter.
SURE_BYTES = 3 * 2**29


def encode(job: Job, promise: Promise) -> None:
    budget, workspace = budgets.likeliest(promise), job.workspace
    if budget is None or workspace.cap is not None:
        return
    sides = [(job.left, budget.scheme.left, budget.left), (job.right, budget.scheme.right, budget.right)]
    if any(factor.planes or factor.stack.capacity < math.inf for factor, _, _ in sides):
        return
    if job.triangle:
        del sides[1]

    def work() -> list[Buffer]:
        sizes = [
            tiling.planes_bytes(factor.stack.count * encoding.planes, factor.stack.rows, job.shape.k)
            for factor, encoding, _ in sides
        ]
        if sum(sizes) > (SURE_BYTES if isinstance(promise.accuracy, int) else MOST_BYTES):
            return []
        mark = workspace.mark()
        try:
            buffers = [workspace.take(size) for size in sizes]
        except MemoryError:
            workspace.release(mark)
            return []
        for (factor, encoding, scaling), buffer in zip(sides, buffers, strict=True):
            job.stages.encode(factor, Planes(buffer, factor.stack.whole, encoding, scaling))
        return buffers

    for (factor, encoding, scaling), buffer in zip(sides, workspace.repeatable(budget, work), strict=False):
        factor.planes = Planes(buffer, factor.stack.whole, encoding, scaling)
