"""Arrays that are known only by their address, such as the operands of a solver or of a caught call."""

from typing import NamedTuple

from ozaki.core.layout import DType, Layout, Sizes, real_type
from ozaki.core.library import Library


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

    @property
    def real(self) -> "Raw":
        """A view of the real parts, or the array itself if it is not complex."""
        if self.dtype.kind != "c":
            return self
        return self._replace(layout=self.layout._replace(dtype=real_type(self.dtype)))

    def transposed(self) -> "Raw":
        """Returns a view in which the last two axes have changed places."""
        *batch, rows, columns = self.layout.axes
        layout = Layout.of((*batch, columns, rows), self.dtype, self.layout.device, self.layout.regular)
        return Raw(self.address, layout, self.library)

    def block(self, rows: range, columns: range) -> "Raw":
        """Returns a view of these rows and columns of a matrix."""
        down, across = self.layout.strides
        address = self.address + rows.start * down + columns.start * across
        return Raw(address, self.layout._replace(shape=(len(rows), len(columns))), self.library)

    def member(self, number: int) -> "Raw":
        """Returns one matrix of a batch that has one axis."""
        pitch, *strides = self.layout.strides
        layout = self.layout._replace(shape=self.shape[1:], strides=tuple(strides))
        return Raw(self.address + number * pitch, layout, self.library)
