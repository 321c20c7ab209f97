"""Repair: compute the entries that decode left out, in the result's own precision. Kernel: repair.cu."""

from __future__ import annotations

import numpy as np

from ozaki import epilogue, layout
from ozaki.cpu import panels, result
from ozaki.job import Job, Target
from ozaki.planning.tiling import Block


def repair(job: Job, block: Block, target: Target) -> None:
    failing = ~result.proved(job, block, target) & layout.in_triangle(block.out, job.triangle)
    if not failing.any():
        return
    left, right = panels.values(job.left.stack, block.left), panels.values(job.right.stack, block.right)
    lefts, rights = (
        panels.spread(np.arange(side.shape[0]), side, block.out) for side in (block.left, block.right)
    )
    values = np.zeros(failing.shape, job.dtype)
    for matrix in np.flatnonzero(failing.any(axis=(1, 2))):
        rows, columns = (np.flatnonzero(failing[matrix].any(axis=axis)) for axis in (1, 0))
        a, b = left[lefts[matrix], rows], right[rights[matrix], columns]
        values[matrix][np.ix_(rows, columns)] = np.matmul(a, b.T, dtype=job.dtype)
    steps = target.epilogue
    values = epilogue.combined(steps.alpha, values, steps.beta, result.optional(steps.addend, block.out))
    result.store(target, block.out, values, failing)
