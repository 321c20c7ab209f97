"""The solvers' matrix: memory as the BLAS takes it, with slices, `.T`, `.H` and `A22 -= A21 @ A12`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.layout import Array, DType, Layout
from ozaki.core.raw import Raw

if TYPE_CHECKING:
    from ozaki.core.backend import Backend

STRIP_BYTES = 2**27  # A pass over a large matrix takes this much at a time, to keep its temporaries small.


class PendingProduct(NamedTuple):
    """What `a @ b` gives. It is computed only when it is subtracted from a matrix."""

    left: "Matrix"
    right: "Matrix"


@dataclass(slots=True, eq=False)
class Matrix:
    """A matrix that lies by columns or by rows, or a batch of such, on the device of its backend.

    Slices and transposes are views. Memory that the backend allocated is freed with the last view of it.
    """

    backend: "Backend"
    owner: object
    address: int
    rows: int
    columns: int
    down: int  # This is the distance in bytes from one row to the next.
    across: int  # This is the distance in bytes from one column to the next.
    by_rows: bool = False  # This says that `across` is one entry's size. Otherwise `down` is.
    conjugate: bool = False  # Products and solves then read the conjugates of what is stored.
    members: int = 1
    pitch: int = 0  # This is the distance in bytes from one member of a batch to the next.

    def __getitem__(self, index: tuple[slice, slice]) -> "Matrix":
        # A factorization takes thousands of slices, so this calls no helper.
        top, bottom, _ = index[0].indices(self.rows)
        left, right, _ = index[1].indices(self.columns)
        return Matrix(
            self.backend,
            self.owner,
            self.address + top * self.down + left * self.across,
            bottom - top,
            right - left,
            self.down,
            self.across,
            self.by_rows,
            self.conjugate,
            self.members,
            self.pitch,
        )

    @property
    def T(self) -> "Matrix":
        """The transpose."""
        view = self.on(self.backend)
        view.rows, view.columns = self.columns, self.rows
        view.down, view.across, view.by_rows = self.across, self.down, not self.by_rows
        return view

    @property
    def H(self) -> "Matrix":
        """The conjugate transpose."""
        adjoint = self.T
        adjoint.conjugate ^= self.backend.dtype.kind == "c"
        return adjoint

    @property
    def diagonal(self) -> "Matrix":
        """The diagonal as a row. Copies and norms can read it, but the BLAS cannot."""
        view = self.on(self.backend)
        view.rows, view.columns, view.by_rows = 1, min(self.rows, self.columns), False
        view.down = view.across = self.down + self.across
        return view

    def on(self, backend: "Backend") -> "Matrix":
        """Returns a view whose updates follow the options of a backend on the same device."""
        return Matrix(
            backend,
            self.owner,
            self.address,
            self.rows,
            self.columns,
            self.down,
            self.across,
            self.by_rows,
            self.conjugate,
            self.members,
            self.pitch,
        )

    def member(self, number: int) -> "Matrix":
        """Returns a view of one matrix of the batch."""
        view = self.on(self.backend)
        view.address += number * self.pitch
        view.members = 1
        return view

    def __matmul__(self, other: "Matrix") -> PendingProduct:
        return PendingProduct(self, other)

    def __isub__(self, product: PendingProduct) -> "Matrix":  # type: ignore[misc]
        self.backend.subtract(1, self, product.left, product.right)
        return self

    def copy(self) -> "Matrix":
        """Returns what is stored, in new memory and by columns."""
        result = self.backend.empty(self.rows, self.columns, self.members)
        self.backend.copy(self, result)
        return result

    def strips(self, most_rows: int = 2**31) -> Iterator[slice]:
        """Yields runs of rows that cover the matrix, and of which none holds more than `STRIP_BYTES`."""
        row_bytes = self.members * self.columns * self.backend.dtype.itemsize
        step = min(max(STRIP_BYTES // max(row_bytes, 1), 1), most_rows)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    @property
    def leading(self) -> int:
        """The leading dimension, in entries."""
        return self.down // self.across if self.by_rows else self.across // self.down

    @property
    def operation(self) -> int:
        """What a column-major BLAS must do to the memory to get this matrix: 0 for "N", 1 "T" or 2 "C"."""
        return self.by_rows + self.conjugate

    @property
    def layout(self) -> Layout:
        """The shape and strides of what is stored. A batch has its members along the first axis."""
        dtype, device = self.backend.dtype, self.backend.context.device
        if self.members == 1:
            return Layout((self.rows, self.columns), (self.down, self.across), dtype, device)
        shape = self.members, self.rows, self.columns
        return Layout(shape, (self.pitch, self.down, self.across), dtype, device)

    @property
    def raw(self) -> Raw:
        """What is stored, as the products take it."""
        return Raw(self.address, self.layout, self.backend.library)

    def as_factor(self) -> tuple[Raw, int]:
        """Returns the operand and the flag, 0 for "N" or 2 for "C", by which gemm reads this matrix."""
        return (self.T.raw, 2) if self.conjugate else (self.raw, 0)

    @property
    def values(self) -> Array:
        """What is stored, as a NumPy or CuPy view for use inside `context.operations()`."""
        return self.backend.context.array(self.layout, self.address)


@dataclass(slots=True, eq=False)
class Integers:
    """Pivots or values of `info` on a device, so that a routine can fill them without being waited for.

    Those of a batch lie one member after another. Pivots count from 1, as in LAPACK.
    """

    backend: "Backend"
    owner: object
    address: int
    count: int
    dtype: DType

    def __getitem__(self, run: slice) -> "Integers":
        start, stop, _ = run.indices(self.count)
        address = self.address + start * self.dtype.itemsize
        return Integers(self.backend, self.owner, address, stop - start, self.dtype)

    @property
    def bytes(self) -> int:
        """The size of their memory."""
        return self.count * self.dtype.itemsize

    def write(self, values: NDArray[np.integer]) -> None:
        """Fills them from an array on the host."""
        self.backend.upload(self.address, values.astype(self.dtype, order="C"))

    def read(self) -> NDArray[np.integer]:
        """Waits for them, and returns them as an array on the host."""
        return self.backend.context.download(self.address, self.dtype, (self.count,))
