"""The decompositions' passes over a matrix on the host. They are the references of kernels/entrywise.cu."""

import numpy as np
from numpy.typing import NDArray

from ozaki.core.matrix import Matrix
from ozaki.core.sums import Sum


@np.errstate(all="ignore")
def combine(target: Matrix, job: Sum) -> None:
    """Writes a weighted sum to the target. A term may be the target, or in a Hermitian sum its adjoint."""
    values = target.values
    total, batch = np.zeros(values.shape, np.result_type(values.dtype, float)), values.shape[:-2]
    weights: list[NDArray] = [np.array(float(weight)) for weight, _ in job.terms]
    if job.row_weights is not None:
        weights[0] = weights[0] + job.row_weights.reshape(*batch, -1, 1)
    if job.column_weights is not None:
        weights[0] = weights[0] + job.column_weights.reshape(*batch, 1, -1)
    for weight, (_, term) in zip(weights, job.terms, strict=True):
        total += weight * (term.values.conj() if term.conjugate else term.values)
    diagonal = np.arange(min(target.rows, target.columns))
    total[..., diagonal, diagonal] += job.shift
    if job.noise:
        total += job.noise * _noise(target.rows, target.columns)
    if job.hermitian:
        total = np.where(np.tri(target.rows, dtype=bool), total, total.mT.conj())
        total[..., diagonal, diagonal] = total[..., diagonal, diagonal].real
    values[...] = total


def _noise(rows: int, columns: int) -> NDArray[np.float64]:
    """Returns numbers in [−1, 1) that look random and depend only on their place, by SplitMix64's mixing."""
    row, column = np.arange(rows, dtype=np.uint64)[:, None], np.arange(columns, dtype=np.uint64)
    bits = ((row << 32 | column) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return (bits.view(np.int64) >> 32) / 2**31


@np.errstate(all="ignore")
def sum_squares(a: Matrix) -> float:
    """Returns the sum of the squared magnitudes of one matrix's entries."""
    return float(np.square(abs(a.values), dtype=float).sum())


def factor_signed(a: Matrix) -> None:
    """Factors a − S = L·U in place, without pivoting.

    Each entry of the diagonal S is the one of ±1 that moves its pivot away from zero.
    """
    values = a.values
    for step in range(a.rows):
        rest = slice(step + 1, None)
        values[step, step] += -1 if values[step, step].real < 0 else 1
        values[rest, step] /= values[step, step]
        values[rest, rest] -= np.outer(values[rest, step], values[step, rest])
