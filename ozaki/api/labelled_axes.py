"""Reads an array whose axes have labels, as in `einsum`, as a stack of matrices."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ozaki.core.layout import Layout
from ozaki.core.stack import Stack

Label = TypeVar("Label")

MISSING_AXIS = 1, 0  # This is the size and the stride of a label that an array does not have.


def axes_of(layout: Layout, labels: Sequence[Label | None]) -> dict[Label, tuple[int, int]]:
    """Returns the size and the stride of each label, given a label for each axis of the layout.

    A repeated label walks along a diagonal. An axis labelled None has size 1, and is left out.
    """
    axes: dict[Label, tuple[int, int]] = {}
    for label, (size, stride) in zip(labels, layout.axes, strict=True):
        if label is not None:
            _size, earlier_stride = axes.get(label, MISSING_AXIS)
            axes[label] = size, earlier_stride + stride
    return axes


def stack_of(
    name: str,
    layout: Layout,
    labels: Sequence[Label | None],
    groups: Sequence[Sequence[Label]],
    sizes: Mapping[Label, int] | None = None,
) -> Stack:
    """Returns the named array, whose axes have these `labels`, as a stack of matrices.

    `groups` holds the labels of the batch, of the rows and of the columns. The array is broadcast along each
    label for which `sizes` gives a size other than its own.
    """
    axes = axes_of(layout, labels)
    for label, size in (sizes or {}).items():
        own_size, _stride = axes.get(label, MISSING_AXIS)
        if own_size != size:
            axes[label] = size, 0
    batch, rows, columns = (tuple(axes.get(label, MISSING_AXIS) for label in group) for group in groups)
    return Stack.of(name, layout, batch, rows, columns)
