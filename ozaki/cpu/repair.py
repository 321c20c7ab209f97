"""The reference of the repair stage, whose kernel is in repair.cu."""

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import Frame
from ozaki.core.layout import DType
from ozaki.core.stack import Triangle
from ozaki.core.steps import Repair
from ozaki.cpu import panels, result


def repair(step: Repair, frame: Frame) -> None:
    """Computes in floating point the entries of a block that decode left out, and stores them."""
    target, block = step.result, step.result.block
    failing = ~result.proved(target, frame) & windows.in_triangle(block.out, target.triangle)
    if not failing.any():
        return
    left, right = panels.values(step.left, frame), panels.values(step.right, frame)
    left_matrices = panels.matrix_numbers(block.left, block.out)
    right_matrices = panels.matrix_numbers(block.right, block.out)
    left_triangle, right_triangle = step.triangles
    values = np.zeros(failing.shape, target.out.stack.dtype)
    for matrix in np.flatnonzero(failing.any(axis=(1, 2))):
        # Every row with a failing entry is multiplied by every column with one.
        rows = np.flatnonzero(failing[matrix].any(axis=1))
        columns = np.flatnonzero(failing[matrix].any(axis=0))
        a = left[left_matrices[matrix], rows]
        b = right[right_matrices[matrix], columns]
        dtype = np.result_type(a, b, values)
        if left_triangle:
            products = _triangular_product(a, b, block.left.rows.start + rows, left_triangle, dtype)
        elif right_triangle:
            products = _triangular_product(b, a, block.right.rows.start + columns, right_triangle, dtype).T
        else:
            products = np.matmul(a, b.T, dtype=dtype)
        values[matrix][np.ix_(rows, columns)] = products
    result.store(target, frame, result.combined(target, frame, values), failing)


def _triangular_product(
    a: NDArray[np.inexact],
    b: NDArray[np.inexact],
    row_numbers: NDArray[np.intp],
    triangle: Triangle,
    dtype: DType,
) -> NDArray[np.inexact]:
    """Returns a·bᵀ for these rows `a` of a triangular matrix, without the terms outside its triangle."""
    products = []
    for row, number in zip(a, row_numbers, strict=True):
        terms = slice(number, None) if triangle == "upper" else slice(number + 1)
        products.append(np.matmul(b[:, terms], row[terms], dtype=dtype))
    return np.array(products)
