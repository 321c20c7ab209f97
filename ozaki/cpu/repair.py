"""Repair: compute the entries that decode left out, in floating point. Kernel: repair.cu."""

import numpy as np

from ozaki.core import windows
from ozaki.core.context import Frame
from ozaki.core.layout import Array, DType
from ozaki.core.stack import Triangle
from ozaki.core.steps import Repair
from ozaki.cpu import panels, result


def repair(step: Repair, frame: Frame) -> None:
    target, block = step.result, step.result.block
    failing = ~result.proved(target, frame) & windows.in_triangle(block.out, target.triangle)
    if not failing.any():
        return
    left, right = panels.values(step.left, frame), panels.values(step.right, frame)
    lefts, rights = (panels.spread(np.arange(side.shape[0]), side, block.out) for side in block[:2])
    values = np.zeros(failing.shape, target.out.stack.dtype)
    for matrix in np.flatnonzero(failing.any(axis=(1, 2))):
        rows, columns = (np.flatnonzero(failing[matrix].any(axis=axis)) for axis in (1, 0))
        a, b = left[lefts[matrix], rows], right[rights[matrix], columns]
        dtype = np.result_type(a, b, values)
        if step.triangles[0]:
            products = _triangular(a, b, block.left.rows.start + rows, step.triangles[0], dtype)
        elif step.triangles[1]:
            products = _triangular(b, a, block.right.rows.start + columns, step.triangles[1], dtype).T
        else:
            products = np.matmul(a, b.T, dtype=dtype)
        values[matrix][np.ix_(rows, columns)] = products
    result.store(target, frame, result.combined(target, frame, values), failing)


def _triangular(a: Array, b: Array, numbers: Array, triangle: Triangle, dtype: DType) -> Array:
    """a·bᵀ for these rows of a triangular matrix, without the terms outside its triangle."""
    spans = (slice(number, None) if triangle == "upper" else slice(number + 1) for number in numbers)
    return np.array([np.matmul(b[:, t], row[t], dtype=dtype) for row, t in zip(a, spans, strict=True)])
