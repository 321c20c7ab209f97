"""What the solvers need from a device: memory, copies, and its libraries' routines for small blocks."""

import abc
import copy
import functools
import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ozaki.api import level3
from ozaki.arrays.library import Library
from ozaki.arrays.raw_pointers import Raw
from ozaki.core import column_major
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context
from ozaki.core.layout import DType, Layout
from ozaki.core.settings import Settings
from ozaki.core.stack import Triangle
from ozaki.linalg import copies, entries
from ozaki.linalg.matrix import Matrix
from ozaki.planning.dispatch import Card

MOST_INDICES = 2**31 - 1  # LAPACK and our kernels count rows and columns with 32 bits.
_NATIVE = Settings(method="native")


class Integers:
    """An array of LAPACK's integers on a device, so that a routine can fill it without being waited for."""

    def __init__(self, backend: "Backend", values: NDArray[np.integer]) -> None:
        self.context, self.dtype, self.shape = backend.context, backend.integer, values.shape
        self.address, self._owner = self.context.allocate(max(values.size * self.dtype.itemsize, 1))
        self.write(0, values)

    def at(self, index: int) -> int:
        """Returns the address of an entry."""
        return self.address + index * self.dtype.itemsize

    def write(self, index: int, values: NDArray[np.integer]) -> None:
        self.context.upload(self.at(index), values.astype(self.dtype))

    def read(self) -> NDArray[np.integer]:
        return self.context.download(self.address, self.dtype, self.shape)


class PivotsAndInfo(Integers):
    """The outcome of a recursive factorization, in two rows with an entry for each column.

    The first row holds pivots, counted from 1. The second holds the `info` of any block that starts there.
    """

    def __init__(self, backend: "Backend", order: int) -> None:
        super().__init__(backend, np.zeros((2, order), backend.integer))
        self.order = order

    def outcome(self) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Returns the pivots, counted from 0, and the whole matrix's `info`, both as for a batch of one."""
        pivots, infos = self.read()
        failed = infos.nonzero()[0][:1]
        return pivots[None] - 1, failed + infos[failed] if len(failed) else infos[:1]


class Backend(abc.ABC):
    """A device's routines for one type, and the options of the call that uses them.

    The routines work in place. Those without a default here are LAPACK's or the BLAS's of the same name, and
    take a batch unless they say otherwise. Pivots that they return count from 0.
    """

    integer: DType = np.dtype(np.int32)
    largest_triangle: float = math.inf  # `substitute` takes triangles up to this order,
    fewest_columns: float = math.inf  # and beats `trsm` from so many right-hand sides.
    widest_panel: float = math.inf
    least_leaf: int | None = None  # If set, the solvers recurse to this order even where they would not gain.

    def __init__(
        self, library: Library, context: Context, dtype: DType, card: Card | None, settings: Settings
    ) -> None:
        self.library, self.context, self.dtype, self.card, self.settings = (
            library,
            context,
            dtype,
            card,
            settings,
        )

    def using(self, settings: Settings) -> Self:
        """Returns the same backend with other options."""
        other = copy.copy(self)
        other.settings = settings
        return other

    @functools.cached_property
    def native(self) -> Self:
        """The same backend, with no emulation."""
        return self if self.settings is _NATIVE else self.using(_NATIVE)

    def empty(self, rows: int, columns: int, members: int = 1) -> Matrix:
        """Returns a new matrix, or a batch, that lies by columns."""
        size = self.dtype.itemsize
        address, owner = self.context.allocate(max(members * rows * columns * size, 1))
        pitch = rows * columns * size
        return Matrix(self, owner, address, rows, columns, size, rows * size, False, False, members, pitch)

    def view(self, raw: Raw, by_columns: bool = False) -> Matrix | None:
        """Returns an operand as a matrix, or None if the routines cannot take it where and as it lies."""
        fields = cached(_as_matrix, raw.layout, self.dtype, self.context.device, by_columns)
        return fields and Matrix(self, None, raw.address, *fields)

    def load(
        self, source: Raw, home: Raw | None = None, by_columns: bool = False, triangle: Triangle | None = None
    ) -> Matrix:
        """Returns an operand's values as a matrix: in the memory of `home` if that will do, or in new memory.

        With a `triangle`, the other one may be left out.
        """
        matrix = (home and self.view(home, by_columns)) or self.empty(*source.shape[-2:], *source.shape[:-2])
        if matrix.address != source.address:
            self.assign(matrix, source, triangle)
        return matrix

    def store(self, matrix: Matrix, home: Raw, triangle: Triangle | None = None) -> None:
        """Puts a matrix that was loaded for `home` there, unless it is there already."""
        if matrix.address == home.address:
            return
        if target := self.view(home):
            self.copy(matrix, target)
        else:
            copies.copy(matrix.raw, home, self.context, triangle)

    def store_integers(self, values: NDArray[np.integer], home: Raw) -> None:
        """Writes pivots or `info` to a result, which may be on the host while this backend is on a GPU."""
        context = HOST if home.layout.device is None else self.context
        self.context.has_written_to_host |= context is not self.context
        values = np.asarray(values, home.dtype).reshape(home.shape)
        if cached(Layout.is_packed, home.layout, "C"):
            context.upload(home.address, values)
        else:
            copies.copy(copies.raw_of(values), home, context)

    def assign(self, target: Matrix, source: Raw, triangle: Triangle | None = None) -> None:
        """Fills a matrix from an array of any type and layout, on this device or on the host."""
        if given := self.view(source):
            self.copy(given, target)
        else:
            copies.copy(source, target.raw, self.context, triangle)

    def to_host(self, a: Matrix) -> NDArray[Any]:
        """Returns what is stored as a NumPy array that must not be written to, with `a.values`'s shape."""
        return a.values

    def subtract(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        """Computes c = beta·c − a·b, which is emulated if the options and the cost model say so."""
        if self.settings is _NATIVE:
            self.gemm(beta, *((c.T, b.T, a.T) if c.by_rows else (c, a, b)))
        else:
            left, right = ((x.T if x.conjugate else x).raw for x in (a, b))
            level3.gemm(-1, left, right, beta, c.raw, 2 * a.conjugate, 2 * b.conjugate, self.settings)

    def scalar(self, value: complex) -> bytes:
        """Returns a number as the bytes that a routine reads."""
        return cached(column_major.packer, self.dtype)(value.real, value.imag)

    def load_kernels(self, panel_rows: int | None) -> None:  # noqa: B027 (the host has no kernels)
        """Loads the kernels of a recursion, so that any `KernelError` comes before anything is written."""

    @abc.abstractmethod
    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        """Computes c = beta·c − a·b natively, for one c that lies by columns."""

    @abc.abstractmethod
    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        """Computes b = alpha·t⁻¹·b. A conjugated t must not lie the same way as b."""

    @abc.abstractmethod
    def start_potrf(self, a: Matrix, info: int) -> None:
        """Factors the lower triangle, and writes each member's `info` at that address, without waiting."""

    @abc.abstractmethod
    def getrf(self, a: Matrix) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Factors a matrix that lies by columns. Returns each member's pivots, and each member's `info`."""

    def potrf(self, a: Matrix, clean: bool) -> NDArray[np.integer]:
        """Factors the lower triangle, and with `clean` zeroes the other. Returns each member's `info`."""
        info, _owner = self.context.allocate(a.members * self.integer.itemsize)
        self.start_potrf(a, info)
        if clean:
            self.clear_above(a)
        return self.context.download(info, self.integer, (a.members,))

    def gesv(self, a: Matrix, b: Matrix) -> None:
        """Solves a batch of systems that lie by columns, and spoils `a`. A singular one gives Inf or NaN."""
        self.swap_rows(b, Integers(self, self.getrf(a)[0] + 1), 0, a.rows)
        self.trsm(1, a, b, lower=True, unit=True)
        self.trsm(1, a, b, lower=False, unit=False)

    def substitute(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        """Does `trsm` for one small triangle, which a device may have a faster way for."""
        self.trsm(alpha, t, b, lower, unit)

    def factor_panel(self, a: Matrix, first: int, outcome: PivotsAndInfo) -> None:
        """Factors whole columns of one matrix from row `first` down, and notes their pivots and `info`."""
        pivots, info = self.getrf(a[first:, :])
        outcome.write(first, pivots + first + 1)
        outcome.write(outcome.order + first, info)

    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        """Swaps so many rows, from `first` on, each with its pivot. The matrix must lie by columns."""
        entries.swap_rows(
            a[first:, :], pivots.read()[: a.members, first : first + count] - first - 1, backwards
        )

    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        """Copies what is stored, or only its lower triangle."""
        with self.context.operations():
            mask = {"where": self.context.xp.tri(source.rows, dtype=bool)} if lower_only else {}
            self.context.xp.copyto(target.values, source.values, **mask)

    def clear_above(self, a: Matrix) -> None:
        """Writes zeros above the diagonal."""
        entries.keep_band(a, a.rows, 0)

    def one_norms(self, a: Matrix) -> NDArray[np.float64]:
        """Returns each member's 1-norm. It is NaN for a member with an Inf or a NaN, and Inf on overflow."""
        return entries.one_norms(a)

    def is_finite(self, a: Matrix) -> bool:
        return not np.isnan(self.one_norms(a)).any()


def _as_matrix(layout: Layout, dtype: DType, device: int | None, by_columns: bool) -> tuple[int, ...] | None:
    """Returns the fields of a `Matrix` after its address, if the layout has a leading dimension."""
    *batch, (rows, down), (columns, across) = layout.axes
    size, (members, pitch) = dtype.itemsize, batch[0] if batch else (1, 0)
    if (layout.dtype, layout.device) != (dtype, device) or not layout.regular:
        return None
    for by_rows in (False,) if by_columns else (False, True):
        length, step, count, leading = (
            (columns, across, rows, down) if by_rows else (rows, down, columns, across)
        )
        leading = leading if count > 1 else length * size
        if length * size <= leading <= MOST_INDICES * size and (step == size or length == 1):
            strides = (leading, size) if by_rows else (size, leading)
            return rows, columns, *strides, by_rows, False, members, pitch
    return None


def trsm_arguments(t: Matrix, b: Matrix, lower: bool) -> tuple[bool, bool, int, int, int]:
    """Returns a column-major BLAS's side (true for right), uplo (true for lower), trans, m and n."""
    stored_lower = lower != t.by_rows
    if b.by_rows:
        return True, stored_lower, t.T.operation, b.columns, b.rows
    return False, stored_lower, t.operation, b.rows, b.columns
