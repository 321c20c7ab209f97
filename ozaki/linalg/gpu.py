"""The solvers' backend on a GPU. It is imported only once there is one.

cuBLAS's trsm and cuSOLVER's getrf spend so long on small triangles and on panels that they would take back
much of what the updates gain, so those two are kernels of our own.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ozaki.core.cache import cached
from ozaki.core.context import KernelError
from ozaki.cuda import cusolver
from ozaki.cuda import solver_launches as launches
from ozaki.cuda.binding import int64, pointer
from ozaki.cuda.cublas import CUBLAS
from ozaki.cuda.cusolver import CUSOLVER
from ozaki.cuda.driver import Launcher, TooManyBlocks
from ozaki.cuda.launches import Launch
from ozaki.cuda.mailbox import MAILBOX_BYTES, Mailbox
from ozaki.cuda.solver_launches import Batch, Strided
from ozaki.linalg.backend import Backend, Integers, PivotsAndInfo, trsm_arguments
from ozaki.linalg.matrix import Matrix
from ozaki.planning.dispatch import Card

TRANSPOSED_ORDERS = range(256, 4097)  # cuSOLVER factors an upper triangle two or three times as slowly.
Method = TypeVar("Method", bound=Callable[..., Any])


def _or_by_cupy(method: Method) -> Method:
    """Makes a method fall back on `Backend`'s own, in CuPy's operations, if its kernel does not compile."""

    @functools.wraps(method)
    def either(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except KernelError:
            return getattr(Backend, method.__name__)(*arguments, **keywords)

    return cast(Method, either)


def _strided(a: Matrix) -> Strided:
    return Strided(a.address, a.rows, a.columns, a.down, a.across)


def _batch(a: Matrix) -> Batch:
    return Batch(*_strided(a), a.members, a.pitch)


def _with_leading(a: Matrix) -> tuple[object, object]:
    return pointer(a.address), int64(a.leading)


class Gpu(Backend):
    card: Card
    largest_triangle, fewest_columns, widest_panel = launches.LARGEST_TRIANGLE, 4096, 512
    _host_workspace: object = None  # cuSOLVER may read it until its routine has run.

    @functools.cached_property
    def _launcher(self) -> Launcher:
        return cached(Launcher, self.card)

    def _launch(self, launch: Launch) -> None:
        self._launcher(launch, self.context.stream())

    def _cublas(self, name: str, *arguments: object) -> None:
        CUBLAS.invoke(self.context, CUBLAS.function(name, self.dtype.char), *arguments)

    def _zeros(self, size: int) -> tuple[int, object]:
        address, owner = self.context.allocate(size)
        runtime.memsetAsync(address, 0, size, self.context.stream())
        return address, owner

    def _listed(self, *batches: Matrix) -> tuple[list[tuple[object, int]], object]:
        """Returns each batch as a list of addresses and a leading dimension, and what keeps those lists."""
        members = np.arange(batches[0].members)
        lists = np.array([each.address + each.pitch * members for each in batches])
        start, owner = self.context.allocate(lists.nbytes)
        self.context.upload(start, lists)
        return [(pointer(start + i * members.nbytes), each.leading) for i, each in enumerate(batches)], owner

    def load_kernels(self, panel_rows: int | None) -> None:
        threads = panel_rows and launches.panel_threads(panel_rows, self.card)
        for launch in launches.recursion_samples(self.dtype, self.card, threads):
            self._launcher.load(launch)

    def gemm(self, beta: complex, c: Matrix, a: Matrix, b: Matrix) -> None:
        start = a.operation, b.operation, int64(c.rows), int64(c.columns), int64(a.columns), self.scalar(-1)
        factors = *_with_leading(a), *_with_leading(b)
        self._cublas("gemm_v2_64", *start, *factors, self.scalar(beta), *_with_leading(c))

    def trsm(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        right, stored_lower, operation, m, n = trsm_arguments(t, b, lower)
        start = (
            int(right),
            int(not stored_lower),
            operation,
            int(unit),
            int64(m),
            int64(n),
            self.scalar(alpha),
        )
        if b.members == 1:
            self._cublas("trsm_v2_64", *start, *_with_leading(t), *_with_leading(b))
        else:
            (triangles, sides), _owner = self._listed(t, b)
            self._cublas("trsmBatched", *start, *triangles, *sides, b.members)

    def start_potrf(self, a: Matrix, info: int) -> None:
        # The batched routine spoils the other triangle, so it works on a copy too.
        is_copied = a.members > 1 or (a.by_rows and a.rows in TRANSPOSED_ORDERS)
        factor = self.empty(a.rows, a.rows, a.members) if is_copied else a
        if is_copied:
            self.copy(a, factor, lower_only=True)
        if a.members > 1:
            (listed,), _owner = self._listed(factor)
            routine = CUSOLVER.function("potrfBatched", self.dtype.char)
            CUSOLVER.invoke(self.context, routine, 0, a.rows, *listed, pointer(info), a.members)
        else:
            matrix = (int(factor.by_rows), a.rows), factor.address, factor.leading
            self._host_workspace = cusolver.factor(self.context, "potrf", self.dtype, *matrix, info)
        if is_copied:
            self.copy(factor, a, lower_only=True)

    def getrf(self, a: Matrix) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        count = min(a.rows, a.columns)
        if a.members > 1 and a.rows == a.columns:
            (listed,), _owner = self._listed(a)
            start, _outcome = self._start_batched_getrf(a, listed)
            words = self.context.download(start, np.int32, (count + 1, a.members))
            return words[1:].reshape(a.members, count) - 1, words[0]
        # Each member has a word for `info`, of which cuSOLVER writes the lower half, and then its pivots.
        (start, _owner), size = self.context.allocate(a.members * 8 * (count + 1)), 8 * (count + 1)
        for member in range(a.members):
            matrix, info = (
                ((a.rows, a.columns), a.address + member * a.pitch, a.leading),
                start + member * size,
            )
            self._host_workspace = cusolver.factor(self.context, "getrf", self.dtype, *matrix, info + 8, info)
        words = self.context.download(start, np.int32, (a.members, count + 1, 2))[..., 0]
        return words[:, 1:] - 1, words[:, 0]

    def _start_batched_getrf(self, a: Matrix, listed: tuple[object, int]) -> tuple[int, object]:
        """Returns memory that will hold every member's `info`, and after those their pivots."""
        start, owner = self.context.allocate(4 * a.members * (a.rows + 1))
        self._cublas(
            "getrfBatched", a.rows, *listed, pointer(start + 4 * a.members), pointer(start), a.members
        )
        return start, owner

    def gesv(self, a: Matrix, b: Matrix) -> None:
        (factors, sides), _owner = self._listed(a, b)
        start, _outcome = self._start_batched_getrf(a, factors)
        pivots, bad_argument = pointer(start + 4 * a.members), ctypes.byref(ctypes.c_int())
        self._cublas("getrsBatched", 0, a.rows, b.columns, *factors, pivots, *sides, bad_argument, a.members)

    def substitute(self, alpha: complex, t: Matrix, b: Matrix, lower: bool, unit: bool) -> None:
        triangle, sides = _strided(t), _strided(b)
        if not lower:  # An upper triangle is a lower one, with the unknowns in reverse order.
            last = t.rows - 1
            triangle = Strided(t.address + last * (t.down + t.across), t.rows, t.rows, -t.down, -t.across)
            sides = Strided(b.address + last * b.down, b.rows, b.columns, -b.down, b.across)
        self._launch(launches.substitute(self.dtype, alpha, triangle, sides, unit, t.conjugate))

    def factor_panel(self, a: Matrix, first: int, outcome: PivotsAndInfo) -> None:
        threads = cast(int, launches.panel_threads(a.rows - first, self.card))
        step = launches.panel_width(self.dtype, threads)
        boxes, _owner = self._zeros(launches.panel_box_bytes(self.card))
        for column in range(0, a.columns, step):
            row, width = first + column, min(step, a.columns - column)
            rest = a[row:, column:]
            outputs = row, outcome.address, outcome.at(outcome.order), boxes
            try:
                self._launch(
                    launches.panel(self.dtype, self.card, threads, _strided(rest[:, :width]), *outputs)
                )
            except TooManyBlocks:  # The first strip is the tallest, so nothing has been written yet.
                super().factor_panel(a, first, outcome)
                return
            self.swap_rows(a, outcome, row, width)
            if width < rest.columns:
                self.substitute(1, rest[:width, :width], upper := rest[:width, width:], lower=True, unit=True)
                self.gemm(1, rest[width:, width:], rest[width:, :width], upper)

    @_or_by_cupy
    def swap_rows(self, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool = False) -> None:
        if a.members > 1:
            super().swap_rows(a, pivots, first, count, backwards)
            return
        moves, _owner = self.context.allocate(16 * count)
        swaps = pivots.address, first, count, backwards, moves
        for launch in launches.swaps(self.dtype, self.card, _strided(a), *swaps):
            self._launch(launch)

    @_or_by_cupy
    def copy(self, source: Matrix, target: Matrix, lower_only: bool = False) -> None:
        if target.members > 1:
            self._launch(launches.copy_members(self.dtype, _batch(source), _batch(target), lower_only, False))
        else:
            self._launch(launches.copy(self.dtype, _strided(source), _strided(target), lower_only))

    @_or_by_cupy
    def clear_above(self, a: Matrix) -> None:
        if a.members > 1:
            self._launch(launches.copy_members(self.dtype, _batch(a), _batch(a), True, True))
        else:
            self._launch(launches.clear_above(self.dtype, _strided(a)))

    @_or_by_cupy
    def one_norms(self, a: Matrix) -> NDArray[np.float64]:
        norms, _owner = self._zeros(8 * a.members)
        self._launch(launches.one_norms(self.dtype, _batch(a), norms))
        return self.context.download(norms, float, (a.members,))

    def to_host(self, a: Matrix) -> NDArray[Any]:
        size, shape = self.dtype.itemsize, (a.members, a.columns, a.rows)[a.members == 1 :]
        if (area := a.rows * a.columns * size) * a.members > MAILBOX_BYTES:
            packed = a.copy()
            return self.context.download(packed.address, self.dtype, shape).mT
        # A kernel that writes to the host's memory saves the wait for a separate copy.
        mailbox, strides = (
            Mailbox.take(self.card.number),
            (size, a.rows * size, False, False, a.members, area),
        )
        self.copy(a, Matrix(self, None, mailbox.address, a.rows, a.columns, *strides))
        mailbox.post(self.context.stream())
        return np.frombuffer(mailbox.read(area * a.members), self.dtype).reshape(shape).mT
