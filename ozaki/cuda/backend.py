"""The solvers' backend on a GPU. It is imported only once there is one.

cuBLAS's trsm and cuSOLVER's getrf spend so long on small triangles and on panels that they would take back
much of what the updates gain, so those two are kernels of our own.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ozaki.core import column_major
from ozaki.core.backend import (
    Backend,
    LapackArgument,
    NormRange,
    Vector,
    Wait,
    members_of,
    trsm_arguments,
)
from ozaki.core.cache import cached
from ozaki.core.context import KernelError
from ozaki.core.layout import Array, DType
from ozaki.core.matrix import Integers, Matrix
from ozaki.core.raw import Raw
from ozaki.core.stack import Triangle
from ozaki.cuda import cusolver, driver, matrix_transfer
from ozaki.cuda import solver_launches as launches
from ozaki.cuda.binding import int64, pointer
from ozaki.cuda.context import GpuContext
from ozaki.cuda.cublas import CUBLAS
from ozaki.cuda.cusolver import CUSOLVER
from ozaki.cuda.launches import Launch
from ozaki.cuda.mailbox import MAILBOX_BYTES
from ozaki.cuda.queue import Answer, Letter, Queue
from ozaki.planning.dispatch import Card

TRANSPOSED_ORDERS = range(256, 4097)  # cuSOLVER factors an upper triangle two or three times as slowly.
MOST_TYPED_ENTRIES = 2**28  # The typed LU counts its workspace in 32 bits, so a larger one is generic.
_INT64 = np.dtype(np.int64)
_TWO_DOUBLES = struct.Struct("2d")
_TWO_WORDS = struct.Struct("2Q")
_RANGE_BYTES = _TWO_DOUBLES.size
_MOST_RANGES = MAILBOX_BYTES // _RANGE_BYTES
_FEW_RANGES = 64  # Up to so many, Python finds the extremes sooner than NumPy does.

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def _or_by_cupy(method: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Makes a method fall back on `Backend`'s own, in CuPy's operations, if its kernel does not compile."""

    @functools.wraps(method)
    def either(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        try:
            return method(*arguments, **keywords)
        except KernelError:
            return getattr(Backend, method.__name__)(*arguments, **keywords)

    return either


def _of_member(argument: LapackArgument, number: int, members: int) -> LapackArgument:
    """Returns the part of an argument that belongs to one member of a batch."""
    if isinstance(argument, Integers):
        length = argument.count // members
        return argument[number * length : (number + 1) * length]
    if isinstance(argument, Vector):
        return argument._replace(column=argument.column.member(number))
    return argument.member(number) if isinstance(argument, Matrix) else argument


def _norm_range(ranges: bytes) -> NormRange:
    """Returns the range that covers those of a kernel's blocks."""
    if len(ranges) == _RANGE_BYTES:
        return tuple.__new__(NormRange, _TWO_DOUBLES.unpack(ranges))  # This runs no Python.
    # The bits of doubles without signs compare as the doubles do, and a NaN is the greatest.
    if len(ranges) <= _FEW_RANGES * _RANGE_BYTES:
        words = memoryview(ranges).cast("Q")
        return _norm_range(_TWO_WORDS.pack(min(words[::2]), max(words[1::2])))
    bits = np.frombuffer(ranges, np.uint64)
    return _norm_range(_TWO_WORDS.pack(bits[::2].min(), bits[1::2].max()))


def _parse_integers(dtype: DType, contents: bytes) -> NDArray[np.integer]:
    """Returns these bytes as an array that can be written to."""
    return np.frombuffer(bytearray(contents), dtype)


def _integers_in(letter: Letter, start: int, integers: Integers) -> Answer[NDArray[np.integer]]:
    """Returns the answer that a copy of these integers gives. As values of `info`, they are usually zero."""
    stop, parse = start + integers.bytes, functools.partial(_parse_integers, integers.dtype)
    return Answer(letter, start, stop, parse, is_usually_zero=True)


class GpuBackend(Backend):
    """The backend that uses our kernels, cuBLAS and cuSOLVER. `Backend` says what each method does."""

    context: GpuContext
    card: Card
    tallest_safe_lu = 1536

    @functools.cached_property
    def queue(self) -> Queue:
        """The way to the GPU. A trace sets its own, and so sees all the work that goes through here."""
        return Queue(self.context)

    def _launch(self, launch: Launch) -> None:
        """Launches one of our kernels on the call's stream."""
        self.queue.launch(launch)

    def _cublas(self, name: str, *arguments: object) -> None:
        """Calls the cuBLAS routine that has this name after the type's letter."""
        self.queue.invoke(CUBLAS, CUBLAS.function(name, self.dtype.char), *arguments)

    def _listed(self, *batches: Matrix) -> tuple[list[tuple[object, int]], Integers]:
        """Returns one or two batches as the batched routines take them, and the memory that must be kept.

        Each batch becomes a list of its members' addresses, on the GPU, and a leading dimension.
        """
        members = batches[0].members
        lists = self.integers(len(batches) * members, _INT64)
        try:
            self._launch(launches.list_members(self.dtype, batches, lists))
        except KernelError:
            lists.write(np.array([each.address + each.pitch * np.arange(members) for each in batches]))
        starts = range(lists.address, lists.address + 8 * lists.count, 8 * members)
        return [(pointer(start), each.leading) for start, each in zip(starts, batches, strict=True)], lists

    def allocate(self, size: int) -> tuple[int, object]:
        return self.queue.allocate(size)

    def perform(self, function: Callable[..., object], *arguments: object, is_quiet: bool = False) -> None:
        if not is_quiet:
            self.stop_speculating()
        self.queue.perform(function, *arguments)

    def expect(self, holds: Callable[..., object], *waits: Wait[object]) -> bool:
        return self.queue.expect(holds, *waits)

    def stop_speculating(self) -> None:
        self.queue.stop_speculating()

    def scalar(self, value: complex) -> bytes:
        return self.queue.packed(value, cached(column_major.packer, self.dtype))

    def copy_array(self, source: Raw, target: Raw, triangle: Triangle | None = None) -> None:
        if source.layout.device == target.layout.device:
            super().copy_array(source, target)
        else:
            matrix_transfer.copy_across(self, source, target, triangle)

    def to_host(self, a: Matrix) -> Array:
        packed = a.copy()
        shape = (a.members, a.columns, a.rows) if a.members > 1 else (a.columns, a.rows)
        return self.context.download(packed.address, self.dtype, shape).mT

    def lapack(self, name: str, *arguments: LapackArgument) -> None:
        members = members_of(arguments)
        for number in range(members):
            own = arguments if members == 1 else [_of_member(each, number, members) for each in arguments]
            self.kept.append(cusolver.call(self.queue, name, self.dtype, own))

    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        self._cublas(
            "gemm_v2_64",
            *(a.operation, b.operation, int64(c.rows), int64(c.columns), int64(a.columns), self.scalar(-1)),
            *(pointer(a.address), int64(a.leading), pointer(b.address), int64(b.leading)),
            *(self.scalar(beta), pointer(c.address), int64(c.leading)),
        )

    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        right, stored_lower, operation, m, n = trsm_arguments(t, b, lower)
        shape = int(right), int(not stored_lower), operation, int(unit), int64(m), int64(n)
        if b.members == 1:
            matrices = pointer(t.address), int64(t.leading), pointer(b.address), int64(b.leading)
            self._cublas("trsm_v2_64", *shape, self.scalar(alpha), *matrices)
        else:
            (triangles, sides), _lists = self._listed(t, b)
            self._cublas("trsmBatched", *shape, self.scalar(alpha), *triangles, *sides, b.members)

    def potrf(self, a: Matrix, infos: Integers) -> None:
        if a.members == 1 and not (a.by_rows and a.rows in TRANSPOSED_ORDERS):
            super().potrf(a, infos)
            return
        # The batched routine spoils the other triangle, so it too works on a copy.
        factor = self.empty(a.rows, a.rows, a.members)
        self.copy(a, factor, lower_only=True)
        if a.members == 1:
            super().potrf(factor, infos)
        else:
            (listed,), _lists = self._listed(factor)
            routine = CUSOLVER.function("potrfBatched", self.dtype.char)
            self.queue.invoke(CUSOLVER, routine, 0, a.rows, *listed, pointer(infos.address), a.members)
        self.copy(factor, a, lower_only=True)

    def getrf(self, a: Matrix, pivots: Integers, infos: Integers) -> None:
        if a.rows > self.tallest_safe_lu:
            self.stop_speculating()
        if a.members > 1 and a.rows == a.columns:
            (listed,), _lists = self._listed(a)
            outputs = pointer(pivots.address), pointer(infos.address)
            self._cublas("getrfBatched", a.rows, *listed, *outputs, a.members)
        elif a.members == 1 and a.leading * a.columns <= MOST_TYPED_ENTRIES:
            cusolver.getrf(self.queue, self.dtype, a, pivots, infos)
        else:
            wide_pivots = self.integers(pivots.count, _INT64)
            super().getrf(a, wide_pivots, infos)
            self.copy_integers(wide_pivots, pivots)

    def gesv(self, a: Matrix, b: Matrix) -> None:
        (factors, sides), _lists = self._listed(a, b)
        outputs = self.integers(a.members * (a.rows + 1))
        infos, pivots = pointer(outputs.address), pointer(outputs[a.members :].address)
        self._cublas("getrfBatched", a.rows, *factors, pivots, infos, a.members)
        bad_argument = (ctypes.c_int * 1)()
        self._cublas("getrsBatched", 0, a.rows, b.columns, *factors, pivots, *sides, bad_argument, a.members)

    def _panel_threads(self, rows: int) -> int:
        """Returns the most threads in a block of a panel of this height. The card must hold the panel."""
        return cast(int, launches.fastest_panel_threads(self.dtype, rows, self.card, self.settings))

    def load_kernels(self, panel_rows: int | None) -> None:
        threads = {self._panel_threads(panel_rows), self._panel_threads(1)} if panel_rows else ()
        driver.load_together(
            launches.recursion_samples(self.dtype, self.card, self.settings, *threads), self.card
        )

    def widest_panel(self, rows: int) -> int:
        return launches.widest_panel(self.dtype, rows, self.card, self.settings)

    def largest_triangle(self, t: Matrix, b: Matrix, is_leaf: bool) -> int:
        if kernel := launches.triangle_kernel(self.dtype, t, b, self.card, self.settings, is_leaf):
            with contextlib.suppress(KernelError):
                driver.load(kernel.launch(self.dtype, b"", t, b, True, False), self.card)
                return kernel.largest
        return 0

    def substitute(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        kernel = launches.triangle_kernel(self.dtype, t, b, self.card, self.settings, is_leaf=True)
        assert kernel
        self._launch(
            kernel.launch(self.dtype, self.queue.packed(alpha, _TWO_DOUBLES.pack), t, b, lower, unit)
        )

    def factor_panel(self, a: Matrix, first: int, pivots: Integers, infos: Integers) -> None:
        panel, card = a[first:, :], self.card
        scratch, _owner = self.allocate(launches.panel_scratch_bytes(card))
        self.perform(GpuContext.clear, self.context, scratch, launches.panel_box_bytes(card))
        threads = self._panel_threads(panel.rows)
        strips = launches.strips(self.dtype, card, threads, panel, first, pivots, infos, scratch)
        for strip, factor, finish in strips:
            try:
                self._launch(factor)
            except driver.TooManyBlocks:  # The first strip is the tallest, so nothing has been written yet.
                super().factor_panel(a, first, pivots, infos)
                return
            self._launch(finish)
            if strip.stop < panel.columns:
                rest = slice(strip.stop, None)
                self.gemm(1, panel[rest, rest], panel[rest, strip], panel[strip, rest])

    @_or_by_cupy
    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        if a.members > 1:
            self._launch(launches.swap_in_members(self.dtype, a, pivots, backwards))
            return
        moves, _owner = self.allocate(16 * count)
        for launch in launches.swaps(self.dtype, self.card, a, pivots, first, count, backwards, moves):
            self._launch(launch)

    @_or_by_cupy
    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        self._launch(launches.copy(self.dtype, source, target, lower_only))

    @_or_by_cupy
    def copy_integers(self, source: Integers, target: Integers, shift: int = 0) -> None:
        self._launch(launches.copy_integers(self.dtype, source, target, shift))

    @_or_by_cupy
    def clear_above(self, a: Matrix) -> None:
        self._launch(launches.clear_above(self.dtype, a))

    @_or_by_cupy
    def start_read(self, integers: Integers) -> Wait[NDArray[np.integer]]:
        if integers.bytes > MAILBOX_BYTES:
            return super().start_read(integers)
        letter = self.queue.post(launches.copy_integers(self.dtype, integers, integers, 0), integers.bytes)
        return _integers_in(letter, 0, integers)

    @_or_by_cupy
    def start_norm_range(self, a: Matrix) -> Wait[NormRange]:
        launch = launches.norm_ranges(self.dtype, a, 0, _MOST_RANGES)
        size = launch.blocks * _RANGE_BYTES
        return Answer(self.queue.post(launch, size), 0, size, _norm_range)

    def has_diagonal_within(self, a: Matrix, bounds: NormRange, b: Matrix | None = None) -> bool:
        backup = self.queue.backup_for(b) if b else None
        if not (b and backup):
            return super().has_diagonal_within(a, bounds)
        launch = launches.watch_diagonal(self.dtype, a, bounds, b, backup, _MOST_RANGES)
        size = launch.blocks * _RANGE_BYTES
        return self.expect(bounds.covers, Answer(self.queue.post(launch, size), 0, size, _norm_range))

    @_or_by_cupy
    def start_lu_review(
        self, a: Matrix, pivots: Integers, from_0: Integers | None, infos: Integers
    ) -> tuple[Wait[NormRange], Wait[NDArray[np.integer]]]:
        if infos.bytes > MAILBOX_BYTES // 2:
            return super().start_lu_review(a, pivots, from_0, infos)
        launch = launches.review_lu(self.dtype, a, pivots, from_0, infos, _MOST_RANGES // 2)
        size = launch.blocks * _RANGE_BYTES
        letter = self.queue.post(launch, size + infos.bytes)
        return Answer(letter, 0, size, _norm_range), _integers_in(letter, size, infos)

    @_or_by_cupy
    def one_norms(self, a: Matrix) -> NDArray[np.float64]:
        ranges, _owner = self.allocate(a.members * _RANGE_BYTES)
        self._launch(launches.norm_ranges(self.dtype, a, ranges, None))
        return self.context.download(ranges, float, (a.members, 2))[:, 1]
