"""The cutting of a product into blocks that fit the scratch memory. No cut changes a bit of the result."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ozaki.core.layout import Sizes
from ozaki.core.stack import MOST_AXES, Block, Shape, Triangle, Window, matrix_axes
from ozaki.schemes.scheme import CHUNK
from ozaki.schemes.strassen import PRODUCTS

# Planes are padded to a multiple of this many rows.
STRIP = 32
# Blocks start on multiples of this many rows and columns, and their sums are padded to such multiples.
GRANULE = 64
# The largest tile of an INT8 product has this side.
TILE = 256
# Storing a tile takes as long as multiplying this many columns of k.
TILE_OVERHEAD = 220
# cuBLAS writes its INT8 products to accumulators of this size.
ACCUMULATOR_BYTES = 4
# A tile may read this many bytes past the end of the last plane.
OVERREAD = TILE * CHUNK
# A block's sums, padded to whole tiles, take at most this many bytes, so that launches fit 32-bit grids.
MOST_SUM_BYTES = 2**36

# Times are counted in the bytes that a card could move meanwhile. Hopper does this many multiply-adds in the
# time of one byte.
MULTIPLY_ADDS_PER_BYTE = 250
# The launches of one block take the time of this many bytes.
LAUNCH_BYTES = 2e8
# Strassen's algorithm must save this share of the time to be worth its memory. That is from about
# m = n = k = 10,000 with 14 INT8 products, and from 8000 with 18 or more.
STRASSEN_GAIN = 0.05


def padded(size: int, multiple: int) -> int:
    """Returns `size` rounded up to a multiple of `multiple`."""
    return -(-size // multiple) * multiple


class Footprint(NamedTuple):
    """The scratch memory that a block needs for each of its entries, and the limits on its size.

    Attributes:
        left: The bytes of planes for each entry of the left factor.
        right: The bytes of planes for each entry of the right factor.
        out: The bytes of sums for each entry of the result.
        longest_k: The most columns of k that may be multiplied at once.
        limits: The most entries that a block may have of the left factor, the right one and the result.
            A factor's rows count with all of k.
        shared: Whether a block on the diagonal needs only the left planes, as in a rank-k update.
        may_strassen: Whether the stages can apply one level of Strassen's algorithm.
        accumulators: The further bytes for each entry of the result, where cuBLAS multiplies.
    """

    left: int
    right: int
    out: int
    longest_k: int = 2**62
    limits: tuple[float, float, float] = (math.inf, math.inf, math.inf)
    shared: bool = False
    may_strassen: bool = False
    accumulators: int = 0

    def plus(self, other: "Footprint") -> "Footprint":
        """Returns the footprint of a block that serves both uses at once, without sharing or Strassen."""
        left_limit, right_limit, out_limit = map(min, self.limits, other.limits)
        return Footprint(
            left=self.left + other.left,
            right=self.right + other.right,
            out=self.out + other.out,
            longest_k=min(self.longest_k, other.longest_k),
            limits=(left_limit, right_limit, out_limit),
            accumulators=self.accumulators + other.accumulators,
        )


class Tiling(NamedTuple):
    """A way to cut a product into blocks, given by the size of a full block.

    Attributes:
        shape: The sizes of the whole product.
        box: A block's extent along each batch axis.
        rows: A block's rows of the result.
        columns: A block's columns of the result.
        depth: How many columns of k are encoded and multiplied at once.
        strassen: Whether each block goes through one level of Strassen's algorithm.
    """

    shape: Shape
    box: Sizes
    rows: int
    columns: int
    depth: int
    strassen: bool = False

    @property
    def factor_counts(self) -> tuple[int, int]:
        """Returns how many matrices of the left factor a block has, and how many of the right."""
        left, right = (math.prod(map(min, self.box, batch)) for batch in self.shape.factor_batches)
        return left, right

    def buffers(self, footprint: Footprint) -> tuple[int, int, int]:
        """Returns the bytes of a block's left planes, right planes, and sums with any accumulators."""
        left_count, right_count = self.factor_counts
        if footprint.shared and self.rows == self.shape.m:
            right_count = 0  # Every block lies on the diagonal.
        entries = math.prod(self.box) * padded(self.rows, GRANULE) * padded(self.columns, GRANULE)
        return (
            planes_bytes(left_count * footprint.left, self.rows, self.depth, self.strassen),
            planes_bytes(right_count * footprint.right, self.columns, self.depth, self.strassen),
            entries * (footprint.out + footprint.accumulators),
        )

    def slowdown(self, footprint: Footprint) -> float:
        """Returns how many times as long the product takes when it is cut like this as when it is not."""

        def time(tiling: Tiling) -> float:
            # The matrices in a box share their first launches, which `_time_in_bytes` counts for each one.
            boxes = math.prod(
                -(-size // part) for size, part in zip(self.shape.batch, tiling.box, strict=True)
            )
            return (
                self.shape.count * (_time_in_bytes(tiling, footprint) - LAUNCH_BYTES) + boxes * LAUNCH_BYTES
            )

        return time(self) / time(uncut(self.shape))

    def blocks(self, triangle: Triangle | None = None) -> Iterator[Block]:
        """Yields each block once, with all of k. With a `triangle`, the blocks outside it are left out.

        The order snakes from side to side, so that neighbours share a window of one factor, which then need
        not be encoded again.
        """
        shape = self.shape
        left_batch, right_batch = shape.factor_batches
        all_k = range(shape.k)
        for batch_ranges in itertools.product(*map(pieces, shape.batch, self.box)):
            left = _matrices_in_box(left_batch, batch_ranges)
            right = _matrices_in_box(right_batch, batch_ranges)
            out = _matrices_in_box(shape.batch, batch_ranges)
            column_ranges = list(pieces(shape.n, self.columns))
            for rows in pieces(shape.m, self.rows):
                for columns in column_ranges:
                    lead = columns.start - rows.start
                    if not triangle or (lead >= 0 if triangle == "upper" else lead <= 0):
                        yield Block(
                            Window(*left, rows, all_k),
                            Window(*right, columns, all_k),
                            Window(*out, rows, columns),
                        )
                column_ranges.reverse()


def stored_shape(rows: int, depth: int, strassen: bool) -> tuple[int, int, int]:
    """Returns how a plane of rows × depth is stored: as how many matrices, of how many rows and columns.

    That is one padded matrix, or the seven half-size operands of Strassen's products.
    """
    if strassen:
        return PRODUCTS, padded(rows, 2 * TILE) // 2, padded(depth, 2 * CHUNK) // 2
    return 1, padded(rows, STRIP), padded(depth, CHUNK)


def planes_bytes(planes: int, rows: int, depth: int, strassen: bool = False) -> int:
    """Returns the size of a buffer for so many planes of rows × depth, with all its padding."""
    return planes * math.prod(stored_shape(rows, depth, strassen)) + OVERREAD if planes else 0


def pieces(size: int, step: int) -> Iterable[range]:
    """Returns consecutive ranges of length `step` that cover range(size). The last may be shorter."""
    return (range(start, min(start + step, size)) for start in range(0, size, step))


def _matrices_in_box(batch: Sizes, ranges: tuple[range, ...]) -> tuple[int, Sizes]:
    """Returns the number of the first matrix and the batch shape that a stack has in a box of the batch.

    `batch` is the stack's own batch shape, and `ranges` are the box's indices along each axis of the result.
    """
    first = 0
    for size, indices in zip(batch, ranges, strict=True):
        first = first * size + min(indices.start, size - 1)
    return first, tuple(map(min, batch, map(len, ranges)))


def row_windows(count: int, rows: int, columns: int, most_rows: int) -> Iterator[Window]:
    """Yields windows of whole rows that cover a stack of `count` matrices, at most `most_rows` at a time."""
    for matrices in pieces(count, max(most_rows // rows, 1)):
        for each in pieces(rows, most_rows):
            yield Window(matrices.start, (len(matrices),), each, range(columns))


def fits_axes(shape: Shape, box: Sizes) -> bool:
    """Returns whether a kernel has the axes to broadcast both factors over a sub-batch of sizes `box`."""
    return all(len(matrix_axes(tuple(map(min, box, x)), box)) <= MOST_AXES for x in shape.factor_batches)


def uncut(shape: Shape) -> Tiling:
    """Returns the tiling whose one block is the whole product."""
    return Tiling(shape, shape.batch, shape.m, shape.n, shape.k)


def smallest(shape: Shape) -> Tiling:
    """Returns the tiling with the smallest blocks, which needs the least memory."""
    one_matrix = (1,) * len(shape.batch)
    return Tiling(shape, one_matrix, min(shape.m, GRANULE), min(shape.n, GRANULE), min(shape.k, CHUNK))


def fitting(shape: Shape, footprint: Footprint, workspace_limit: int, square: bool) -> Tiling:
    """Returns the quickest tiling whose buffers fit in `workspace_limit` bytes, as the `smallest` one's must.

    If `square` is set, a block has as many columns as rows, which a triangle of the result needs.
    """
    plain = _with_least_traffic(shape, footprint, workspace_limit, square, strassen=False)
    assert plain
    if footprint.may_strassen:
        other = _with_least_traffic(shape, footprint, workspace_limit, square, strassen=True)
        if other and _time_in_bytes(other, footprint) < (1 - STRASSEN_GAIN) * _time_in_bytes(
            plain, footprint
        ):
            return other
    return plain


def _with_least_traffic(
    shape: Shape, footprint: Footprint, workspace_limit: int, square: bool, strassen: bool
) -> Tiling | None:
    """Returns the tiling that moves the fewest bytes among those that fit, or None if none fits."""

    def fits(tiling: Tiling) -> bool:
        left_count, right_count = tiling.factor_counts
        count, rows, columns = math.prod(tiling.box), tiling.rows, tiling.columns
        entries = left_count * rows * shape.k, right_count * columns * shape.k, count * rows * columns
        return (
            sum(tiling.buffers(footprint)) <= workspace_limit
            and all(each <= limit for each, limit in zip(entries, footprint.limits, strict=True))
            and count * padded(rows, TILE) * padded(columns, TILE) * footprint.out <= MOST_SUM_BYTES
            and fits_axes(shape, tiling.box)
        )

    # Strassen's kernel cannot add to earlier sums, so it takes all of k at once.
    depths = [shape.k] if strassen else _block_sizes(shape.k, CHUNK)
    depths = [depth for depth in depths if depth <= footprint.longest_k]
    if not depths:
        return None

    # Cutting only the batch is best, because then nothing is encoded twice within a product.
    for box in _boxes_by_size(shape.batch):
        whole_matrices = Tiling(shape, box, shape.m, shape.n, depths[0], strassen)
        if fits(whole_matrices):
            return whole_matrices

    # Otherwise each size of block is a candidate, with the greatest depth at which it fits.
    one_matrix = (1,) * len(shape.batch)
    candidates = []
    for rows in _block_sizes(shape.m, GRANULE):
        for columns in [rows] if square else _block_sizes(shape.n, GRANULE):
            if fits(Tiling(shape, one_matrix, rows, columns, depths[-1], strassen)):
                deepest_first = (Tiling(shape, one_matrix, rows, columns, each, strassen) for each in depths)
                candidates.append(next(filter(fits, deepest_first)))
    return min(candidates, key=lambda tiling: _traffic(tiling, footprint), default=None)


def _traffic(tiling: Tiling, footprint: Footprint) -> float:
    """Returns the bytes that one product of the batch moves, plus the time of its launches in bytes."""
    shape = tiling.shape
    down = -(-shape.m // tiling.rows)
    across = -(-shape.n // tiling.columns)
    deep = -(-shape.k // tiling.depth)
    # Encoding an entry reads its 8 bytes and writes its planes. A factor is encoded again for each block that
    # uses it, unless its planes are still in their buffer.
    growth = PRODUCTS / 4 if tiling.strassen else 1
    left = shape.m * shape.k * (8 + growth * footprint.left) * (across if deep > 1 else 1)
    right = shape.n * shape.k * (8 + growth * footprint.right) * (down if deep * across > 1 else 1)
    sums = shape.m * shape.n * footprint.out * 2 * deep
    launches = down * across * deep * LAUNCH_BYTES
    return left + right + sums + launches


def _time_in_bytes(tiling: Tiling, footprint: Footprint) -> float:
    """Returns the time of one product of the batch, as the bytes that the card could move meanwhile."""
    shape = tiling.shape
    tile_side = 2 * TILE if tiling.strassen else TILE
    down, across = (
        sum(-(-len(piece) // tile_side) for piece in pieces(size, step))
        for size, step in ((shape.m, tiling.rows), (shape.n, tiling.columns))
    )
    products, _, depth = stored_shape(tiling.rows, shape.k, tiling.strassen)
    multiply_adds = footprint.out * products * down * across * TILE**2 * (depth + TILE_OVERHEAD)
    return _traffic(tiling, footprint) + multiply_adds / MULTIPLY_ADDS_PER_BYTE


def _block_sizes(size: int, granule: int) -> list[int]:
    """Returns ever smaller block sizes that cut `size` about evenly, from the whole down to one granule."""
    sizes = [size]
    parts = 1
    while sizes[-1] > granule:
        parts = max(parts + 1, parts * 4 // 3)
        even = -(-size // parts)
        step = padded(even, TILE if even > 2 * TILE else granule)
        if step < sizes[-1]:
            sizes.append(step)
    return sizes


def _boxes_by_size(batch: Sizes) -> Iterator[Sizes]:
    """Yields ever smaller boxes of a batch, from all of it down to one matrix.

    A box has extent 1 on the axes before some axis and is whole on those after it, so that each factor's
    matrices in it are consecutive.
    """
    yield batch
    for axis, size in enumerate(batch):
        for extent in _block_sizes(size, 1)[1:]:
            yield (*(1,) * axis, extent, *batch[axis + 1 :])
