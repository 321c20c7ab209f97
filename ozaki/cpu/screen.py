"""The reference of the screen stage, whose kernel is in screen.cu. planning/screening.py says what it counts.

Its figures are estimates. They need not be bounds, because the screen never proves anything.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.stack import View, Window
from ozaki.core.steps import Sampling, Screen, Votes
from ozaki.cpu import panels
from ozaki.planning.screening import FILLS, OCCUPIED_STEPS, PAIRS, VOTE
from ozaki.schemes.scheme import CHUNK

# The sample follows a low-discrepancy sequence. These are its steps along the two sides of the result and
# along the batch, in units of 2^-32 of each.
_SEQUENCE_STEPS = 0xC13FA9A9, 0x91E10DA6, 0x9E3779B9


class Tally(NamedTuple):
    """What the votes say: whether emulation is hopeless, and whether the factors are graded along k."""

    hopeless: bool
    graded: bool


class _SampledRows(NamedTuple):
    """Four adjacent rows of a factor, with estimates of their statistics from the chunks that were read.

    Attributes:
        magnitudes: About the absolute value of each entry, as row × chunk × column.
        norm: Each row's 2-norm.
        weight: Each row's weight in the proof's inequality, over √k.
        mean: √k times the mean of each row's clipped magnitudes.
        deviation: √k times their standard deviation.
        span: About the least row range in which each row is not rounded.
        occupied: A row × chunk mask of the chunks that could not be skipped as blocks of zeros.
    """

    magnitudes: NDArray[np.float64]
    norm: NDArray[np.float64]
    weight: NDArray[np.float64]
    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    span: NDArray[np.float64]
    occupied: NDArray[np.bool_]


def screen(step: Screen, frame: Frame) -> None:
    """Estimates what a sample of entries would need, and stores the counts of each sort among them."""
    out = step.block.out
    votes = frame.records(step.votes, VOTE, (step.sampling.blocks,))
    left_matrices = panels.matrix_numbers(step.block.left, out)
    right_matrices = panels.matrix_numbers(step.block.right, out)
    k = len(step.block.left.columns)
    starts = np.arange(0, k, step.sampling.chunk_step * CHUNK)
    columns_read = int(np.minimum(k - starts, CHUNK).sum())
    for block in range(len(votes)):
        left_place, right_place, batch_place = ((block // 2 + 1) * each % 2**32 for each in _SEQUENCE_STEPS)
        # Every other block takes the mirror image of its neighbour's place, so transposing changes no vote.
        if block % 2:
            left_place, right_place = right_place, left_place
        matrix = (batch_place * len(left_matrices)) >> 32
        a = _read_parts(step.left, int(left_matrices[matrix]), left_place, starts, frame)
        b = _read_parts(step.right, int(right_matrices[matrix]), right_place, starts, frame)
        left, right = _estimate(a, columns_read), _estimate(b, columns_read)
        votes[block] = _vote(step.sampling, left, right, columns_read)


def tally(votes: Votes, frame: Frame) -> Tally:
    """Adds up the screen's counts, and returns whether the product is hopeless and whether it is graded."""
    if votes.words is None:
        return Tally(hopeless=False, graded=False)
    cast = frame.records(votes.words, VOTE, (votes.blocks,))
    graded, hard, stray, occupied = (int(cast[x].sum()) for x in ("graded", "hard", "stray", "occupied"))
    whole = OCCUPIED_STEPS * PAIRS * votes.blocks
    nearest_fill = sum(2 * occupied <= (more + less) * whole for more, less in itertools.pairwise(FILLS))
    expensive = min(int((cast["expensive"] >> 4 * fill & 15).sum()) for fill in (0, nearest_fill))
    is_graded = graded >= votes.least_graded
    is_repairable = hard <= votes.most_hard and stray <= votes.most_expensive
    is_hopeless = expensive > votes.most_expensive and not (is_graded or is_repairable)
    return Tally(is_hopeless, is_graded)


def _read_parts(
    view: View, matrix: int, place: int, starts: NDArray[np.int64], frame: Frame
) -> NDArray[np.float64]:
    """Returns the absolute real and imaginary parts of four adjacent rows, as part × row × chunk × column.

    The rows lie `place` / 2^32 of the way down their matrix, and the chunks begin at `starts`.
    """
    _, rows, k = view.window.shape
    first = ((place * rows) >> 32) // PAIRS * PAIRS
    window = Window(matrix, (1,), range(first, min(first + PAIRS, rows)), range(k))
    # At the end of a matrix, the last row is repeated and the last chunk is filled with zeros.
    values = panels.values(View(view.stack, window), frame)[0].take(range(PAIRS), axis=0, mode="clip")
    values = np.pad(values, ((0, 0), (0, CHUNK)))[:, starts[:, None] + np.arange(CHUNK)]
    return np.abs(np.array([values.real, values.imag], float))


def _estimate(parts: NDArray[np.float64], k: int) -> _SampledRows:
    """Returns the statistics of four rows, from the `k` columns of them that `_read_parts` gave."""
    magnitudes = parts.max(axis=0) + 0.4 * parts.min(axis=0)
    nonzeros = np.count_nonzero(magnitudes, axis=2, keepdims=True)
    clipped = np.fmin(magnitudes, 1.625 * magnitudes.sum(axis=2, keepdims=True) / np.maximum(nonzeros, 1))
    norm = np.sqrt((magnitudes * magnitudes).sum(axis=(1, 2)))
    weight = np.fmax(magnitudes.sum(axis=(1, 2)) / np.sqrt(k), norm / 2)
    mean = clipped.sum(axis=(1, 2)) / np.sqrt(k)
    deviation = np.sqrt(np.fmax((clipped * clipped).sum(axis=(1, 2)) - mean * mean, 0))

    # The row's longest significand, placed at its least exponent, bounds the bits after the binary point.
    bits = parts.view(np.int64)
    significands = np.bitwise_or.reduce(bits | 2**52, axis=(0, 2, 3))
    least_exponent = np.min(bits >> 52, axis=(0, 2, 3), where=(bits >> 32) > 0, initial=2047) - 1023
    fraction_bits = 53 - np.frexp(significands & -significands)[1] - least_exponent

    # A row's zeros count as blocks only if its neighbours have theirs in about the same chunks.
    own_chunks = nonzeros[..., 0] > 0
    shared_chunks = own_chunks.any(axis=0)
    is_scattered = shared_chunks.sum() > 1.5 * own_chunks.sum(axis=1, keepdims=True)
    span = np.ldexp(norm, fraction_bits)
    return _SampledRows(magnitudes, norm, weight, mean, deviation, span, shared_chunks | is_scattered)


def _vote(sampling: Sampling, a: _SampledRows, b: _SampledRows, k: int) -> tuple[int, ...]:
    """Returns the fields of the `VOTE` on the four entries a[i]·b[i]."""
    # The rows of a whole slab are taken to reach two chunks further than these.
    shared, chunks = (a.occupied & b.occupied).sum(axis=1), a.occupied.shape[1]
    occupied = (shared > 0) * (OCCUPIED_STEPS * np.minimum(shared + 2, chunks) // chunks)
    own_fills = (shared[:, None] + 2 <= np.multiply(FILLS[1:], chunks)).sum(axis=1)

    # These, and so `expensive`, are fill × entry.
    fills = np.maximum(np.arange(len(FILLS))[:, None], own_fills)
    moments_reach, magnitudes_reach, spans_reach = np.array(sampling.reaches).T[:, fills]
    terms = a.magnitudes * b.magnitudes
    error = a.norm * b.weight + b.norm * a.weight
    floor = terms.sum(axis=(1, 2))
    moments_floor = np.fmax(a.mean * b.mean - 1.1 * (a.deviation * b.deviation), 0)
    expensive = (
        np.isfinite(error)
        & (error > moments_reach * moments_floor)
        & (error > magnitudes_reach * floor)
        & (a.span * b.span > spans_reach)
    )
    needs_much = error > sampling.hard_from * floor
    # Terms are of similar size if their mean is above a quarter of their rms.
    has_even_terms = 16 * floor * floor > k * (terms * terms).sum(axis=(1, 2))
    graded, hard = (needs_much & has_even_terms).sum(), (needs_much | expensive[0]).sum()
    stray = hard if hard < PAIRS else 0
    return graded, hard, stray, occupied.sum(), expensive.sum(axis=1) @ 16 ** np.arange(len(FILLS))
