"""Balancing along k: column t of A times 2^d and row t of B times 2^−d leave every term of AB as it is."""

from __future__ import annotations

import numpy as np

from ozaki import pipeline
from ozaki.job import Factor, Job

WORTH_MEASURING = 12  # bits by which the largest entries of A and B miss each other along k
WORTH_KEEPING = 2  # bits by which the product of two typical rows' norms must shrink
_EMPTY = -(2**20)


def balance(job: Job) -> bool:
    """Replace the job's factors by balanced ones, measured, if that makes their norms smaller."""
    mark, factors = job.workspace.mark(), (job.left, job.right)
    balanced = shifted(job)
    if not balanced:
        return False
    pipeline.measure(job, balanced)
    gain = sum(_log_norm(job, old) - _log_norm(job, new) for old, new in zip(factors, balanced, strict=True))
    if gain < WORTH_KEEPING:
        job.workspace.release(mark)
        return False
    job.left, job.right = balanced
    return True


def shifted(job: Job) -> list[Factor]:
    """The balanced factors, not yet measured; none if their largest entries already meet along k."""
    if job.triangle:
        return []  # the factors are the same matrix
    workspace, factors = job.workspace, (job.left, job.right)
    with workspace.scope():
        columns = [Factor(factor.stack.transposed()) for factor in factors]
        pipeline.measure(job, columns, wait=False)
        left, right = (_tops(job, factor).reshape(-1, job.shape.k).max(axis=0) for factor in columns)
    used = (left > _EMPTY) & (right > _EMPTY)
    if not used.any() or left[used].max() + right[used].max() - (left + right)[used].max() < WORTH_MEASURING:
        return []

    if not used.all():
        # Where one side is all zeros, or hidden by an Inf or NaN, the other is brought to the usual level.
        usual = int(np.median((left + right)[used]))
        left, right = (
            np.where(left > _EMPTY, left, usual - right),
            np.where(right > _EMPTY, right, usual - left),
        )
    shifts = np.trunc((right - left) / 2).astype(np.int32)
    return [
        Factor(old.stack, shifts=workspace.upload(d))
        for old, d in zip(factors, (shifts, -shifts), strict=True)
    ]


def _tops(job: Job, factor: Factor) -> np.ndarray:
    rows = pipeline.rows_of(job, factor)
    return np.where(rows["norm"] > 0, rows["top"], _EMPTY)


def _log_norm(job: Job, factor: Factor) -> float:
    """The mean exponent of the rows' norms."""
    rows = pipeline.rows_of(job, factor)
    total = np.sum(rows["top"] + np.frexp(rows["norm"])[1], dtype=np.int64)  # empty rows add nothing
    return int(total) / max(int(np.count_nonzero(rows["norm"])), 1)
