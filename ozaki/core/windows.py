"""Functions that read and write a window of a stack in host memory."""

from types import EllipsisType, ModuleType
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import HOST, Frame
from ozaki.core.layout import Array, Layout, sizes_of
from ozaki.core.stack import Triangle, View, Window

_Index: TypeAlias = EllipsisType | tuple[NDArray[np.intp], ...]


def array_of(view: View, frame: Frame) -> tuple[NDArray[np.inexact], _Index]:
    """Returns a NumPy array over the stack's own memory, and the index that picks the window from it.

    The index is `...` if the array holds just the window, with its axes in the window's order. Otherwise it
    has an array of integers for each axis.
    """
    stack, window = view.stack, view.window
    groups = stack.groups
    array = HOST.array(Layout.of(sum(groups, ()), stack.dtype, None), frame[stack.at])
    if array.ndim == 3:
        return array[window.slices], ...
    if window.shape == stack.whole.shape:
        return array, ...
    # The numbers of the window's matrices, rows and columns are each split among the axes of their group.
    numbers = np.ix_(*(np.arange(each.start, each.stop) for each in window.slices))
    return array, tuple(
        axis.reshape(index.shape)
        for index, group in zip(numbers, groups, strict=True)
        for axis in np.unravel_index(index.ravel(), sizes_of(group))
    )


def read(view: View, frame: Frame) -> NDArray[np.inexact]:
    """Returns the window as matrices × rows × columns, without a copy if the strides allow.

    It ignores whether the stack is marked as conjugate.
    """
    if view.stack.structure:
        return _read_structured(view, frame)
    array, index = array_of(view, frame)
    return array[index].reshape(view.window.shape)


def _read_structured(view: View, frame: Frame) -> NDArray[np.inexact]:
    """Returns a window of a matrix of which one triangle is stored. It fills in the rest, like view.cuh."""
    structure, window = view.stack.structure, view.window
    assert structure
    stored = view.stack._replace(structure=None)
    outside = 0 if view.stack.nonzero_triangle else read(View(stored.transposed(), window), frame)
    if structure.kind == "hermitian":
        outside = np.conj(outside)
    values = np.where(in_triangle(window, structure.triangle), read(View(stored, window), frame), outside)
    if structure.kind in ("hermitian", "unit"):
        diagonal = values.diagonal(window.rows.start - window.columns.start, -2, -1)
        diagonal.flags.writeable = True
        diagonal[...] = 1 if structure.kind == "unit" else diagonal.real
    return values


def write(
    view: View, frame: Frame, values: NDArray[np.inexact], where: NDArray[np.bool_] | bool = True
) -> None:
    """Stores `values` in the window. Entries at which the mask `where` is false keep what they had."""
    array, index = array_of(view, frame)
    if where is not True:
        values = np.where(where, values, read(view, frame))
    array[index] = values.reshape(array.shape) if index is ... else values


def in_triangle(window: Window, triangle: Triangle | None, xp: ModuleType = np) -> Array | bool:
    """Returns a rows × columns mask of the window's entries in the triangle, or True if there is none."""
    if triangle is None:
        return True
    rows, columns = (xp.arange(each.start, each.stop) for each in (window.rows, window.columns))
    return rows[:, None] <= columns if triangle == "upper" else rows[:, None] >= columns
