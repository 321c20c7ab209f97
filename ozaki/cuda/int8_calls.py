"""A Multiply step as calls of cuBLAS's INT8 product. This needs no GPU, so CI checks them.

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

STRIPS, LEAST_STRIP = 8, 1024  # of rows, by which a triangle is covered


class Int8Matrix(NamedTuple):
    """Row-major matrices. The pitch and the stride count entries."""

    at: Address
    pitch: int
    stride: int


class Gemm(NamedTuple):
    """out = left · rightᵀ, plus out if it `adds`, for so many matrices."""

    left: Int8Matrix
    right: Int8Matrix
    out: Int8Matrix
    sizes: tuple[int, int, int]  # m, n, k
    matrices: int
    adds: bool


def accumulators(step: Multiply) -> Address:
    count, rows, columns = step.block.out.shape
    entries = count * padded(rows, GRANULE) * padded(columns, GRANULE)
    return step.sums.plus(entries * step.scheme.planes * step.scheme.sum_bytes)


def by_plane(step: Multiply) -> Iterator[list[Gemm]]:
    scheme, (left, right, out) = step.scheme, step.block
    height, pitch = (padded(size, GRANULE) for size in out.shape[1:])
    (count, *strides), firsts = _runs(step.block)
    k, start = padded(len(left.columns), CHUNK), accumulators(step)

    def gemms(number: int, digits: tuple[int, int], forms: tuple[int, int]) -> Iterator[Gemm]:
        for first, (rows, columns) in itertools.product(firsts, _strips(out, step.triangle)):
            a = _operand(step.left, left, digits[0], forms[0], first[0], strides[0], rows.start)
            b = _operand(step.right, right, digits[1], forms[1], first[1], strides[1], columns.start)
            at = start.plus(ACCUMULATOR_BYTES * ((first[2] * height + rows.start) * pitch + columns.start))
            c = Int8Matrix(at, pitch, strides[2] * height * pitch)
            yield Gemm(a, b, c, (len(rows), len(columns), k), count, number > 0)

    for diagonal, each in itertools.product(scheme.diagonals, scheme.sums):
        terms = itertools.product(scheme.digit_pairs(diagonal), each.pairs)
        yield [gemm for number, term in enumerate(terms) for gemm in gemms(number, *term)]


def _operand(
    planes: Planes, window: Window, digit: int, form: int, matrix: int, stride: int, row: int
) -> Int8Matrix:
    stored, encoding = planes.window, planes.encoding
    _, rows, pitch = stored_shape(len(stored.rows), len(stored.columns), False)
    plane = (window.first - stored.first + matrix) * encoding.planes + digit * encoding.forms + form
    row += plane * rows + window.rows.start - stored.rows.start
    at = planes.at.plus(row * pitch + window.columns.start - stored.columns.start)
    return Int8Matrix(at, pitch, stride * encoding.planes * rows * pitch)


def _strips(out: Window, triangle: Triangle | None) -> list[tuple[range, range]]:
    """The rows and columns of rectangles that cover what is wanted, with the padding of the planes."""
    m, n = (padded(size, STRIP) for size in out.shape[1:])
    if not triangle:
        return [(range(m), range(n))]
    strips = pieces(m, max(padded(m // STRIPS, TILE), LEAST_STRIP))
    return [(rows, range(rows.start, n) if triangle == "upper" else range(rows.stop)) for rows in strips]


def _runs(block: Block) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The batch as evenly spaced runs of matrices: their length and three strides, and where each starts."""
    axes: list[tuple[int, ...]] = [(1, 0, 0, 1)]
    counts = [1, 1, 1]
    fastest_first = [sizes for sizes in zip(*(x.batch_shape for x in block), strict=True) if sizes[2] > 1][
        ::-1
    ]
    for moves, alike in itertools.groupby(fastest_first, lambda sizes: [size > 1 for size in sizes]):
        size = math.prod(sizes[2] for sizes in alike)
        axes.append((size, *(count * move for count, move in zip(counts, moves, strict=True))))
        counts = [count * size**move for count, move in zip(counts, moves, strict=True)]
    *others, longest = sorted(axes)
    firsts: list[tuple[int, ...]] = [(0, 0, 0)]
    for size, *strides in others:
        firsts = [
            tuple(x + i * y for x, y in zip(first, strides, strict=True))
            for first in firsts
            for i in range(size)
        ]
    return longest, firsts
