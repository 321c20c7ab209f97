"""The launches of the solvers' kernels: kernel, grid and argument. This needs no GPU, so CI checks them.

Each argument is a named tuple with the fields of the kernel's struct. `structs.MATRIX` lists a matrix's.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from ozaki.core.backend import Backend, NormRange
from ozaki.core.layout import DType
from ozaki.core.matrix import Integers, Matrix
from ozaki.core.settings import Settings
from ozaki.cuda.launches import Launch
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import Card

FEWEST_SIDES = 4096  # From so many right-hand sides, substitute.cu beats cuBLAS.
PANEL_THREADS = 256, 512, 1024  # A block of panel.cu has one of these: the more rows, the fewer columns.
_PANEL_BYTES = 2**17  # The panel takes this much of a block's registers, which are twice as large.
_NARROW_PANEL = 512  # A panel may always have so many columns.
_CACHED_PANEL_BYTES = 2**25  # A wider panel of this size stays in Hopper's L2 cache from strip to strip.
_LEAST_WINNING_ORDER = 64  # From this order, our panels beat cuSOLVER's LU on Hopper.
_FEWEST_PANEL_THREADS = 128  # This mirrors FEWEST_WARPS in panel.cu.
_COLUMNS_FINISHED_IN_BLOCK = 8  # This mirrors FINISHING_WARPS in panel.cu.
_CLUSTER_BLOCKS = 16  # This is the largest cluster that Hopper has.
_DIVISOR_BYTES = 32  # A row that panel.cu posts has so many more bytes than its entries.
_LARGEST_SUBSTITUTED = 64  # This is the largest order that substitute.cu solves with.
_COLUMNS_IN_BLOCK = 64  # A block of substitute.cu solves for so many right-hand sides.
_LARGEST_WAVEFRONT = 256  # This is the largest order that wavefront.cu solves with.
_WAVEFRONT_ROWS, _WAVEFRONT_COLUMNS = 16, 8  # These mirror TILE and SIDES in wavefront.cu.
# For each type, wavefront.cu is the fastest way on Hopper between these two numbers of right-hand sides.
_WAVEFRONT_SIDES = {"d": (8, 4096), "D": (8, 3072), "f": (32, 4096), "F": (32, 3072)}
_ALWAYS_WINNING_TRIANGLE = 128  # Up to this order, wavefront.cu wins with fewer right-hand sides too.
_SWAPS_IN_BATCH = 2048
_MOVES_IN_THREAD = 4
_CACHED_BYTES = 2**25  # The columns whose rows are being swapped at one time should fit in the L2 cache.
_TILE_SIDE = 32
_THREADS = 256
_ENTRIES_IN_BLOCK = 2048  # A block of `norm_ranges` takes at least so many, if there are that many.


class _System(NamedTuple):
    lower: Matrix
    b: Matrix
    unit: int
    conjugate: int
    alpha: bytes


class _Strip(NamedTuple):
    panel: Matrix
    first: int
    start: int
    width: int
    pivots: int
    failures: int
    scratch: int


class _Swaps(NamedTuple):
    a: Matrix
    pivots: int
    first: int
    count: int  # type: ignore[assignment]
    backwards: int
    moves: int


class _MemberSwaps(NamedTuple):
    a: Matrix
    pivots: int
    backwards: int


class _Copy(NamedTuple):
    source: Matrix
    target: Matrix
    lower_only: int
    clears_above: int


class _IntegerCopy(NamedTuple):
    source: int
    source_bytes: int
    target_bytes: int
    length: int
    shift: int
    target: int


class _Lists(NamedTuple):
    first: Matrix
    second: Matrix
    length: int
    addresses: int


class _Norms(NamedTuple):
    a: Matrix
    lanes: int
    columns_in_block: int
    ranges: int


class _Watch(NamedTuple):
    a: Matrix
    lanes: int
    columns_in_block: int
    bounds: bytes
    b: Matrix
    backup: Matrix
    ranges: int


class _Review(NamedTuple):
    a: Matrix
    lanes: int
    columns_in_block: int
    pivots: int
    pivots_from_0: int
    infos: int
    info_count: int
    ranges: int


@functools.cache
def variant_for(source: str, dtype: DType, **macros: int | str) -> Variant:
    """Returns a source file's variant for entries of this type."""
    return Variant(source, (("ELEMENT", dtype.name), *macros.items()))


def _blocks(count: int, in_block: int) -> int:
    """Returns how many blocks hold so many things."""
    return -(-count // in_block)


def _lower_system(alpha: bytes, t: Matrix, b: Matrix, lower: bool, unit: bool) -> _System:
    """Returns a triangular solve as the kernels take it. An upper one has its unknowns in reverse order."""
    if not lower:
        t, b = t.on(t.backend), b.on(b.backend)
        t.address += (t.rows - 1) * (t.down + t.across)
        b.address += (b.rows - 1) * b.down
        t.down, t.across, b.down = -t.down, -t.across, -b.down
    return _System(t, b, unit, t.conjugate, alpha)


def substitute(dtype: DType, alpha: bytes, t: Matrix, b: Matrix, lower: bool, unit: bool) -> Launch:
    """Returns the launch that computes b = alpha·t⁻¹·b for a small triangle. Alpha is two doubles."""
    variant = variant_for("substitute", dtype, ORDER=_LARGEST_SUBSTITUTED)
    system = _lower_system(alpha, t, b, lower, unit)
    blocks = _blocks(b.columns, _COLUMNS_IN_BLOCK)
    shared_bytes = (_LARGEST_SUBSTITUTED + 1) ** 2 * dtype.itemsize
    return Launch(variant, "substitute", blocks, _THREADS, system, shared_bytes)


def wavefront(dtype: DType, alpha: bytes, t: Matrix, b: Matrix, lower: bool, unit: bool) -> Launch:
    """Does what `substitute` does, for a larger triangle with fewer right-hand sides."""
    wide = np.promote_types(dtype, float)
    variant = variant_for("wavefront", wide, STORED=dtype.name, ORDER=_LARGEST_WAVEFRONT)
    blocks, threads = _blocks(b.columns, _WAVEFRONT_COLUMNS), 32 * _blocks(t.rows, _WAVEFRONT_ROWS)
    return Launch(variant, "wavefront", blocks, threads, _lower_system(alpha, t, b, lower, unit))


class TriangleKernel(NamedTuple):
    """One of our kernels for triangular solves."""

    launch: Callable[[DType, bytes, Matrix, Matrix, bool, bool], Launch]
    largest: int  # This is the order of the largest triangle that it takes.


SUBSTITUTE = TriangleKernel(substitute, _LARGEST_SUBSTITUTED)
WAVEFRONT = TriangleKernel(wavefront, _LARGEST_WAVEFRONT)


def triangle_kernel(
    dtype: DType, t: Matrix, b: Matrix, card: Card, settings: Settings, is_leaf: bool
) -> TriangleKernel | None:
    """Returns the kernel of ours that a triangular solve should use, or None if it should go to cuBLAS.

    `is_leaf` says that the solve is part of a recursion. Options that must keep their bits get a kernel of
    ours only there.
    """
    if card.obstacle or b.members > 1 or not b.columns:
        return None
    if not _is_tuned(card, settings):
        return SUBSTITUTE if is_leaf and b.columns >= FEWEST_SIDES else None
    fewest, most = _WAVEFRONT_SIDES[dtype.char]
    if b.columns > most:
        return SUBSTITUTE
    return WAVEFRONT if b.columns >= fewest or t.rows <= _ALWAYS_WINNING_TRIANGLE else None


def panel_threads(rows: int, card: Card) -> int | None:
    """Returns the threads in each block of a panel of this height, or None if the card cannot hold it."""
    return next((each for each in PANEL_THREADS if each * _panel_blocks(card) >= rows), None)


def _is_tuned(card: Card, settings: Settings) -> bool:
    """Returns whether a solver may take the kernels that are fastest on an H100, which changes last bits."""
    is_default = settings.method == "auto" and settings.accuracy in ("entrywise", "normwise")
    return is_default and card.capability == (9, 0) and not card.profile.has_weak_fp64


def panels_beat_library(rows: int, columns: int, card: Card | None, settings: Settings) -> bool:
    """Returns whether a matrix should get our own panels, even if none of its updates is emulated."""
    if not card or card.obstacle or not _is_tuned(card, settings):
        return False
    return panel_threads(rows, card) == PANEL_THREADS[0] and min(rows, columns) >= _LEAST_WINNING_ORDER


def fastest_panel_threads(dtype: DType, rows: int, card: Card, settings: Settings) -> int | None:
    """Returns `panel_threads`, or more if narrower strips then fit in one cluster."""
    fitting = (each for each in PANEL_THREADS if each * _cluster_blocks(dtype, each) >= rows)
    return (_is_tuned(card, settings) and next(fitting, None)) or panel_threads(rows, card)


def widest_panel(dtype: DType, rows: int, card: Card, settings: Settings) -> int:
    """Returns the most columns that a panel of this height should have."""
    cached_columns = _CACHED_PANEL_BYTES // (rows * dtype.itemsize) if _is_tuned(card, settings) else 0
    return max(cached_columns, _NARROW_PANEL)


def strip_width(dtype: DType, threads: int) -> int:
    """Returns the most columns that one launch of the panel kernel factors."""
    return _PANEL_BYTES // threads // max(dtype.itemsize, 8)


def panel_box_bytes(card: Card) -> int:
    """Returns the size of the panel kernel's two boxes, which hold a bid and a tagged row for each block."""
    return 2 * _panel_blocks(card) * (16 + 2 * (_DIVISOR_BYTES + _PANEL_BYTES // PANEL_THREADS[0]))


def panel_scratch_bytes(card: Card) -> int:
    """Returns the size of the boxes, and of a strip's triangles and moves after them."""
    widest = strip_width(np.dtype(float), PANEL_THREADS[0])
    return panel_box_bytes(card) + 8 * widest * (widest + 1)


def _panel_blocks(card: Card) -> int:
    """Returns the most blocks that the panel kernel can run at once."""
    return min(card.multiprocessors, 256)


def _cluster_blocks(dtype: DType, threads: int) -> int:
    """Returns the most blocks in a cluster of the panel kernel, or 0 if its strips are too narrow to gain."""
    return _CLUSTER_BLOCKS if strip_width(dtype, threads) >= 32 else 0


def strips(
    dtype: DType,
    card: Card,
    threads: int,
    panel: Matrix,
    first: int,
    pivots: Integers,
    infos: Integers,
    scratch: int,
) -> Iterator[tuple[slice, Launch, Launch]]:
    """Yields the columns and the two launches of each strip of a panel that starts at row and column `first`.

    One launch factors the strip. The other swaps the panel's rows, and solves for the strip's rows of U.
    """
    step, cluster = strip_width(dtype, threads), _cluster_blocks(dtype, threads)
    macros = {"THREADS": threads, "WIDTH": step, "MOST_BLOCKS": _panel_blocks(card), "CLUSTER": cluster}
    variant = variant_for("panel", dtype, **macros)
    cluster = min(cluster, card.multiprocessors) if card.capability == (9, 0) else 0
    if cluster:  # The more blocks share the rows, the sooner each has updated its own.
        threads = min(max(32 * _blocks(panel.rows, 32 * cluster), _FEWEST_PANEL_THREADS), threads)
    finishing = _blocks(panel.columns, _COLUMNS_FINISHED_IN_BLOCK), 32 * _COLUMNS_FINISHED_IN_BLOCK
    for start in range(0, panel.columns, step):
        stop, blocks = min(start + step, panel.columns), _blocks(panel.rows - start, threads)
        strip = _Strip(panel, first, start, stop - start, pivots.address, infos.address, scratch)
        factor = Launch(
            variant, "factor", blocks, threads, strip, cooperative=True, prefers_cluster=1 < blocks <= cluster
        )
        yield slice(start, stop), factor, Launch(variant, "finish", *finishing, strip)


def swaps(
    dtype: DType, card: Card, a: Matrix, pivots: Integers, first: int, count: int, backwards: bool, moves: int
) -> tuple[Launch, Launch]:
    """Returns the launches that swap so many rows of one matrix, from `first` on, with their pivots.

    `moves` is scratch of 16 bytes for each swap.
    """
    variant = variant_for("swaps", dtype, BATCH=_SWAPS_IN_BATCH, MOVES=_MOVES_IN_THREAD)
    argument, blocks = _Swaps(a, pivots.address, first, count, backwards, moves), a.columns
    if count > _SWAPS_IN_BATCH:
        blocks = min(blocks, max(_CACHED_BYTES // ((a.rows - first) * a.down), card.multiprocessors))
    threads = 32 * _blocks(2 * min(count, _SWAPS_IN_BATCH), 32 * _MOVES_IN_THREAD)
    trace = Launch(variant, "trace", _blocks(count, 64), 128, argument)
    return trace, Launch(variant, "move", blocks, threads, argument)


def swap_in_members(dtype: DType, a: Matrix, pivots: Integers, backwards: bool) -> Launch:
    """Returns the launch that swaps every row of every member of a batch with its pivot."""
    argument = _MemberSwaps(a, pivots.address, backwards)
    blocks = _blocks(a.members * a.columns, _THREADS)
    return Launch(variant_for("passes", dtype), "swap_in_members", blocks, _THREADS, argument)


def copy(
    dtype: DType, source: Matrix, target: Matrix, lower_only: bool, clears_above: bool = False
) -> Launch:
    """Returns the launch that copies a matrix or a batch, or only lower triangles.

    With `clears_above`, the rest of the target becomes zero.
    """
    argument = _Copy(source, target, lower_only, clears_above)
    if target.members > 1:
        blocks = _blocks(target.members * target.rows * target.columns, _THREADS)
        return Launch(variant_for("passes", dtype), "copy_members", blocks, _THREADS, argument)
    return Launch(variant_for("passes", dtype), "copy_tiles", tiles(source), _THREADS, argument)


def clear_above(dtype: DType, a: Matrix) -> Launch:
    """Returns the launch that writes zeros above the diagonal."""
    if a.members > 1:
        return copy(dtype, a, a, lower_only=True, clears_above=True)
    return Launch(variant_for("passes", dtype), "clear_tiles", tiles(a), _THREADS, _Copy(a, a, True, True))


def tiles(a: Matrix) -> int:
    """Returns how many of the copy kernel's square tiles cover a matrix."""
    return _blocks(a.rows, _TILE_SIDE) * _blocks(a.columns, _TILE_SIDE)


def copy_integers(dtype: DType, source: Integers, target: Integers, shift: int) -> Launch:
    """Returns the launch that computes target = source + shift, for integers of 32 or 64 bits."""
    widths = source.dtype.itemsize, target.dtype.itemsize
    argument = _IntegerCopy(source.address, *widths, source.count, shift, target.address)
    return Launch(
        variant_for("passes", dtype), "copy_integers", _blocks(source.count, _THREADS), _THREADS, argument
    )


def list_members(dtype: DType, batches: Sequence[Matrix], lists: Integers) -> Launch:
    """Returns the launch that writes the addresses of the members of one or two batches, in that order."""
    argument = _Lists(batches[0], batches[-1], lists.count, lists.address)
    return Launch(
        variant_for("passes", dtype), "list_members", _blocks(lists.count, _THREADS), _THREADS, argument
    )


def norm_ranges(dtype: DType, a: Matrix, ranges: int, most_blocks: int | None) -> Launch:
    """Returns the launch whose blocks each write the least and the greatest 1-norm of their columns.

    With no `most_blocks`, each block takes one member of the batch.
    """
    # So many lanes share a column. In a matrix that lies by rows, a warp still reads whole sectors.
    lanes = min(1 << (a.rows // 8).bit_length(), 8 if a.by_rows else 32)
    columns, threads = a.members * a.columns, _THREADS
    if most_blocks:
        # A thread waits for each of its columns in turn, so a single row is spread over more blocks.
        entries = _ENTRIES_IN_BLOCK if a.rows > 1 else threads
        in_block = max(threads // lanes, entries // a.rows, _blocks(columns, most_blocks))
    else:
        in_block, threads = a.columns, min(32 * _blocks(a.columns * lanes, 32), _THREADS)
    argument = _Norms(a, lanes, in_block, ranges)
    return Launch(variant_for("passes", dtype), "norm_ranges", _blocks(columns, in_block), threads, argument)


def watch_diagonal(
    dtype: DType, a: Matrix, bounds: NormRange, b: Matrix, backup: Matrix, most_blocks: int
) -> Launch:
    """Returns the launch that does `norm_ranges` for a diagonal, and backs b up if that is out of bounds."""
    norms = norm_ranges(dtype, a.diagonal, 0, most_blocks)
    diagonal, lanes, in_block, ranges = norms.argument
    argument = _Watch(diagonal, lanes, in_block, struct.pack("2d", *bounds), b, backup, ranges)
    return Launch(norms.variant, "watch_diagonal", norms.blocks, _THREADS, argument)


def review_lu(
    dtype: DType, a: Matrix, pivots: Integers, from_0: Integers | None, infos: Integers, most_blocks: int
) -> Launch:
    """Returns the launch that does `Backend.start_lu_review`. Its letter holds the ranges, then `infos`."""
    norms = norm_ranges(dtype, a.diagonal, 0, most_blocks)
    diagonal, lanes, in_block, ranges = norms.argument
    integers = pivots.address, from_0.address if from_0 else 0, infos.address, infos.count
    argument = _Review(diagonal, lanes, in_block, *integers, ranges)
    return Launch(norms.variant, "review_lu", norms.blocks, _THREADS, argument)


def stand_ins(members: int) -> tuple[Matrix, Integers]:
    """Returns a matrix and integers that have no memory, for launches that are only compiled."""
    nowhere = cast(Backend, None)
    matrix = Matrix(nowhere, None, 0, 1, 1, 1, 1, members=members)
    return matrix, Integers(nowhere, None, 0, members, np.dtype(np.int32))


def recursion_samples(dtype: DType, card: Card, settings: Settings, *threads: int) -> Iterator[Launch]:
    """Yields a launch of each kernel that a recursion needs. Only LU's, which gives `threads`, has panels."""
    a, integers = stand_ins(1)
    yield substitute(dtype, bytes(16), a, a, lower=True, unit=False)
    if _is_tuned(card, settings):
        yield wavefront(dtype, bytes(16), a, a, lower=True, unit=False)
    for each in threads:
        yield from next(strips(dtype, card, each, a, 0, integers, integers, 0))[1:]
    if threads:
        yield from swaps(dtype, card, a, integers, 0, 1, False, 0)


def samples(card: Card, types: str = "Ddf") -> Iterator[Launch]:
    """Yields a launch of each kernel in each of these types, and of the panel kernel in its other shapes."""
    (a, integers), (batch, _) = stand_ins(1), stand_ins(2)
    for dtype in map(np.dtype, types):
        yield from recursion_samples(dtype, card, Settings(), PANEL_THREADS[0])
        yield copy(dtype, a, a, False)
        yield copy(dtype, batch, batch, False)
        yield clear_above(dtype, a)
        yield copy_integers(dtype, integers, integers, 0)
        yield list_members(dtype, [batch], integers)
        yield swap_in_members(dtype, batch, integers, False)
        yield norm_ranges(dtype, batch, 0, None)
        yield watch_diagonal(dtype, a, NormRange(0, 1), a, a, 1)
        yield review_lu(dtype, a, integers, None, integers, 1)
    yield from recursion_samples(np.dtype("D"), card, Settings(), PANEL_THREADS[-1])
    if "d" in types:
        yield from recursion_samples(np.dtype("d"), card, Settings(), PANEL_THREADS[1])
