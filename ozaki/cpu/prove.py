"""Prove: each entry's first sufficient level, and what each level would leave. Kernel: prove.cu."""

from __future__ import annotations

import numpy as np

from ozaki import layout
from ozaki.cpu import panels
from ozaki.cpu.multiply import stored_sums
from ozaki.job import FEW_REPAIRS, REPAIR_TILE, Job, Levels, Trial
from ozaki.planning.proof import LEVELS, TERMS
from ozaki.planning.tiling import Block
from ozaki.schemes.scheme import MAGNITUDES
from ozaki.workspace import Buffer, typed


def prove(
    job: Job, trial: Trial, block: Block, magnitudes: Buffer, levels: Levels | None, tallies: Buffer
) -> None:
    left = panels.spread(panels.records(trial.left, job.left.stack, block.left, TERMS), block.left, block.out)
    right = panels.spread(
        panels.records(trial.right, job.right.stack, block.right, TERMS), block.right, block.out
    )
    found = np.empty(block.out.shape, np.uint8)
    for _, place in panels.strips(block.out):
        a, b = left[place][:, :, None], right[place[0], None, :]
        floor = np.maximum(a["mean"] * b["mean"] - a["deviation"] * b["deviation"], 0)
        if magnitudes is not None:
            products = stored_sums(MAGNITUDES.scheme, block.out, magnitudes)[0][place]
            floor = np.maximum(floor, products.astype(np.float32) * (a["unit"] * b["unit"]))
        errors = a["size"] * b["weight"], b["size"] * a["weight"]
        level = np.zeros(floor.shape, np.intp)
        for step in 16, 8, 4, 2, 1:  # a higher level proves all that a lower one does
            tried = np.minimum(level + step, len(trial.factors)) - 1
            error_a = np.where(tried < a["exact_from"], errors[0] * trial.factors[tried, 0], 0)
            error_b = np.where(tried < b["exact_from"], errors[1] * trial.factors[tried, 1], 0)
            level += step * ~(error_a + error_b <= floor)
        found[place] = level
    found *= layout.in_triangle(block.out, job.triangle)

    if levels:
        typed(levels.buffer, np.uint8, levels.window.shape)[panels.within(block.out, levels.window)] = found
    if tallies is not None:
        count, rows, columns = found.shape
        down, across = -(-rows // REPAIR_TILE), -(-columns // REPAIR_TILE)
        matrix, row, column = np.ogrid[:count, :rows, :columns]
        tile = (matrix * down + row // REPAIR_TILE) * across + column // REPAIR_TILE
        at = np.bincount((tile * LEVELS + found).ravel(), minlength=count * down * across * LEVELS).reshape(
            -1, LEVELS
        )
        above = at.sum(axis=1, keepdims=True) - at.cumsum(axis=1)
        typed(tallies, np.int64, (2, LEVELS))[...] += (
            above.sum(axis=0),
            np.minimum(above, FEW_REPAIRS).sum(axis=0),
        )
