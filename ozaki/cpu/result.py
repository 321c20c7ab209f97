"""What decode and repair share: which of them writes an entry, and how. The kernels have it in result.cuh."""

import numpy as np
from numpy.typing import NDArray

from ozaki.core import epilogue, windows
from ozaki.core.context import Frame
from ozaki.core.steps import Result
from ozaki.cpu import panels
from ozaki.planning.rows import RowRecords


def factor_rows(result: Result, frame: Frame) -> tuple[RowRecords, RowRecords]:
    """Returns the records of the block's left rows and of its right rows, for each matrix of the result."""
    block = result.block
    return (
        panels.broadcast_records(result.left_rows, block.left, block.out, frame),
        panels.broadcast_records(result.right_rows, block.right, block.out, frame),
    )


def proved(result: Result, frame: Frame) -> NDArray[np.bool_]:
    """Returns a mask of the entries that decode writes, which are proved and meet no Inf or NaN."""
    left, right = factor_rows(result, frame)
    mask = (left["nonfinite"] == 0)[:, :, None] & (right["nonfinite"] == 0)[:, None, :]
    if result.levels:
        mask &= panels.levels(result.levels, result.block.out, frame) <= result.level
    return mask


def combined(result: Result, frame: Frame, product: NDArray[np.inexact]) -> NDArray[np.inexact]:
    """Returns alpha·product + beta·addend, or the addend plus the second term of a rank-2k update."""
    addends = windows.read(result.addend, frame) if result.addend else None
    if result.epilogue.mirrored:
        return epilogue.mirrored(frame.alpha, product, result.epilogue.hermitian) + addends
    return epilogue.combined(frame.alpha, product, frame.beta, addends)


def store(result: Result, frame: Frame, values: NDArray[np.inexact], where: NDArray[np.bool_]) -> None:
    """Adds the bias, applies the activation, and writes the entries in both `where` and the triangle."""
    if result.bias:
        values = values + windows.read(result.bias, frame)
    values = epilogue.activated(np, values, result.epilogue.activation)
    if result.epilogue.hermitian:
        epilogue.make_diagonal_real(values, -result.block.lead)
    where = where & windows.in_triangle(result.block.out, result.triangle)
    windows.write(result.out, frame, values, True if where.all() else where)
