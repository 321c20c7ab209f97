"""Walks the batch of several arrays together, one member at a time or in runs of members."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ozaki.core.cache import cached
from ozaki.core.layout import Layout, Sizes
from ozaki.core.raw import Raw


def parts(arrays: Sequence[Raw], batch: Sizes, most: int) -> Iterator[list[Raw]]:
    """Yields the arrays' members in order, in runs of up to `most` along the batch's longest axis."""
    layouts = tuple(each.layout for each in arrays)
    outer, inner = cached(_common_axes, batch, layouts, most > 1)
    for *index, first in itertools.product(*(range(axis.size) for axis in outer), range(0, inner.size, most)):
        part = []
        for number, raw in enumerate(arrays):
            pitch = inner.strides[number]
            start = sum(at * axis.strides[number] for at, axis in zip(index, outer, strict=True))
            layout = cached(_layout_of_run, raw.layout, min(most, inner.size - first), pitch)
            part.append(Raw(raw.address + start + first * pitch, layout, raw.library))
        yield part


def _layout_of_run(whole: Layout, members: int, pitch: int) -> Layout:
    """Returns the layout of so many members of a batch. One member alone is a plain matrix."""
    axes = ((members, pitch), *whole.axes[-2:]) if members > 1 else whole.axes[-2:]
    return Layout.of(axes, whole.dtype, whole.device, whole.regular)


class _Axis(NamedTuple):
    """An axis of the batch, with its stride in each of the call's arrays."""

    size: int
    strides: list[int]


def _common_axes(batch: Sizes, layouts: Sequence[Layout], longest_inside: bool) -> tuple[list[_Axis], _Axis]:
    """Returns the fewest axes that walk the batch in every array: the outer ones, and the innermost."""
    found: list[_Axis] = []
    for axis, size in zip(range(-len(batch) - 2, -2), batch, strict=True):
        strides = [x.strides[axis] if len(x.shape) >= -axis and x.shape[axis] > 1 else 0 for x in layouts]
        if size > 1:
            continues_last = found and found[-1].strides == [size * each for each in strides]
            found.append(_Axis(found.pop().size * size if continues_last else size, strides))
    found = found or [_Axis(1, [0] * len(layouts))]
    inner = max(found, key=lambda axis: axis.size) if longest_inside else found[-1]
    return [axis for axis in found if axis is not inner], inner
