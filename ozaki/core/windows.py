"""Reading and writing a window of a stack in host memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST, Frame
from ozaki.core.layout import Layout, sizes_of
from ozaki.core.stack import Triangle, View, Window


def array_of(view: View, frame: Frame) -> tuple[NDArray[Any], Any]:
    """A view, and the index that picks the window from it: `...` if it holds just the window, in C order."""
    stack, window = view
    array = HOST.array(Layout.of(sum(groups := stack.groups, ()), stack.dtype, None), frame[stack.at])
    if array.ndim == 3:
        return array[window.slices], ...
    if window.shape == stack.whole.shape:
        return array, ...
    flat = np.ix_(*(np.arange(each.start, each.stop) for each in window.slices))
    return array, tuple(
        axis.reshape(index.shape)
        for index, group in zip(flat, groups, strict=True)
        for axis in np.unravel_index(index.ravel(), sizes_of(group))
    )


def read(view: View, frame: Frame) -> NDArray[Any]:
    """As matrices × rows × columns: a view if there is one, else a copy."""
    if view.stack.structure:
        return _completed(view, frame)
    array, index = array_of(view, frame)
    return array[index].reshape(view.window.shape)


def _completed(view: View, frame: Frame) -> NDArray[Any]:
    """A window of a matrix of which one triangle is stored. Kernel: view.cuh."""
    assert view.stack.structure
    (kind, triangle), stored, window = view.stack.structure, view.stack._replace(structure=None), view.window
    other = 0 if view.stack.nonzero_triangle else read(View(stored.transposed(), window), frame)
    other = np.conj(other) if kind == "hermitian" else other
    values = np.where(in_triangle(window, triangle), read(View(stored, window), frame), other)
    if kind in ("hermitian", "unit"):
        diagonal = values.diagonal(window.rows.start - window.columns.start, -2, -1)
        diagonal.flags.writeable = True
        diagonal[...] = 1 if kind == "unit" else diagonal.real
    return values


def write(view: View, frame: Frame, values: NDArray[Any], where: Any = True) -> None:
    array, index = array_of(view, frame)
    if where is not True:
        values = np.where(where, values, read(view, frame))
    array[index] = values.reshape(array.shape) if index is ... else values


def in_triangle(window: Window, triangle: Triangle | None, xp: Any = np) -> Any:
    """A mask of the window's rows × columns that are to be written, or True for all."""
    if triangle is None:
        return True
    rows, columns = (xp.arange(each.start, each.stop) for each in (window.rows, window.columns))
    return rows[:, None] <= columns if triangle == "upper" else rows[:, None] >= columns
