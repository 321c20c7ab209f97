"""Arrays known only by their address: the blocks of a factorization, and the operands of a caught call."""

from typing import Any, NamedTuple

from ozaki.arrays.library import Description, Library
from ozaki.core.layout import DType, Layout, Sizes


class Raw(NamedTuple):
    """An array in memory that someone else keeps. Work on it has the stream and allocator of `library`."""

    address: int
    layout: Layout
    library: Library

    @property
    def shape(self) -> Sizes:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    def transposed(self) -> "Raw":
        """Each matrix of the stack."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in self.layout[:2])
        return Raw(self.address, Layout(shape, strides, *self.layout[2:]), self.library)

    def block(self, rows: range, columns: range) -> "Raw":
        """Of a matrix."""
        (down, across), shape = self.layout.strides, (len(rows), len(columns))
        address = self.address + rows.start * down + columns.start * across
        return Raw(address, Layout(shape, *self.layout[1:]), self.library)

    def member(self, number: int) -> "Raw":
        """Returns one matrix of a batch that has one axis."""
        shape, strides = self.layout.shape, self.layout.strides
        layout = self.layout._replace(shape=shape[1:], strides=strides[1:])
        return Raw(self.address + number * strides[0], layout, self.library)


class RawPointers(Library):
    def describe(self, value: Raw) -> Description:
        return (value.library, *value.layout), value.address, value

    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        raise TypeError("a product of raw pointers must be given the memory for its result")


LIBRARY = RawPointers()
