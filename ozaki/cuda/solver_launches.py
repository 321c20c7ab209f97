"""The launches of the solvers' kernels: kernel, grid and argument. This needs no GPU, so CI checks them."""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ozaki.core.layout import DType
from ozaki.cuda.launches import Launch
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import Card

LARGEST_TRIANGLE = 64  # This is the largest order that substitute.cu solves with.
PANEL_THREADS = 256, 512, 1024  # A block of panel.cu has one of these: the more rows, the fewer columns.
_PANEL_BYTES = 2**17  # The panel takes this much of a block's registers, which are twice as large.
_COLUMNS_IN_BLOCK = 64  # A block of substitute.cu solves for so many right-hand sides.
_SWAPS_IN_BATCH, _MOVES_IN_THREAD = 2048, 4
_CACHED_BYTES = 2**25  # The columns whose rows are being swapped at one time should fit in the L2 cache.
_TILE_SIDE, _THREADS = 32, 256


class Strided(NamedTuple):
    """This is `Matrix` of scalars.cuh. Its strides count bytes."""

    address: int
    rows: int
    columns: int
    down: int
    across: int


class _System(NamedTuple):
    lower: Strided
    b: Strided
    unit: int
    conjugate: int
    alpha: bytes


class _Panel(NamedTuple):
    a: Strided
    first: int
    pivots: int
    failures: int
    boxes: int


class _Swaps(NamedTuple):
    a: Strided
    pivots: int
    first: int
    count: int  # type: ignore[assignment]
    backwards: int
    moves: int


class _Copy(NamedTuple):
    source: Strided
    target: Strided
    lower_only: int


class Batch(NamedTuple):
    """This is `Batch` of batch.cu: a `Strided`, and the number of members and the bytes between them."""

    address: int
    rows: int
    columns: int
    down: int
    across: int
    members: int
    pitch: int


class _CopyMembers(NamedTuple):
    source: Batch
    target: Batch
    lower_only: int
    clears_above: int


class _Norms(NamedTuple):
    a: Batch
    lanes: int
    norms: int


@functools.cache
def _variant(source: str, dtype: DType, **macros: int) -> Variant:
    return Variant(source, (("ELEMENT", dtype.name), *macros.items()))


def _blocks(count: int, in_block: int) -> int:
    return -(-count // in_block)


def substitute(
    dtype: DType, alpha: complex, lower: Strided, b: Strided, unit: bool, conjugate: bool
) -> Launch:
    """Solves with a small lower triangle: b = alpha·lower⁻¹·b."""
    variant = _variant("substitute", dtype, ORDER=LARGEST_TRIANGLE)
    system = _System(lower, b, unit, conjugate, struct.pack("2d", alpha.real, alpha.imag))
    shared_bytes = (LARGEST_TRIANGLE + 1) ** 2 * dtype.itemsize
    return Launch(
        variant, "substitute", _blocks(b.columns, _COLUMNS_IN_BLOCK), _THREADS, system, shared_bytes
    )


def panel_threads(rows: int, card: Card) -> int | None:
    """Returns the threads in each block of a panel of this height, or None if the card cannot hold it."""
    return next((each for each in PANEL_THREADS if each * _panel_blocks(card) >= rows), None)


def panel_width(dtype: DType, threads: int) -> int:
    """Returns the most columns that one launch of the panel kernel factors."""
    return _PANEL_BYTES // threads // max(dtype.itemsize, 8)


def panel_box_bytes(card: Card) -> int:
    """Returns the size of the panel kernel's two boxes, which hold a bid and a tagged row for each block."""
    return 2 * _panel_blocks(card) * (16 + 2 * _PANEL_BYTES // PANEL_THREADS[0])


def _panel_blocks(card: Card) -> int:
    return min(card.multiprocessors, 256)


def panel(
    dtype: DType, card: Card, threads: int, a: Strided, first: int, pivots: int, failures: int, boxes: int
) -> Launch:
    """Factors a strip of columns that starts at row and column `first`, but does not swap its rows."""
    width = panel_width(dtype, threads)
    variant = _variant("panel", dtype, THREADS=threads, WIDTH=width, MOST_BLOCKS=_panel_blocks(card))
    argument = _Panel(a, first, pivots, failures, boxes)
    return Launch(variant, "factor", _blocks(a.rows, threads), threads, argument, cooperative=True)


def swaps(
    dtype: DType, card: Card, a: Strided, pivots: int, first: int, count: int, backwards: bool, moves: int
) -> tuple[Launch, Launch]:
    """Swaps so many rows from `first` on with their pivots. `moves` is scratch of 16 bytes for each."""
    variant = _variant("swaps", dtype, BATCH=_SWAPS_IN_BATCH, MOVES=_MOVES_IN_THREAD)
    argument, blocks = _Swaps(a, pivots, first, count, backwards, moves), a.columns
    if count > _SWAPS_IN_BATCH:
        blocks = min(blocks, max(_CACHED_BYTES // ((a.rows - first) * a.down), card.multiprocessors))
    threads = 32 * _blocks(2 * min(count, _SWAPS_IN_BATCH), 32 * _MOVES_IN_THREAD)
    trace = Launch(variant, "trace", _blocks(count, 64), 128, argument)
    return trace, Launch(variant, "move", blocks, threads, argument)


def _tiles(a: Strided) -> int:
    return _blocks(a.rows, _TILE_SIDE) * _blocks(a.columns, _TILE_SIDE)


def copy(dtype: DType, source: Strided, target: Strided, lower_only: bool) -> Launch:
    """Copies one matrix, or its lower triangle, at full speed whichever way the two lie."""
    return Launch(
        _variant("copy", dtype), "copy", _tiles(source), _THREADS, _Copy(source, target, lower_only)
    )


def clear_above(dtype: DType, a: Strided) -> Launch:
    """Writes zeros above the diagonal of one matrix."""
    return Launch(_variant("copy", dtype), "clear", _tiles(a), _THREADS, a)


def copy_members(dtype: DType, source: Batch, target: Batch, lower_only: bool, clears_above: bool) -> Launch:
    """Copies a batch, or its lower triangles. With `clears_above`, the rest of the target becomes zero."""
    blocks = _blocks(target.members * target.rows * target.columns, _THREADS)
    argument = _CopyMembers(source, target, lower_only, clears_above)
    return Launch(_variant("batch", dtype), "copy_members", blocks, _THREADS, argument)


def one_norms(dtype: DType, a: Batch, norms: int) -> Launch:
    """Finds each member's 1-norm as a double. The memory at `norms` must be zero."""
    lanes = min(1 << (a.rows // 8).bit_length(), 32)
    blocks = _blocks(a.members * a.columns * lanes, _THREADS)
    return Launch(_variant("batch", dtype), "one_norms", blocks, _THREADS, _Norms(a, lanes, norms))


def recursion_samples(dtype: DType, card: Card, threads: int | None) -> Iterator[Launch]:
    """Yields a launch of each kernel that a recursion needs. Only LU's, which gives `threads`, has panels."""
    a = Strided(0, 1, 1, 1, 1)
    yield substitute(dtype, 1, a, a, False, False)
    if threads:
        yield panel(dtype, card, threads, a, 0, 0, 0, 0)
        yield from swaps(dtype, card, a, 0, 0, 1, False, 0)


def samples(card: Card) -> Iterator[Launch]:
    """Yields a launch of each kernel in its largest type, and on Hopper in two more."""
    a, batch = Strided(0, 1, 1, 1, 1), Batch(0, 1, 1, 1, 1, 1, 0)
    for dtype in map(np.dtype, "Ddf" if card.capability == (9, 0) else "D"):
        yield from recursion_samples(dtype, card, PANEL_THREADS[0])
        yield from (copy(dtype, a, a, False), clear_above(dtype, a))
        yield from (copy_members(dtype, batch, batch, False, False), one_norms(dtype, batch, 0))
    yield from recursion_samples(np.dtype("D"), card, PANEL_THREADS[-1])
