"""Cutting a product into blocks that fit the scratch memory. No cut changes a bit of the result."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ozaki.core.layout import Sizes
from ozaki.core.stack import MOST_AXES, Block, Shape, Triangle, Window, matrix_axes
from ozaki.schemes.scheme import CHUNK
from ozaki.schemes.strassen import PRODUCTS

STRIP = 32  # planes are padded to this many rows
GRANULE = 64  # blocks start on multiples of this, and sums are padded to it
TILE = 256  # the side of the largest tile of an INT8 product
TILE_OVERHEAD = 220  # the columns of k that could be multiplied while a tile is stored
ACCUMULATOR_BYTES = 4
OVERREAD = TILE * CHUNK  # a tile may read this far past the last plane
MOST_ENTRIES = 2**36  # in one block, padding included; it keeps launches within 32-bit grids
MULTIPLY_ADDS_PER_BYTE = 250  # that Hopper does in the time it takes to move one
LAUNCH_BYTES = 2e8  # what a card could move in the time of a block's launches
STRASSEN_GAIN = 0.05  # the share of the time that Strassen must save to be worth its memory


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Footprint(NamedTuple):
    """What a block costs: bytes for each entry of its three matrices, and how many entries each may have."""

    left: int
    right: int
    out: int
    longest_k: int = 2**62
    limits: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    shared: bool = False  # whether a block on the diagonal needs the left planes only
    may_strassen: bool = False  # whether the stages can take a level of Strassen's algorithm
    accumulators: int = 0  # further bytes for each entry of the result, where cuBLAS multiplies

    def plus(self, other: "Footprint") -> "Footprint":
        a, b, c = map(min, self.limits, other.limits)
        sizes = self.left + other.left, self.right + other.right, self.out + other.out
        accumulators = self.accumulators + other.accumulators
        return Footprint(*sizes, min(self.longest_k, other.longest_k), (a, b, c), accumulators=accumulators)


class Tiling(NamedTuple):
    shape: Shape
    box: Sizes  # a block's extent along each batch axis
    rows: int
    columns: int
    depth: int
    strassen: bool = False  # whether each block goes through Strassen's algorithm

    def buffers(self, footprint: Footprint) -> tuple[int, int, int]:
        """Bytes of the left planes, the right planes, and the sums with any accumulators."""
        left, right = (math.prod(map(min, self.box, side)) for side in self.shape.factor_batches)
        if footprint.shared and self.rows == self.shape.m:
            right = 0
        entries = math.prod(self.box) * padded(self.rows, GRANULE) * padded(self.columns, GRANULE)
        return (
            planes_bytes(left * footprint.left, self.rows, self.depth, self.strassen),
            planes_bytes(right * footprint.right, self.columns, self.depth, self.strassen),
            entries * (footprint.out + footprint.accumulators),
        )

    def slowdown(self, footprint: Footprint) -> float:
        """How many times as long it takes as the uncut product."""
        whole = uncut(self.shape)
        launches = math.prod(-(-size // extent) for size, extent in zip(whole.box, self.box, strict=True))
        times = [self.shape.count * (_cost(each, footprint) - LAUNCH_BYTES) for each in (self, whole)]
        return (times[0] + launches * LAUNCH_BYTES) / (times[1] + LAUNCH_BYTES)

    def blocks(self, triangle: Triangle | None = None) -> Iterator[Block]:
        """Each block once, with all of k. Neighbours share a factor, which then need not be encoded again."""
        shape, k = self.shape, range(self.shape.k)
        for ranges in itertools.product(*map(pieces, shape.batch, self.box)):
            corner, box = tuple(each.start for each in ranges), tuple(map(len, ranges))
            left, right, out = (_matrices(each, corner, box) for each in (*shape.factor_batches, shape.batch))
            columns = list(pieces(shape.n, self.columns))
            for rows in pieces(shape.m, self.rows):
                for each in columns:
                    lead = each.start - rows.start
                    if not triangle or (lead >= 0 if triangle == "upper" else lead <= 0):
                        yield Block(Window(*left, rows, k), Window(*right, each, k), Window(*out, rows, each))
                columns.reverse()


def stored_shape(rows: int, depth: int, strassen: bool) -> tuple[int, int, int]:
    """How many matrices a plane is stored as, and their rows and columns."""
    if strassen:
        return PRODUCTS, padded(rows, 2 * TILE) // 2, padded(depth, 2 * CHUNK) // 2
    return 1, padded(rows, STRIP), padded(depth, CHUNK)


def planes_bytes(planes: int, rows: int, depth: int, strassen: bool = False) -> int:
    return planes and planes * math.prod(stored_shape(rows, depth, strassen)) + OVERREAD


def pieces(size: int, step: int) -> Iterable[range]:
    return (range(start, min(start + step, size)) for start in range(0, size, step))


def _matrices(batch: Sizes, corner: Sizes, box: Sizes) -> tuple[int, Sizes]:
    first = 0
    for size, index in zip(batch, corner, strict=True):
        first = first * size + min(index, size - 1)
    return first, tuple(map(min, batch, box))


def row_windows(count: int, rows: int, columns: int, most_rows: int) -> Iterator[Window]:
    """Windows of whole rows that cover a stack."""
    for matrices in pieces(count, max(most_rows // rows, 1)):
        for each in pieces(rows, most_rows):
            yield Window(matrices.start, (len(matrices),), each, range(columns))


def fits_axes(shape: Shape, box: Sizes) -> bool:
    """Whether a kernel can find each factor's matrix for each one of this box of the batch."""
    return all(len(matrix_axes(tuple(map(min, box, x)), box)) <= MOST_AXES for x in shape.factor_batches)


def uncut(shape: Shape) -> Tiling:
    return Tiling(shape, shape.batch, *shape[:3])


def smallest(shape: Shape) -> Tiling:
    rows, columns, depth = map(min, shape[:3], (GRANULE, GRANULE, CHUNK))
    return Tiling(shape, (1,) * len(shape.batch), rows, columns, depth)


def fitting(shape: Shape, footprint: Footprint, workspace_limit: int, square: bool) -> Tiling:
    """The quickest tiling within `room`, which must hold the `smallest` one."""
    plain = _leanest(shape, footprint, workspace_limit, square, strassen=False)
    assert plain
    other = footprint.may_strassen and _leanest(shape, footprint, workspace_limit, square, strassen=True)
    if other and _cost(other, footprint) < (1 - STRASSEN_GAIN) * _cost(plain, footprint):
        return other
    return plain


def _leanest(
    shape: Shape, footprint: Footprint, workspace_limit: int, square: bool, strassen: bool
) -> Tiling | None:
    def fits(tiling: Tiling) -> bool:
        left, right = (math.prod(map(min, tiling.box, side)) for side in shape.factor_batches)
        count, rows, columns = math.prod(tiling.box), tiling.rows, tiling.columns
        entries = left * rows * shape.k, right * columns * shape.k, count * rows * columns
        return (
            sum(tiling.buffers(footprint)) <= workspace_limit
            and all(each <= limit for each, limit in zip(entries, footprint.limits, strict=True))
            and count * padded(rows, TILE) * padded(columns, TILE) * footprint.out <= MOST_ENTRIES
            and fits_axes(shape, tiling.box)
        )

    # Strassen's kernel cannot add to earlier sums, so it takes all of k at once.
    depths = [k for k in ([shape.k] if strassen else _sizes(shape.k, CHUNK)) if k <= footprint.longest_k]
    if not depths:
        return None
    for box in _boxes_by_size(shape.batch):
        if fits(whole := Tiling(shape, box, shape.m, shape.n, depths[0], strassen)):
            return whole
    ones = (1,) * len(shape.batch)
    candidates = (
        next(filter(fits, (Tiling(shape, ones, rows, columns, depth, strassen) for depth in depths)), None)
        for rows in _sizes(shape.m, GRANULE)
        for columns in ([rows] if square else _sizes(shape.n, GRANULE))
        if fits(Tiling(shape, ones, rows, columns, depths[-1], strassen))
    )
    return min(filter(None, candidates), key=lambda tiling: _traffic(tiling, footprint), default=None)


def _traffic(tiling: Tiling, footprint: Footprint) -> float:
    """The bytes that one product of the batch moves."""
    shape, growth = tiling.shape, PRODUCTS / 4 if tiling.strassen else 1
    down, across, deep = (-(-size // step) for size, step in zip(shape[:3], tiling[2:5], strict=True))
    left = shape.m * shape.k * (8 + growth * footprint.left) * (across if deep > 1 else 1)
    right = shape.n * shape.k * (8 + growth * footprint.right) * (down if deep * across > 1 else 1)
    launches = down * across * deep * LAUNCH_BYTES
    return left + right + shape.m * shape.n * footprint.out * 2 * deep + launches


def _cost(tiling: Tiling, footprint: Footprint) -> float:
    """The traffic, and the multiplications as the bytes that could be moved meanwhile."""
    shape, span = tiling.shape, TILE * (1 + tiling.strassen)
    down, across = (
        sum(-(-len(piece) // span) for piece in pieces(size, step))
        for size, step in ((shape.m, tiling.rows), (shape.n, tiling.columns))
    )
    products, _, depth = stored_shape(tiling.rows, shape.k, tiling.strassen)
    multiply_adds = footprint.out * products * down * across * TILE**2 * (depth + TILE_OVERHEAD)
    return _traffic(tiling, footprint) + multiply_adds / MULTIPLY_ADDS_PER_BYTE


def _sizes(size: int, granule: int) -> list[int]:
    """Falling block sizes that cut `size` about evenly, down to one granule."""
    sizes, parts = [size], 1
    while sizes[-1] > granule:
        parts = max(parts + 1, parts * 4 // 3)
        even = -(-size // parts)
        step = padded(even, TILE if even > 2 * TILE else granule)
        if step < sizes[-1]:
            sizes.append(step)
    return sizes


def _boxes_by_size(batch: Sizes) -> Iterator[Sizes]:
    """Boxes that are cut along one axis only, so that each factor's matrices in them are consecutive."""
    yield batch
    for axis, size in enumerate(batch):
        for extent in _sizes(size, 1)[1:]:
            yield (*(1,) * axis, extent, *batch[axis + 1 :])
