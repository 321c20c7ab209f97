"""Strides: merging axes, and reaching a window of a stack in host memory."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.operand import Array, Stack, Window, on_gpu

Axes: TypeAlias = tuple[tuple[int, int], ...]  # (size, stride), fastest first
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]  # shape, strides, type


def merged(shape: tuple[int, ...], strides: tuple[int, ...]) -> Axes:
    """The fewest axes that walk the same addresses in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return tuple(axes) or ((1, 0),)


@functools.lru_cache(maxsize=4096)
def _groups(shape: tuple[int, ...], strides: tuple[int, ...], batch: int, split: int) -> tuple[Axes, ...]:
    return tuple(
        merged(shape[part], strides[part]) for part in (slice(batch), slice(batch, split), slice(split, None))
    )


def groups(stack: Stack) -> tuple[Axes, ...]:
    """The merged axes of the matrices, of the rows and of the columns."""
    return _groups(
        stack.array.shape, stack.array.strides, stack.batch_ndim, stack.batch_ndim + stack.row_ndim
    )


def is_flat(stack: Stack) -> bool:
    """Whether the stack reshapes to three axes without a copy."""
    return sum(map(len, groups(stack))) == 3


def may_overlap(first: Array, second: Array) -> bool:
    if not (on_gpu(first) and on_gpu(second)):
        return not (on_gpu(first) or on_gpu(second)) and np.may_share_memory(first, second)
    # CuPy's own test misses arrays that reach the same memory through different owners.
    return second.data.ptr - first.data.ptr in overlapping(
        (first.shape, first.strides, first.dtype), (second.shape, second.strides, second.dtype)
    )


@functools.lru_cache(maxsize=4096)
def overlapping(first: Layout, second: Layout) -> range:
    """The distances from the first array's address to the second's at which they may share bytes."""
    (low, high), (other_low, other_high) = _reach(*first), _reach(*second)
    return range(low - other_high + 1, high - other_low)


def _reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, int]:
    """The offsets of an array's first byte, and of the one after its last."""
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + dtype.itemsize


def read(stack: Stack, window: Window) -> NDArray[Any]:
    """A window of a host stack as matrices × rows × columns: a view if there is one, else a copy."""
    sizes = stack.count, stack.rows, stack.columns
    if is_flat(stack) or window.shape == sizes:
        return stack.array.reshape(sizes)[window.slices]
    return stack.array[_index(stack, window)]


def write(stack: Stack, window: Window, values: NDArray[Any], where: Any = True) -> None:
    if is_flat(stack):
        np.copyto(read(stack, window), values, where=where)
    elif where is True and window.shape == (stack.count, stack.rows, stack.columns):
        stack.array[...] = values.reshape(stack.array.shape)
    else:
        index = _index(stack, window)
        stack.array[index] = np.where(where, values, stack.array[index])


def _index(stack: Stack, window: Window) -> tuple[NDArray[np.intp], ...]:
    shape, split = stack.array.shape, stack.batch_ndim + stack.row_ndim
    shapes = shape[: stack.batch_ndim], shape[stack.batch_ndim : split], shape[split:]
    flat = np.ix_(*(np.arange(each.start, each.stop) for each in window.slices))
    return tuple(
        axis.reshape(index.shape)
        for index, group in zip(flat, shapes, strict=True)
        if group
        for axis in np.unravel_index(index.ravel(), group)
    )


def in_triangle(window: Window, triangle: str | None, xp: Any = np) -> Any:
    """A mask of the window's rows × columns that are to be written, or True for all."""
    if triangle is None:
        return True
    rows, columns = (xp.arange(each.start, each.stop) for each in (window.rows, window.columns))
    return rows[:, None] <= columns if triangle == "upper" else rows[:, None] >= columns
