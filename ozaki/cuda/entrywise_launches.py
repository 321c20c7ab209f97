"""The launches of kernels/entrywise.cu: kernel, grid and argument. This needs no GPU, so CI checks them."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.core.layout import DType
from ozaki.core.matrix import Matrix
from ozaki.core.sums import MOST_TERMS, Sum
from ozaki.cuda.launches import Launch
from ozaki.cuda.solver_launches import stand_ins, tiles, variant_for

_THREADS = 256
_SIGNED_LU_THREADS = 1024
_MOST_PARTIAL_SUMS = 1024


class _Sum(NamedTuple):
    target: Matrix
    first: Matrix
    second: Matrix
    third: Matrix
    fourth: Matrix
    terms: int
    conjugates: int
    weights: bytes
    shift: bytes
    noise: bytes
    row_weights: int
    column_weights: int
    hermitian: int


class _Squares(NamedTuple):
    a: Matrix
    tiles: int
    sums: int


class _Square(NamedTuple):
    a: Matrix


def combine(dtype: DType, target: Matrix, job: Sum, row_weights: int, column_weights: int) -> Launch:
    """Returns the launch of a sum whose weights for rows and columns lie at these addresses, or 0."""
    weights, matrices = zip(*job.terms, *[(0, target)] * (MOST_TERMS - len(job.terms)), strict=True)
    conjugates = sum(matrix.conjugate << number for number, matrix in enumerate(matrices))
    numbers = struct.pack("4d", *weights), struct.pack("d", job.shift), struct.pack("d", job.noise)
    argument = _Sum._make(
        (target, *matrices, len(job.terms), conjugates, *numbers, row_weights, column_weights, job.hermitian)
    )
    return Launch(
        variant_for("entrywise", dtype), "combine", target.members * tiles(target), _THREADS, argument
    )


def sum_squares(dtype: DType, a: Matrix) -> Launch:
    """Returns the launch whose blocks each post a part of the sum of squares."""
    blocks = min(tiles(a), _MOST_PARTIAL_SUMS)
    return Launch(variant_for("entrywise", dtype), "sum_squares", blocks, _THREADS, _Squares(a, tiles(a), 0))


def factor_signed(dtype: DType, a: Matrix) -> Launch:
    """Returns the launch of the signed LU."""
    return Launch(variant_for("entrywise", dtype), "factor_signed", 1, _SIGNED_LU_THREADS, _Square(a))


def samples(dtype: DType) -> Iterator[Launch]:
    """Yields a launch of each kernel."""
    a, _ = stand_ins(1)
    yield combine(dtype, a, Sum(()), 0, 0)
    yield sum_squares(dtype, a)
    yield factor_signed(dtype, a)
