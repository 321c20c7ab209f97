"""What decode and repair share: which of them writes an entry, and how. Kernel: result.cuh."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core import epilogue, windows
from ozaki.core.context import Frame
from ozaki.core.steps import Result
from ozaki.cpu import panels


def factor_rows(result: Result, frame: Frame) -> list[NDArray[Any]]:
    """The records of the block's rows and columns, for each matrix of the result."""
    sides = (result.left_rows, result.block.left), (result.right_rows, result.block.right)
    return [panels.spread(panels.records(*side, frame), side[1], result.block.out) for side in sides]


def proved(result: Result, frame: Frame) -> NDArray[np.bool_]:
    left, right = factor_rows(result, frame)
    mask = (left["nonfinite"] == 0)[:, :, None] & (right["nonfinite"] == 0)[:, None, :]
    if result.levels:
        mask &= panels.levels(result.levels, result.block.out, frame) <= result.level
    return mask


def combined(result: Result, frame: Frame, product: NDArray[Any]) -> NDArray[Any]:
    addends = windows.read(result.addend, frame) if result.addend else None
    if result.epilogue.mirrored:
        return epilogue.mirrored(frame.alpha, product, result.epilogue.hermitian) + addends
    return epilogue.combined(frame.alpha, product, frame.beta, addends)


def store(result: Result, frame: Frame, values: NDArray[Any], where: NDArray[np.bool_]) -> None:
    values = values + windows.read(result.bias, frame) if result.bias else values
    values = epilogue.activated(np, values, result.epilogue.activation)
    if result.epilogue.hermitian:
        epilogue.make_diagonal_real(values, -result.block.lead)
    where = where & windows.in_triangle(result.block.out, result.triangle)
    windows.write(result.out, frame, values, True if where.all() else where)
