"""Prove: each entry's first sufficient level, and what each level would leave. Kernel: prove.cu."""

import numpy as np

from ozaki.core import windows
from ozaki.core.site import Frame
from ozaki.core.steps import Prove
from ozaki.cpu import panels
from ozaki.cpu.multiply import stored_sums
from ozaki.planning.proof import FEW_REPAIRS, LEVELS, REPAIR_TILE, TERMS
from ozaki.schemes.scheme import MAGNITUDES


def prove(step: Prove, frame: Frame) -> None:
    block, magnitudes, factors = step.block, step.magnitudes, np.array(step.trial.factors, np.float32)
    left = panels.spread(panels.records(step.left, block.left, frame, TERMS), block.left, block.out)
    right = panels.spread(panels.records(step.right, block.right, frame, TERMS), block.right, block.out)
    found = np.empty(block.out.shape, np.uint8)
    for _, place in panels.strips(block.out):
        a, b = left[place][:, :, None], right[place[0], None, :]
        floor = np.maximum(a["mean"] * b["mean"] - a["deviation"] * b["deviation"], 0)
        if magnitudes is not None:
            products = stored_sums(MAGNITUDES.scheme, block.out, magnitudes, frame)[0][place]
            floor = np.maximum(floor, products.astype(np.float32) * (a["unit"] * b["unit"]))
        errors = a["size"] * b["weight"], b["size"] * a["weight"]
        level = np.zeros(floor.shape, np.intp)
        for jump in 16, 8, 4, 2, 1:  # a higher level proves all that a lower one does
            tried = np.minimum(level + jump, len(factors)) - 1
            error_a = np.where(tried < a["exact_from"], errors[0] * factors[tried, 0], 0)
            error_b = np.where(tried < b["exact_from"], errors[1] * factors[tried, 1], 0)
            level += jump * ~(error_a + error_b <= floor)
        found[place] = level
    found *= windows.in_triangle(block.out, step.triangle)

    if step.levels:
        panels.levels(step.levels, block.out, frame)[...] = found
    if step.tallies:
        count, rows, columns = found.shape
        down, across = -(-rows // REPAIR_TILE), -(-columns // REPAIR_TILE)
        matrix, row, column = np.ogrid[:count, :rows, :columns]
        tile = (matrix * down + row // REPAIR_TILE) * across + column // REPAIR_TILE
        at = np.bincount((tile * LEVELS + found).ravel(), minlength=count * down * across * LEVELS)
        proved = at.reshape(-1, LEVELS).cumsum(axis=1)
        above, tallies = proved[:, -1:] - proved, frame.records(step.tallies, np.int64, (2, LEVELS))
        tallies += above.sum(axis=0), np.minimum(above, FEW_REPAIRS).sum(axis=0)
