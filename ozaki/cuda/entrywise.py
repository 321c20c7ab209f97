"""The decompositions' passes over a matrix on a GPU. cpu/entrywise.py says what each does.

The launches are described apart from being made, so that CI can check them with no GPU.
"""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ozaki.core.layout import DType
from ozaki.core.matrix import Matrix
from ozaki.core.sums import MOST_TERMS, Sum
from ozaki.cuda.launches import Launch
from ozaki.cuda.solver_launches import stand_ins, tiles, variant_for

if TYPE_CHECKING:
    from ozaki.cuda.backend import GpuBackend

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


def _combining(dtype: DType, target: Matrix, job: Sum, row_weights: int, column_weights: int) -> Launch:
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


def _summing(dtype: DType, a: Matrix, sums: int) -> Launch:
    """Returns the launch whose blocks each write a part of the sum of squares."""
    blocks = min(tiles(a), _MOST_PARTIAL_SUMS)
    return Launch(
        variant_for("entrywise", dtype), "sum_squares", blocks, _THREADS, _Squares(a, tiles(a), sums)
    )


def _factoring(dtype: DType, a: Matrix) -> Launch:
    """Returns the launch of the signed LU."""
    return Launch(variant_for("entrywise", dtype), "factor_signed", 1, _SIGNED_LU_THREADS, _Square(a))


def samples(dtype: DType) -> Iterator[Launch]:
    """Yields a launch of each kernel."""
    a, _ = stand_ins(1)
    yield _combining(dtype, a, Sum(()), 0, 0)
    yield _summing(dtype, a, 0)
    yield _factoring(dtype, a)


def _launch(a: Matrix, launch: Launch) -> None:
    """Launches a kernel on the stream of a matrix's backend."""
    cast("GpuBackend", a.backend).queue.launch(launch)


def combine(target: Matrix, job: Sum) -> None:
    backend, owners = target.backend, []

    def uploaded(weights: NDArray | None) -> int:
        if weights is None:
            return 0
        address, owner = backend.context.allocate(8 * weights.size)
        owners.append(owner)
        backend.context.upload(address, weights.astype(np.float64))
        return address

    _launch(
        target,
        _combining(backend.dtype, target, job, uploaded(job.row_weights), uploaded(job.column_weights)),
    )


def sum_squares(a: Matrix) -> float:
    sums, _owner = a.backend.context.allocate(8 * _MOST_PARTIAL_SUMS)
    launch = _summing(a.backend.dtype, a, sums)
    _launch(a, launch)
    return float(a.backend.context.download(sums, np.float64, (launch.blocks,)).sum())


def factor_signed(a: Matrix) -> None:
    _launch(a, _factoring(a.backend.dtype, a))
