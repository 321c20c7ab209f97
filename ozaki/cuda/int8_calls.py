"""The calls of cuBLAS's INT8 product that carry out a `Multiply` step. This needs no GPU, so CI checks them.

The planes are plain matrices. The products of one plane of sums add up in 32-bit accumulators, which lie
after the sums, and multiply_cublas.cu then reduces them.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.core.job import Planes
from ozaki.core.stack import Address, Block, Triangle, Window
from ozaki.core.steps import Multiply
from ozaki.planning.tiling import ACCUMULATOR_BYTES, GRANULE, STRIP, TILE, padded, pieces, stored_shape
from ozaki.schemes.scheme import CHUNK

# A triangle is covered by about so many strips of rows, but each has at least so many rows.
STRIPS, LEAST_STRIP = 8, 1024


class Int8Matrix(NamedTuple):
    """A batch of row-major matrices. Rows are `pitch` entries apart, and matrices `stride` entries."""

    at: Address
    pitch: int
    stride: int


class Gemm(NamedTuple):
    """One call, which computes out = left · rightᵀ for so many `matrices`, plus the old out if it `adds`."""

    left: Int8Matrix
    right: Int8Matrix
    out: Int8Matrix
    sizes: tuple[int, int, int]  # These are m, n and k.
    matrices: int
    adds: bool


class _Offsets(NamedTuple):
    """A distance, counted in matrices, in each of a block's three windows."""

    left: int
    right: int
    out: int

    def plus(self, steps: int, strides: "_Offsets") -> "_Offsets":
        return _Offsets._make(own + steps * stride for own, stride in zip(self, strides, strict=True))


class _BatchAxis(NamedTuple):
    """A run of `size` products whose matrices are evenly spaced."""

    size: int
    strides: _Offsets


def accumulators(step: Multiply) -> Address:
    """Returns the address of the step's 32-bit accumulators, which lie after its sums."""
    count, rows, columns = step.block.out.shape
    entries = count * padded(rows, GRANULE) * padded(columns, GRANULE)
    return step.sums.plus(entries * step.scheme.planes * step.scheme.sum_bytes)


def by_plane(step: Multiply) -> Iterator[list[Gemm]]:
    """Yields, for each plane of the step's sums in turn, the calls that leave it in the accumulators."""
    scheme, block = step.scheme, step.block
    height = padded(len(block.out.rows), GRANULE)
    pitch = padded(len(block.out.columns), GRANULE)
    k = padded(len(block.left.columns), CHUNK)
    batch, firsts = _strided_batches(block)
    strides = batch.strides
    start = accumulators(step)

    def gemms(digits: tuple[int, int], forms: tuple[int, int], adds: bool) -> Iterator[Gemm]:
        """Yields the calls that multiply one plane of the left factor by one of the right."""
        left_digit, right_digit = digits
        left_form, right_form = forms
        for first, (rows, columns) in itertools.product(firsts, _strips(block.out, step.triangle)):
            a = _operand(step.left, block.left, left_digit, left_form, first.left, strides.left, rows.start)
            b = _operand(
                step.right, block.right, right_digit, right_form, first.right, strides.right, columns.start
            )
            at = start.plus(ACCUMULATOR_BYTES * ((first.out * height + rows.start) * pitch + columns.start))
            c = Int8Matrix(at, pitch, strides.out * height * pitch)
            yield Gemm(a, b, c, (len(rows), len(columns), k), batch.size, adds)

    for diagonal, each in itertools.product(scheme.diagonals, scheme.sums):
        calls: list[Gemm] = []
        for number, (digits, forms) in enumerate(itertools.product(scheme.digit_pairs(diagonal), each.pairs)):
            calls += gemms(digits, forms, adds=number > 0)
        yield calls


def _operand(
    planes: Planes, window: Window, digit: int, form: int, matrix: int, stride: int, row: int
) -> Int8Matrix:
    """Returns a window's plane for one digit and form, from this row on, in every `stride`-th matrix.

    `matrix` and `row` count from the window's corner.
    """
    stored, encoding = planes.window, planes.encoding
    _, rows, pitch = stored_shape(len(stored.rows), len(stored.columns), False)
    plane = (window.first - stored.first + matrix) * encoding.planes + digit * encoding.forms + form
    row += plane * rows + window.rows.start - stored.rows.start
    at = planes.at.plus(row * pitch + window.columns.start - stored.columns.start)
    return Int8Matrix(at, pitch, stride * encoding.planes * rows * pitch)


def _strips(out: Window, triangle: Triangle | None) -> list[tuple[range, range]]:
    """Returns the rows and columns of rectangles that cover a window or its triangle, with padding."""
    m = padded(len(out.rows), STRIP)
    n = padded(len(out.columns), STRIP)
    if not triangle:
        return [(range(m), range(n))]
    strips = pieces(m, max(padded(m // STRIPS, TILE), LEAST_STRIP))
    return [(rows, range(rows.start, n) if triangle == "upper" else range(rows.stop)) for rows in strips]


def _strided_batches(block: Block) -> tuple[_BatchAxis, list[_Offsets]]:
    """Splits a block's batch into runs of evenly spaced matrices, each of which one call can take.

    Returns the longest axis of the batch, along which every run goes, and where each run starts.
    """
    sizes = zip(block.left.batch_shape, block.right.batch_shape, block.out.batch_shape, strict=True)
    fastest_first = [(left, right, out) for left, right, out in reversed(list(sizes)) if out > 1]

    def varying_factors(axis_sizes: tuple[int, int, int]) -> tuple[bool, bool]:
        left, right, _ = axis_sizes
        return left > 1, right > 1

    # Adjacent axes merge into one if the same factors vary along them.
    axes = [_BatchAxis(1, _Offsets(0, 0, 1))]
    left_count = right_count = out_count = 1
    for (left_varies, right_varies), alike in itertools.groupby(fastest_first, varying_factors):
        size = math.prod(out for _, _, out in alike)
        strides = _Offsets(left_count if left_varies else 0, right_count if right_varies else 0, out_count)
        axes.append(_BatchAxis(size, strides))
        left_count *= size if left_varies else 1
        right_count *= size if right_varies else 1
        out_count *= size

    *others, longest = sorted(axes)
    firsts = [_Offsets(0, 0, 0)]
    for axis in others:
        firsts = [first.plus(index, axis.strides) for first in firsts for index in range(axis.size)]
    return longest, firsts
