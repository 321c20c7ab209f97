"""The solvers' matrix: memory as the BLAS takes it, with slices, `.T`, `.H` and `A22 -= A21 @ A12`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ozaki.arrays.raw_pointers import Raw
from ozaki.core.layout import Array, Layout

if TYPE_CHECKING:
    from ozaki.linalg.backend import Backend


class Product(NamedTuple):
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
    across: int
    by_rows: bool = False  # This says that `across` is one entry's size. Otherwise `down` is.
    conjugate: bool = False  # Products and solves then read the conjugates of what is stored.
    members: int = 1
    pitch: int = 0  # This is the distance in bytes from one member of a batch to the next.

    def __getitem__(self, index: tuple[slice, slice]) -> "Matrix":
        (top, bottom, _), (left, right, _) = index[0].indices(self.rows), index[1].indices(self.columns)
        address, down, across = self.address + top * self.down + left * self.across, self.down, self.across
        return self._view(address, bottom - top, right - left, down, across, self.by_rows, self.conjugate)

    @property
    def T(self) -> "Matrix":
        sizes = self.columns, self.rows, self.across, self.down
        return self._view(self.address, *sizes, not self.by_rows, self.conjugate)

    @property
    def H(self) -> "Matrix":
        adjoint = self.T
        adjoint.conjugate ^= self.backend.dtype.kind == "c"
        return adjoint

    @property
    def diagonal(self) -> "Matrix":
        """The diagonal as a column, which only copies can read."""
        step = self.down + self.across
        return self._view(self.address, min(self.rows, self.columns), 1, step, step, True, False)

    def on(self, backend: "Backend") -> "Matrix":
        """Returns a view whose updates follow the options of another backend on the same device."""
        view = self[:, :]
        view.backend = backend
        return view

    def _view(
        self, address: int, rows: int, columns: int, down: int, across: int, by_rows: bool, conjugate: bool
    ) -> "Matrix":
        place = self.backend, self.owner, address
        return Matrix(*place, rows, columns, down, across, by_rows, conjugate, self.members, self.pitch)

    def __matmul__(self, other: "Matrix") -> Product:
        return Product(self, other)

    def __isub__(self, product: Product) -> "Matrix":  # type: ignore[misc]
        self.backend.subtract(1, self, *product)
        return self

    def copy(self) -> "Matrix":
        """Returns what is stored, in new memory and by columns."""
        self.backend.copy(self, result := self.backend.empty(self.rows, self.columns, self.members))
        return result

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
        """A batch has its members along the first axis."""
        dtype, device = self.backend.dtype, self.backend.context.device
        if self.members == 1:
            return Layout((self.rows, self.columns), (self.down, self.across), dtype, device)
        return Layout(
            (self.members, self.rows, self.columns), (self.pitch, self.down, self.across), dtype, device
        )

    @property
    def raw(self) -> Raw:
        """What is stored, as the products take it."""
        return Raw(self.address, self.layout, self.backend.library)

    @property
    def values(self) -> Array:
        """What is stored, as a NumPy or CuPy view for use inside `context.operations()`."""
        return self.backend.context.array(self.layout, self.address)
