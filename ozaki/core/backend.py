"""What the solvers need from a device: memory, copies, norms, and its libraries' routines for small blocks.

cpu/backend.py and cuda/backend.py carry it out. The defaults here are written in NumPy's or CuPy's
operations, and are the references of the solvers' kernels.
"""

import abc
import copy
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ozaki.core import column_major
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context, address_of
from ozaki.core.layout import Array, Device, DType, Layout
from ozaki.core.library import Library
from ozaki.core.matrix import Integers, Matrix
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.core.stack import Triangle

if TYPE_CHECKING:
    from ozaki.planning.dispatch import Card

MOST_INDICES = 2**31 - 1  # LAPACK and our kernels count rows and columns with 32 bits.
_NATIVE = Settings(method="native")
_INTEGER_TYPES = np.dtype(np.int32), np.dtype(np.int64)


class Vector(NamedTuple):
    """Marks a matrix of one column as an argument that LAPACK takes without a leading dimension."""

    column: Matrix
    is_real: bool = False  # The routine packs real numbers into the start of a column of any type.


class Workspace:
    """Marks the place of `work` and `lwork` among the arguments of a LAPACK routine."""


class NormRange(NamedTuple):
    """The least and the greatest 1-norm among some columns.

    The greatest is NaN if there is an Inf or a NaN among the entries, and Inf if a sum overflows.
    """

    least: float
    greatest: float

    def covers(self, other: "NormRange") -> bool:
        """Returns whether another range lies within this one. A range with a NaN does not."""
        return self.least <= other.least and other.greatest <= self.greatest


Result = TypeVar("Result", covariant=True)
Wait: TypeAlias = Callable[[], Result]  # Calling it waits for work that was started, and returns the result.
LapackArgument: TypeAlias = int | str | Matrix | Vector | Integers | Workspace
Update: TypeAlias = Callable[[complex, Matrix, Matrix, Matrix, Settings], None]


class Backend(abc.ABC):
    """A device's routines for one type, and the options of the call that uses them.

    The routines work in place, and take a batch unless they say otherwise. On a GPU they do not wait.
    """

    integer: DType = np.dtype(np.int32)  # This is the type of pivots and of `info`.
    tallest_safe_lu: float = math.inf  # With more rows than this, the library's LU can hang.
    least_leaf: int | None = None  # If set, the solvers recurse to this order even where they would not gain.

    def __init__(
        self,
        library: Library,
        context: Context,
        dtype: DType,
        card: "Card | None",
        settings: Settings,
        emulated_update: Update,
    ) -> None:
        """`emulated_update` does `subtract` through ozaki's products, which lie in a higher layer."""
        self.library = library
        self.context = context
        self.dtype = dtype
        self.card = card
        self.settings = settings
        self._emulated_update = emulated_update
        self.kept: list[object] = []  # This holds host memory that a queued routine may yet read.

    def using(self, settings: Settings) -> Self:
        """Returns the same backend with other options."""
        other = copy.copy(self)
        other.settings = settings
        return other

    @functools.cached_property
    def native(self) -> Self:
        """The same backend, with no emulation."""
        return self.using(_NATIVE)

    # A solver can be traced (cuda/tracing.py) if it uses the context only through these methods and those
    # below, and if its decisions on the data come from `expect` and from values of `info`.

    def perform(self, function: Callable[..., object], *arguments: object, is_quiet: bool = False) -> None:
        """Calls a top-level function that writes to the device's memory, and has no other result.

        Its arguments may be constants, scalars, addresses, `Raw`s and the context, but not matrices.
        `is_quiet` says that it never warns or reports, so that a trace may run it on speculation.
        """
        function(*arguments)

    def compute(self, function: Callable[..., object], *arguments: object) -> None:
        """Does `perform` for a function in NumPy's or CuPy's operations, which gets each matrix's values."""
        raws = (each.raw if isinstance(each, Matrix) else each for each in arguments)
        self.perform(_compute, self.context, function, *raws, is_quiet=True)

    def expect(self, holds: Callable[..., object], *waits: Wait[object]) -> bool:
        """Waits for some results, and returns `holds(*results)`. That must be pure, and usually true.

        A trace may *speculate*: it starts the work that follows, and checks this afterwards.
        """
        return bool(holds(*[wait() for wait in waits]))

    def stop_speculating(self) -> None:  # noqa: B027 (the host has no traces)
        """Says that the work from here on is safe only if every `expect` before it has held."""

    # These methods find memory, and move operands into it and results out of it.

    def allocate(self, size: int) -> tuple[int, object]:
        """Returns the address of so many new bytes, and an owner that keeps them while it lives."""
        return self.context.allocate(size)

    def upload(self, address: int, array: Array) -> None:
        """Copies a NumPy array, which must not change afterwards, to packed memory on the device."""
        self.perform(_upload, self.context, address, array, is_quiet=True)

    def empty(self, rows: int, columns: int, members: int = 1) -> Matrix:
        """Returns a new matrix, or a batch, that lies by columns."""
        size = self.dtype.itemsize
        pitch = rows * columns * size
        address, owner = self.allocate(members * pitch or 1)
        return Matrix(self, owner, address, rows, columns, size, rows * size, False, False, members, pitch)

    def integers(self, count: int, dtype: DType | None = None) -> Integers:
        """Returns new memory for so many integers, which are LAPACK's unless a type is given."""
        dtype = self.integer if dtype is None else dtype
        address, owner = self.allocate(count * dtype.itemsize or 1)
        return Integers(self, owner, address, count, dtype)

    def view(self, raw: Raw, by_columns: bool = False) -> Matrix | None:
        """Returns an operand as a matrix, or None if the routines cannot take it where and as it lies."""
        fields = cached(_as_matrix, raw.layout, self.dtype, self.context.device, by_columns)
        return fields and Matrix(self, None, raw.address, *fields)

    def view_integers(self, raw: Raw) -> Integers | None:
        """Returns an array of integers as the kernels take it, or None if it does not lie so."""
        layout = raw.layout
        is_near = layout.device == self.context.device and layout.regular and layout.dtype in _INTEGER_TYPES
        if is_near and cached(Layout.is_packed, layout, "C"):
            return Integers(self, None, raw.address, layout.size, layout.dtype)
        return None

    def load_pivots(self, source: Raw, rows: int) -> Integers | None:
        """Returns pivots that count from 0 as LAPACK's, in new memory, or None if any is not such a row."""

        def are_rows(values: NDArray[np.integer]) -> bool:
            return values.min() >= 0 and values.max() < rows

        pivots = self.integers(source.layout.size)
        if self.card and (given := self.view_integers(source)):
            self.copy_integers(given, pivots, 1)
            self.stop_speculating()  # A swap with a bad pivot would write outside its matrix.
            return pivots if self.expect(are_rows, self.start_read(given)) else None
        with self.context.operations():
            context = HOST if source.layout.device is None else self.context
            values = HOST.readable(context.array(source.layout, source.address)).astype(np.int64)
        pivots.write(values + 1)
        return pivots if are_rows(values) else None

    def load(
        self, source: Raw, home: Raw | None = None, by_columns: bool = False, triangle: Triangle | None = None
    ) -> Matrix:
        """Returns an operand's values as a matrix: in the memory of `home` if that will do, or in new memory.

        With a `triangle`, the other one may be left out.
        """
        matrix = home and self.view(home, by_columns)
        if not matrix:
            *members, rows, columns = source.layout.shape
            matrix = self.empty(rows, columns, *members)
        if matrix.address != source.address:
            self.assign(matrix, source, triangle)
        return matrix

    def assign(self, target: Matrix, source: Raw, triangle: Triangle | None = None) -> None:
        """Fills a matrix from an array of any type and layout, on this device or on the host."""
        if given := self.view(source):
            self.copy(given, target)
        else:
            self.copy_array(source, target.raw, triangle)

    def store(self, matrix: Matrix, home: Raw, triangle: Triangle | None = None) -> None:
        """Puts a matrix that was loaded for `home` there, unless it is there already."""
        if matrix.address == home.address:
            return
        if target := self.view(home):
            self.copy(matrix, target)
        else:
            self.copy_array(matrix.raw, home, triangle)

    def store_integers(self, values: Integers | ArrayLike, home: Raw, shift: int = 0) -> None:
        """Writes values + shift to a result, which may be on the host while this backend is on a GPU."""
        layout = home.layout
        is_near = layout.device == self.context.device
        if isinstance(values, Integers):
            if target := self.view_integers(home):
                self.copy_integers(values, target, shift)
                return
            values = values.read()
        array = (np.asarray(values, layout.dtype) + shift).reshape(layout.shape)
        if not is_near:
            self.context.has_written_to_host = True
        if cached(Layout.is_packed, layout, "C"):
            (self if is_near else HOST).upload(home.address, array)
        else:
            packed = Layout.packed(layout.shape, layout.dtype, None)
            self.copy_array(Raw(address_of(array), packed, home.library), home)

    def copy_array(self, source: Raw, target: Raw, triangle: Triangle | None = None) -> None:
        """Copies and casts a matrix or a batch of any layout. With a `triangle`, only that is needed."""
        context = HOST if target.layout.device is None else self.context
        self.perform(_copy_array, context, source, target, is_quiet=True)

    def to_host(self, a: Matrix) -> Array:
        """Returns what is stored as a NumPy array that must not be written to, with `a.values`'s shape."""
        return a.values

    # These methods stand for routines of the BLAS and LAPACK.

    def subtract(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        """Computes c = beta·c − a·b for one c, which is emulated if the options and the cost model say so."""
        if self.settings is not _NATIVE:
            self._emulated_update(beta, c, a, b, self.settings)
        elif c.by_rows:
            self.gemm(beta, c.T, b.T, a.T)
        else:
            self.gemm(beta, c, a, b)

    def scalar(self, value: complex) -> bytes:
        """Returns a number as the bytes that a routine reads."""
        return cached(column_major.packer, self.dtype)(value.real, value.imag)

    @abc.abstractmethod
    def lapack(self, name: str, *arguments: LapackArgument) -> None:
        """Calls LAPACK or cuSOLVER on each member, as in `lapack("potrf", "L", n, a, infos)`.

        The name has no letter for the type, and the arguments are in LAPACK's order. A matrix stands for its
        address and its leading dimension.
        """

    @abc.abstractmethod
    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        """Computes c = beta·c − a·b natively, for one c that lies by columns."""

    @abc.abstractmethod
    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        """Computes b = alpha·t⁻¹·b. A conjugated t must not lie the same way as b."""

    def potrf(self, a: Matrix, infos: Integers) -> None:
        """Replaces the lower triangle by Cholesky's factor, and writes each member's `info`."""
        self.lapack("potrf", "U" if a.by_rows else "L", a.rows, a, infos)

    def getrf(self, a: Matrix, pivots: Integers, infos: Integers) -> None:
        """Replaces a matrix that lies by columns by its LU factors, and writes the pivots and `info`."""
        self.lapack("getrf", a.rows, a.columns, a, pivots, infos)

    def gesv(self, a: Matrix, b: Matrix) -> None:
        """Solves a batch of systems that lie by columns, and spoils `a`. A singular one gives Inf or NaN."""
        pivots = self.integers(a.members * a.rows)
        self.getrf(a, pivots, self.integers(a.members))
        self.swap_rows(b, pivots, 0, a.rows)
        self.trsm(1, a, b, lower=True, unit=True)
        self.trsm(1, a, b, lower=False, unit=False)

    # A GPU has kernels of its own for these methods.

    def load_kernels(self, panel_rows: int | None) -> None:  # noqa: B027 (the host has no kernels)
        """Loads the kernels of a recursion, so that any `KernelError` comes before anything is written."""

    def largest_triangle(self, t: Matrix, b: Matrix, is_leaf: bool) -> int:
        """Returns the order to which a solve should be cut down for `substitute`, or 0 if it goes to `trsm`.

        `is_leaf` says that the solve is part of a recursion. Otherwise it is a whole task.
        """
        return 0

    def substitute(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        """Does `trsm` for one triangle that is no larger than `largest_triangle`."""
        self.trsm(alpha, t, b, lower, unit)

    def widest_panel(self, rows: int) -> int:
        """Returns the most columns that `factor_panel` should get, for so many rows from `first` down."""
        return MOST_INDICES

    def factor_panel(self, a: Matrix, first: int, pivots: Integers, infos: Integers) -> None:
        """Factors whole columns of one matrix from row `first` down, and swaps their rows.

        `pivots` and `infos` have an entry for each column of the whole matrix. A block's `info` is written at
        the column where that block starts.
        """
        own_pivots = pivots[first : first + a.columns]
        self.getrf(a[first:, :], own_pivots, infos[first : first + 1])
        self.copy_integers(own_pivots, own_pivots, first)

    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        """Swaps so many rows, from `first` on, each with its pivot. The matrix must lie by columns."""
        partners, members = pivots.read().reshape(a.members, -1) - 1, np.arange(a.members)
        order = np.tile(np.arange(a.rows), (a.members, 1))
        rows = range(first, first + count)
        for row in reversed(rows) if backwards else rows:
            partner = partners[:, row]
            order[members, partner], order[:, row] = order[:, row].copy(), order[members, partner]
        xp = self.context.xp
        with self.context.operations():
            for run in a.T.strips():
                strip = a[:, run].values
                strip[...] = xp.take_along_axis(strip, xp.asarray(order).reshape(*strip.shape[:-1], 1), -2)

    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        """Copies what is stored, or only its lower triangle."""
        with self.context.operations():
            mask = {"where": self.context.xp.tri(source.rows, source.columns, 0, bool)} if lower_only else {}
            self.context.xp.copyto(target.values, source.values, **mask)

    def copy_integers(self, source: Integers, target: Integers, shift: int = 0) -> None:
        """Computes target = source + shift. The two may differ in type, or be the same."""
        target.write(source.read() + shift)

    def clear_above(self, a: Matrix) -> None:
        """Writes zeros above the diagonal."""
        xp = self.context.xp
        with self.context.operations():
            for run in a.strips():
                above = ~xp.tri(run.stop - run.start, a.columns, run.start, bool)
                xp.copyto(a[run, :].values, 0, where=above)

    def column_sums(self, a: Matrix) -> Array:
        """Returns the sums of each column's magnitudes. Call it inside `context.operations()`."""
        if a.by_rows:
            return sum(abs(a[run, :].values).sum(axis=-2) for run in a.strips())
        sums = [abs(a[:, run].values).sum(axis=-2) for run in a.T.strips()]
        return sums[0] if len(sums) == 1 else self.context.xp.concatenate(sums, axis=-1)

    def start_read(self, integers: Integers) -> Wait[NDArray[np.integer]]:
        """Starts to copy integers to the host. A trace that waits for them itself takes them for zeros."""
        values = integers.read()
        return lambda: values

    def start_lu_review(
        self, a: Matrix, pivots: Integers, from_0: Integers | None, infos: Integers
    ) -> tuple[Wait[NormRange], Wait[NDArray[np.integer]]]:
        """Starts to measure the diagonal of LU's factors, and to read `infos`.

        `from_0` gets the pivots counted from 0, in 32 bits.
        """
        if from_0:
            self.copy_integers(pivots, from_0, -1)
        return self.start_norm_range(a.diagonal), self.start_read(infos)

    def start_norm_range(self, a: Matrix) -> Wait[NormRange]:
        """Starts to measure the columns of all members together. Returns a function that waits for that."""
        with self.context.operations():
            sums = self.column_sums(a)
            least, greatest = float(sums.min()), float(sums.max())
        if greatest == math.inf:
            greatest = float(Backend.one_norms(self, a).max())
        return lambda: NormRange(least, greatest)

    def has_diagonal_within(self, a: Matrix, bounds: NormRange, b: Matrix | None = None) -> bool:
        """Expects the magnitudes on the diagonal to lie within these bounds, and returns whether they do.

        Give a `b` only if the solver writes to no other operand before its next `expect`. A trace can then
        speculate even where `b` is the caller's own memory.
        """
        return self.expect(bounds.covers, self.start_norm_range(a.diagonal))

    def one_norms(self, a: Matrix) -> NDArray[np.float64]:
        """Returns each member's 1-norm. It is NaN for a member with an Inf or a NaN, and Inf on overflow."""
        with self.context.operations():
            norms = HOST.readable(self.column_sums(a).reshape(a.members, -1).max(axis=1)).astype(float)
            if np.isinf(norms).any():
                are_finite = self.context.xp.isfinite(a.values).all(axis=(-2, -1))
                norms[~HOST.readable(are_finite)] = np.nan
        return norms

    def one_norm(self, a: Matrix) -> float:
        """Returns the greatest of `one_norms`."""
        return self.start_norm_range(a)().greatest

    def are_finite(self, *matrices: Matrix) -> bool:
        """Returns whether none of the matrices holds an Inf or a NaN."""
        return self.expect(are_of_finite_entries, *[self.start_norm_range(each) for each in matrices])


def are_of_finite_entries(*ranges: NormRange) -> bool:
    """Returns whether these are the norms of matrices that hold no Inf and no NaN."""
    return not math.isnan(sum([each.greatest for each in ranges]))


def _compute(context: Context, function: Callable[..., object], *arguments: object) -> None:
    """Calls a function in the context's operations, with a NumPy or CuPy view in place of each `Raw`."""
    with context.operations():
        function(*(context.array(x.layout, x.address) if isinstance(x, Raw) else x for x in arguments))


def _copy_array(context: Context, source: Raw, target: Raw) -> None:
    """Copies and casts an array within a device."""
    _compute(context, context.assign, target, source)


def _upload(context: Context, address: int, array: Array) -> None:
    context.upload(address, array)


def _as_matrix(layout: Layout, dtype: DType, device: Device, by_columns: bool) -> tuple[int, ...] | None:
    """Returns the fields of a `Matrix` after its address, if the layout has a leading dimension."""
    if (layout.dtype, layout.device) != (dtype, device) or not layout.regular:
        return None
    *batch, (rows, down), (columns, across) = layout.axes
    members, pitch = batch[0] if batch else (1, 0)
    size = dtype.itemsize
    if leading := _leading_bytes(rows, down, columns, across, size):
        return rows, columns, size, leading, False, False, members, pitch
    if not by_columns and (leading := _leading_bytes(columns, across, rows, down, size)):
        return rows, columns, leading, size, True, False, members, pitch
    return None


def _leading_bytes(length: int, step: int, lines: int, distance: int, size: int) -> int:
    """Returns the distance between lines of adjacent entries, or 0 if the BLAS cannot take such lines."""
    distance = distance if lines > 1 else length * size
    is_legal = length * size <= distance <= MOST_INDICES * size and (step == size or length == 1)
    return distance if is_legal else 0


def members_of(arguments: tuple[LapackArgument, ...]) -> int:
    """Returns the number of members in the batch that a routine is called for."""
    for each in arguments:
        if isinstance(each, Matrix):
            return each.members
    raise TypeError("a routine needs a matrix among its arguments")


def trsm_arguments(t: Matrix, b: Matrix, lower: bool) -> tuple[bool, bool, int, int, int]:
    """Returns a column-major BLAS's side (true for right), uplo (true for lower), trans, m and n."""
    stored_lower = lower != t.by_rows
    if b.by_rows:
        return True, stored_lower, t.T.operation, b.columns, b.rows
    return False, stored_lower, t.operation, b.rows, b.columns
