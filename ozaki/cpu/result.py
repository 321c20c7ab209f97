"""What decode and repair share: which of them writes an entry, and how. Kernel: result.cuh."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki import epilogue, layout
from ozaki.cpu import panels
from ozaki.job import Job, Target
from ozaki.operand import Stack, Window
from ozaki.planning.tiling import Block
from ozaki.workspace import typed


def factor_rows(job: Job, block: Block) -> tuple[NDArray[Any], NDArray[Any]]:
    """The records of the block's rows and columns, for each matrix of the result."""
    left, right = (
        panels.spread(panels.records(factor.rows, factor.stack, window), window, block.out)
        for factor, window in ((job.left, block.left), (job.right, block.right))
    )
    return left, right


def proved(job: Job, block: Block, target: Target) -> NDArray[np.bool_]:
    left, right = factor_rows(job, block)
    mask = (left["nonfinite"] == 0)[:, :, None] & (right["nonfinite"] == 0)[:, None, :]
    if levels := target.levels:
        mask &= (
            typed(levels.buffer, np.uint8, levels.window.shape)[panels.within(block.out, levels.window)]
            <= target.level
        )
    return mask


def optional(stack: Stack | None, window: Window) -> NDArray[Any] | None:
    return None if stack is None else layout.read(stack, window)


def store(target: Target, window: Window, values: NDArray[Any], where: NDArray[np.bool_]) -> None:
    values = epilogue.activated(values, optional(target.epilogue.bias, window), target.epilogue.activation)
    if target.hermitian:
        epilogue.make_diagonal_real(values, window.rows.start - window.columns.start)
    layout.write(target.out, window, values, True if where.all() else where)
