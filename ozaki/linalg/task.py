"""Where a solver runs and how far it recurses, which follow from sizes and never from timings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ozaki.api import level3
from ozaki.arrays import adapters
from ozaki.core.backend import MOST_INDICES, Backend, Wait
from ozaki.core.cache import cached
from ozaki.core.context import Context, GpuUnavailable, KernelError
from ozaki.core.job import precision
from ozaki.core.layout import Device, DType
from ozaki.core.library import Library
from ozaki.core.matrix import Matrix
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.core.stack import Shape
from ozaki.cpu.backend import HostBackend
from ozaki.engine import outcomes
from ozaki.engine.placement import card_of, choose_card, may_move_to_cpu
from ozaki.planning import dispatch
from ozaki.planning.dispatch import Card
from ozaki.planning.tiling import TILE

LEAST_FORCED = 16  # From this order, a named scheme emulates the updates.
HOST_LEAF = 4096  # A matrix that the GPU cannot hold has this leaf, and only its updates go there.
SPARE_BYTES = 2**30  # A GPU must have this much free beside the matrices, for the libraries and for products.
LAPACK_SHARE = 0.5  # LAPACK runs at about this share of the rate of the CPU's products.
COLUMN_SECONDS = 3e-6  # A GPU takes this long for each column, however short that is.


@dataclass(unsafe_hash=True)
class Task:
    """A routine with its sizes. Each factorization has a subclass, with its operation count and crossover.

    m × n is the matrix that is factored, or else the right-hand sides.
    """

    m: int
    n: int
    dtype: DType
    members: int = 1

    name: ClassVar[str]  # This is LAPACK's, without the type's letter.
    has_sides: ClassVar[bool] = False  # This says whether there is an m × m matrix beside the m × n one.
    has_panels: ClassVar[bool] = False  # This says whether the recursion gives panels to our panel kernel.
    # This method does the routine for a caught call. It gets a backend, and then by name the arguments that
    # the routine's row in hooks/preload/routines.py lists.
    in_place: ClassVar[Callable[..., None]]

    @property
    def order(self) -> int:
        """The length of the diagonal that the routine works down."""
        return self.m if self.has_sides else min(self.m, self.n)

    @property
    def multiply_adds(self) -> float:
        """The routine's operation count, for one member."""
        raise NotImplementedError

    @property
    def bytes(self) -> int:
        """The size of one member's operands."""
        return self.m * (self.n + self.m * self.has_sides) * self.dtype.itemsize

    def least_column_seconds(self, card: Card) -> float:
        """Returns how long the routine's products must take for each column, natively, for it to gain."""
        return 0

    def smallest_leaf(self, card: Card) -> int | None:
        """Returns the least order of a leaf that could pay, or None if this card cannot recurse."""
        return 128

    def update_settings(self, settings: Settings) -> Settings:
        """Returns the options for the routine's updates, given those of the call."""
        return settings

    def product(self, m: int, n: int, k: int) -> dispatch.Work:
        """Returns a product of this shape in the task's type, as the cost model takes it."""
        return dispatch.Work(Shape(m, n, k), (self.dtype.kind == "c",) * 2, precision(self.dtype))

    @property
    def as_product(self) -> dispatch.Work:
        """A product with as many operations."""
        return self.product(self.m, self.n, max(round(self.multiply_adds / (self.m * self.n)), 1))

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        """Returns the order above which an update is our product, or None if the task gains too little."""
        if settings.method == "native" or self.members > 1 or not self.m * self.n:
            return None
        if card and (card.obstacle or not self.smallest_leaf(card)):
            return None
        if must_emulate(self.dtype, settings):  # This leaf makes a few dozen products at most.
            below = 1 << (self.order - 1).bit_length() >> 1
            return max(min(below, 32), below // 8) if self.order >= LEAST_FORCED else None
        if not (card and (leaf := self.smallest_leaf(card))):
            return None
        native_seconds = dispatch.native_seconds(card.profile, self.as_product)
        if native_seconds < self.order * self.least_column_seconds(card):
            return None
        length = self.n if self.has_sides else max(self.m, self.n) // 2
        accuracy = self.update_settings(settings).accuracy
        while 2 * leaf <= self.order:
            method, _why = dispatch.choose(card.profile, self.product(length, leaf, leaf), accuracy, True)
            if method != "native":
                return leaf
            leaf *= 2
        return None

    def is_faster_on(self, profile: Profile, forced: bool) -> bool:
        """Returns whether host arrays are solved sooner on such a card, copies included, than on the CPU."""
        if not self.multiply_adds:
            return False
        work = self.as_product
        arithmetic = work.flops * work.real_bytes / 8 / (LAPACK_SHARE * dispatch.HOST_FLOPS)
        on_cpu = max(arithmetic, self.bytes / dispatch.HOST_BANDWIDTH)
        crossing = dispatch.HOST_CALL_SECONDS + 2 * self.bytes / dispatch.HOST_LINK
        on_gpu = COLUMN_SECONDS * self.order + min(dispatch.estimates(profile, work, "normwise").values())
        return crossing + on_gpu < on_cpu * (dispatch.REFERENCE_SLOWDOWN if forced else 1)


def must_emulate(dtype: DType, settings: Settings) -> bool:
    """Returns whether the options ask for emulated updates whether or not those are faster."""
    return settings.method not in ("auto", "native") or settings.exceeds(53 if dtype.char in "dD" else 24)


def first_half(order: int, leaf: float) -> int:
    """Returns where a recursion splits a block: on the grid of the products' tiles, or else of the leaves."""
    grid = TILE if order > 4 * TILE else int(min(leaf, 64))
    return -(-order // (2 * grid)) * grid


def whole_info(wait_for_infos: Wait[NDArray[np.integer]]) -> NDArray[np.integer]:
    """Waits for a recursion, and returns the matrix's `info`, as for a batch of one.

    Each block has left its own at the column where it starts.
    """
    of_blocks = wait_for_infos()
    failed = of_blocks.nonzero()[0][:1]
    return failed + of_blocks[failed] if len(failed) else of_blocks[:1]


def _leaf_order(task: Task, card: Card | None, settings: Settings) -> int | None:
    """Returns `task.leaf_order`, which is worked out only once."""
    return cached(type(task).leaf_order, task, card, settings.without_address())


def recursion_leaf(task: Task, backend: Backend) -> int | None:
    """Returns the task's leaf with its kernels loaded, or None if it gains too little or they fail."""
    settings = backend.settings
    leaf = _leaf_order(task, backend.card, settings) or (settings.method != "native" and backend.least_leaf)
    try:
        if leaf:
            backend.load_kernels(task.m if task.has_panels else None)
    except KernelError as error:
        if must_emulate(task.dtype, settings):
            raise
        outcomes.obstacle(error)  # This warns, once.
        return None
    return leaf or None


def card_for(task: Task, device: Device, settings: Settings) -> Card | None:
    """Returns the card on which the task runs, for operands on this device, or None for the CPU."""
    if device is not None:
        return card_of(device, settings)
    forced = must_emulate(task.dtype, settings)
    card, _why = choose_card(device, settings, lambda on: cached(Task.is_faster_on, task, on, forced), forced)
    return card


def gains(task: Task, device: Device, settings: Settings) -> bool:
    """Returns whether ozaki would do more than hand the task to the library on the operands' own device."""
    card = card_for(task, device, settings)
    return bool((card and device is None) or _leaf_order(task, card, settings))


def run(
    task: Task, library: Library, context: Context, settings: Settings, work: Callable[[Backend], object]
) -> None:
    """Calls `work` with a backend for operands at this context. Host arrays visit a GPU if that is faster."""
    if max(task.m, task.n) > MOST_INDICES:
        raise ValueError(
            f"a matrix may have {MOST_INDICES} rows and as many columns, not {task.m} × {task.n}"
        )
    card = card_for(task, context.device, settings)
    if card and context.device is not None:
        with context.entered():
            work(_gpu_backend(library, context, task, card, settings))
    elif not (card and _run_on_visit(task, card, settings, work)):
        backend = HostBackend(library, context, task.dtype, None, settings, _emulated_update)
        backend.least_leaf = HOST_LEAF if card else None
        work(backend)


def _emulated_update(beta: complex, c: Matrix, a: Matrix, b: Matrix, settings: Settings) -> None:
    """Computes c = beta·c − a·b as one of ozaki's products."""
    (left, trans_a), (right, trans_b) = a.as_factor(), b.as_factor()
    c.backend.perform(level3.gemm, -1, left, right, beta, c.raw, trans_a, trans_b, settings)


def _gpu_backend(library: Library, context: Context, task: Task, card: Card, settings: Settings) -> Backend:
    """Returns a task's backend on a GPU."""
    from ozaki.cuda.backend import GpuBackend

    return GpuBackend(library, context, task.dtype, card, settings, _emulated_update)


def _run_on_visit(task: Task, card: Card, settings: Settings, work: Callable[[Backend], object]) -> bool:
    """Does the work for host arrays on a GPU. Returns False, with nothing written, if it cannot."""
    from ozaki.cuda.visit import visit

    gpu = None
    try:
        with visit(card.number, []) as gpu:
            if fits := gpu.free() > 2 * task.bytes + SPARE_BYTES:  # cuSOLVER's LU takes a copy.
                work(_gpu_backend(adapters.adapter("cupy_arrays"), gpu, task, card, settings))
            return fits
    except (MemoryError, GpuUnavailable) as error:
        if (gpu and gpu.has_written_to_host) or not may_move_to_cpu(error, settings, must_emulate=False):
            raise
        return False
