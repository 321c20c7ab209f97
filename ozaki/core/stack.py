"""Stacks of matrices seen through strides, and the windows and blocks that they are cut into."""

import math
from typing import Literal, NamedTuple, TypeAlias

from ozaki.core.layout import Axes, Device, DType, Layout, Sizes, merged, sizes_of

Triangle: TypeAlias = Literal["upper", "lower"]
# This maps a triangle to the one that it becomes when the matrix is transposed.
OTHER: dict[Triangle | None, Triangle | None] = {None: None, "upper": "lower", "lower": "upper"}

# A kernel takes at most this many axes in each of a stack's three groups, once they are merged.
MOST_AXES = 6
_TRIANGULAR = "triangular", "unit"


def triangle_sign(triangle: Triangle | None) -> int:
    """Returns the sign of column − row within a triangle: 1 for the upper, -1 for the lower, 0 for None."""
    if triangle is None:
        return 0
    return 1 if triangle == "upper" else -1


class Address(NamedTuple):
    """A symbolic address: an offset in bytes into a named operand or allocation.

    A program holds only these. Each call supplies the real address of every name.
    """

    name: str
    offset: int = 0

    def plus(self, distance: int) -> "Address":
        """Returns the address that lies so many bytes further on."""
        return Address(self.name, self.offset + distance)

    def __repr__(self) -> str:
        return f"{self.name}{self.offset:+}" if self.offset else self.name


class Shape(NamedTuple):
    """The sizes of a batch of products, each of an m × k matrix with a k × n one.

    `batch` is the batch shape of the result, and `factor_batches` are those of the left and the right factor.
    Each batch axis of a factor has the result's size, or 1.
    """

    m: int
    n: int
    k: int
    batch: Sizes = ()
    factor_batches: tuple[Sizes, Sizes] = ((), ())

    @property
    def count(self) -> int:  # type: ignore[override]
        """Returns the number of products in the batch."""
        return math.prod(self.batch)

    @property
    def factor_counts(self) -> tuple[int, int]:
        """Returns the number of matrices in the left factor and in the right."""
        left, right = self.factor_batches
        return math.prod(left), math.prod(right)


class Window(NamedTuple):
    """A part of a stack, which takes the same rows and columns from consecutive matrices.

    The matrices start at number `first`, and form a batch of shape `batch_shape`.
    """

    first: int
    batch_shape: Sizes
    rows: range
    columns: range

    @property
    def matrices(self) -> int:
        """Returns the number of matrices."""
        return math.prod(self.batch_shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the numbers of matrices, rows and columns."""
        return math.prod(self.batch_shape), len(self.rows), len(self.columns)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Returns the index that picks the window from an array of matrices × rows × columns."""
        matrices = range(self.first, self.first + self.matrices)
        return tuple(slice(each.start, each.stop) for each in (matrices, self.rows, self.columns))

    def transposed(self) -> "Window":
        """Returns the window that holds the same entries in the transposed stack."""
        return self._replace(rows=self.columns, columns=self.rows)


class Block(NamedTuple):
    """A piece of a product: a window of the result, and the windows of the two factors that give it."""

    left: Window
    right: Window
    out: Window

    @property
    def lead(self) -> int:
        """Returns how many columns to the right of the result's diagonal the block's first entry lies."""
        return self.out.columns.start - self.out.rows.start

    def mirrored(self) -> "Block":
        """Returns the block that lies across the diagonal of the result from this one."""
        left = self.left._replace(rows=self.right.rows)
        right = self.right._replace(rows=self.left.rows)
        return Block(left, right, self.out.transposed())


def matrix_axes(batch: Sizes, out_batch: Sizes) -> Axes:
    """Returns the axes that map the number of a matrix of the result to the number of a factor's matrix.

    The factor has the batch shape `batch`. The strides count matrices, and are 0 where it is broadcast.
    """
    strides = [math.prod(batch[axis + 1 :]) if size > 1 else 0 for axis, size in enumerate(batch)]
    return merged(zip(out_batch, strides, strict=True))


class Structure(NamedTuple):
    """Says that only one triangle of a square matrix is read, and what the rest of it holds.

    A "unit" matrix is triangular, with ones on its diagonal.
    """

    kind: Literal["symmetric", "hermitian", "triangular", "unit"]
    triangle: Triangle

    def transposed(self) -> "Structure":
        """Returns the structure of the transposed matrix."""
        return Structure(self.kind, "lower" if self.triangle == "upper" else "upper")


class Stack(NamedTuple):
    """An array read as a stack of matrices, without copying it.

    Three groups of axes number the matrices, the rows and the columns, each in C order. A group may be
    empty, and then has size 1. The columns of *both* factors of a product run along k, so C = AB takes the
    stacks of A and of Bᵀ.

    Attributes:
        at: The address of the first entry.
        conjugate: Whether the entries are conjugated as they are read.
        aligned: Whether the device can load an entry from that address.
        ragged: Whether `at` points to a list of matrices of differing shapes, read as if padded with zeros.
        slots: For a host stack that crosses to or from the GPU a window at a time, its buffers on the GPU.
        capacity: The most entries that a window may have, which is the size of a slot.
        structure: If only one triangle is read, which one, and what the rest of the matrix holds.
    """

    at: Address
    dtype: DType
    device: Device
    batch_axes: Axes
    row_axes: Axes
    column_axes: Axes
    conjugate: bool = False
    aligned: bool = True
    ragged: bool = False
    slots: tuple[Address, ...] = ()
    capacity: float = math.inf
    structure: Structure | None = None

    @staticmethod
    def of(name: str, layout: Layout, batch: Axes, rows: Axes, columns: Axes) -> "Stack":
        """Returns the stack that reads the named array through these three groups of axes."""
        rows = tuple((size, stride) for size, stride in rows if size != 1)
        columns = tuple((size, stride) for size, stride in columns if size != 1)
        return Stack(Address(name), layout.dtype, layout.device, batch, rows, columns, aligned=layout.aligned)

    @property
    def batch_shape(self) -> Sizes:
        """Returns the sizes of the batch axes."""
        return sizes_of(self.batch_axes)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Returns the number of matrices."""
        return math.prod(self.batch_shape)

    @property
    def rows(self) -> int:
        """Returns the number of rows in each matrix."""
        return math.prod(sizes_of(self.row_axes))

    @property
    def columns(self) -> int:
        """Returns the number of columns in each matrix."""
        return math.prod(sizes_of(self.column_axes))

    @property
    def whole(self) -> Window:
        """Returns the window that covers the whole stack."""
        return Window(0, self.batch_shape, range(self.rows), range(self.columns))

    @property
    def groups(self) -> tuple[Axes, Axes, Axes]:
        """Returns the axes of the batch, the rows and the columns, each merged into as few as possible."""
        return merged(self.batch_axes), merged(self.row_axes), merged(self.column_axes)

    @property
    def layout(self) -> Layout:
        """Returns the layout of the array that has the batch axes, then the rows' and then the columns'."""
        axes = self.batch_axes + self.row_axes + self.column_axes
        return Layout.of(axes, self.dtype, self.device, self.aligned)

    @property
    def nonzero_triangle(self) -> Triangle | None:
        """Returns the triangle that holds the nonzeros of a triangular matrix, or None for any other."""
        return self.structure.triangle if self.structure and self.structure.kind in _TRIANGULAR else None

    def transposed(self) -> "Stack":
        """Returns the stack that reads the same memory with rows and columns exchanged."""
        structure = self.structure.transposed() if self.structure else None
        return self._replace(row_axes=self.column_axes, column_axes=self.row_axes, structure=structure)

    def resized(self, batch: Sizes, rows: int, columns: int) -> "Stack":
        """Returns a stack like this one but of another shape. Its strides are 0 until `packed` sets them."""
        batch_axes = tuple((size, 0) for size in batch)
        return self._replace(batch_axes=batch_axes, row_axes=((rows, 0),), column_axes=((columns, 0),))

    def part(self, window: Window) -> "Stack":
        """Returns a window as a stack of its own. The rows must merge into one axis, and the columns too."""
        ((_, row_stride),) = merged(self.row_axes)
        ((_, column_stride),) = merged(self.column_axes)
        offset = window.rows.start * row_stride + window.columns.start * column_stride
        rest = window.first
        for size, stride in reversed(self.batch_axes):
            rest, index = divmod(rest, size)
            offset += index * stride
        return self._replace(
            at=self.at.plus(offset),
            batch_axes=tuple(zip(window.batch_shape, (stride for _, stride in self.batch_axes), strict=True)),
            row_axes=((len(window.rows), row_stride),),
            column_axes=((len(window.columns), column_stride),),
        )

    def packed(self, at: Address, dtype: DType, device: Device, alike: bool = False) -> "Stack":
        """Returns the stack that a contiguous copy of this one would be, at the given address.

        The copy is in C order. If `alike` is set, it keeps this stack's order of axes in memory instead, and
        its strides of zero.
        """
        axes = list(self.layout.axes)
        stride = dtype.itemsize
        for axis in reversed(self.memory_order() if alike else range(len(axes))):
            size, _ = axes[axis]
            axes[axis] = size, stride
            stride *= size
        rows_start = len(self.batch_axes)
        columns_start = rows_start + len(self.row_axes)
        groups = tuple(axes[:rows_start]), tuple(axes[rows_start:columns_start]), tuple(axes[columns_start:])
        return Stack(at, dtype, device, *groups, self.conjugate, structure=self.structure)

    def memory_order(self) -> list[int]:
        """Returns the numbers of the axes whose stride is not zero, with the longest stride first."""
        strides = self.layout.strides
        moving = [axis for axis, stride in enumerate(strides) if stride]
        return sorted(moving, key=lambda axis: -abs(strides[axis]))

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.whole.shape))
        return f"{self.at}[{shape} {self.dtype}]{'*' if self.conjugate else ''}"


class View(NamedTuple):
    """A window together with the stack that it is a part of."""

    stack: Stack
    window: Window

    def transposed(self) -> "View":
        """Returns the view of the same entries with rows and columns exchanged."""
        return View(self.stack.transposed(), self.window.transposed())

    def __repr__(self) -> str:
        if self.window == self.stack.whole:
            return repr(self.stack)
        parts = ", ".join(f"{each.start}:{each.stop}" for each in self.window.slices)
        return f"{self.stack!r}[{parts}]"
