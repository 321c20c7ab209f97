"""Screen: estimate what a sample of entries would need, and vote on each. Kernel: screen.cu."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.stack import View, Window
from ozaki.core.steps import Sampling, Screen, Votes
from ozaki.cpu import panels
from ozaki.planning.screening import FILLS, PAIRS
from ozaki.schemes.scheme import CHUNK

_SCATTER = 0xC13FA9A9, 0x91E10DA6, 0x9E3779B9  # the steps of a low-discrepancy sequence, in 2^-32


class _Sampled(NamedTuple):
    """Four rows of a factor."""

    magnitudes: NDArray[np.float64]  # row × chunk × column
    fraction_bits: NDArray[Any]  # no fewer than any entry has after the binary point


def screen(step: Screen, frame: Frame) -> None:
    out, votes = step.block.out, frame.records(step.votes, np.uint8, (step.sampling.blocks, 4))
    matrices = [panels.spread(np.arange(side.shape[0]), side, out) for side in step.block[:2]]
    k = len(step.block.left.columns)
    starts = np.arange(0, k, step.sampling.chunk_step * CHUNK)
    for block in range(len(votes)):
        first, second, third = ((block // 2 + 1) * each % 2**32 for each in _SCATTER)
        places, matrix = (second, first) if block % 2 else (first, second), third * out.shape[0] >> 32
        a, b = (
            _sampled(view, int(numbers[matrix]), place, starts, frame)
            for view, numbers, place in zip(step[:2], matrices, places, strict=True)
        )
        counts = np.sum(_vote(step.sampling, a, b, int(np.minimum(k - starts, CHUNK).sum())), axis=1)
        votes[block] = *counts, counts[-1] % PAIRS


def tally(votes: Votes, frame: Frame) -> tuple[bool, bool]:
    """Whether the product is hopeless, and whether it is graded along k."""
    if votes.words is None:
        return False, False
    expensive, graded, hard, stray = (
        frame.records(votes.words, np.uint8, (votes.blocks, 4)).sum(axis=0).tolist()
    )
    is_graded, is_patchy = (
        graded >= votes.least_graded,
        hard <= votes.most_hard and stray <= votes.most_expensive,
    )
    return expensive > votes.most_expensive and not (is_graded or is_patchy), is_graded


def _sampled(view: View, matrix: int, place: int, starts: NDArray[Any], frame: Frame) -> _Sampled:
    _, rows, k = view.window.shape
    first = (place * rows >> 32) // PAIRS * PAIRS
    window = Window(matrix, (1,), range(first, min(first + PAIRS, rows)), range(k))
    values = panels.values(View(view.stack, window), frame)[0].take(range(PAIRS), axis=0, mode="clip")
    values = np.pad(values, ((0, 0), (0, CHUNK)))[:, starts[:, None] + np.arange(CHUNK)]
    parts = np.abs(np.array([values.real, values.imag], float))
    bits = parts.view(np.int64)
    used = np.bitwise_or.reduce(bits | 2**52, axis=(0, 2, 3))
    least = np.min(bits >> 52, axis=(0, 2, 3), where=bits >> 32 > 0, initial=2047) - 1023
    return _Sampled(parts.max(axis=0) + 0.4 * parts.min(axis=0), 53 - np.frexp(used & -used)[1] - least)


def _vote(sampling: Sampling, a: _Sampled, b: _Sampled, k: int) -> tuple[NDArray[np.bool_], ...]:
    def figures(x: NDArray[np.float64]) -> tuple[NDArray[Any], ...]:
        nonzeros = np.count_nonzero(x, axis=2, keepdims=True)
        clipped = np.fmin(x, 1.625 * x.sum(axis=2, keepdims=True) / np.maximum(nonzeros, 1))
        norm, mean = np.sqrt((x * x).sum(axis=(1, 2))), clipped.sum(axis=(1, 2)) / np.sqrt(k)
        deviation = np.sqrt(np.fmax((clipped * clipped).sum(axis=(1, 2)) - mean * mean, 0))
        # Zeros count as blocks only where a row's neighbours have theirs in the same chunks.
        own = nonzeros[..., 0] > 0
        chunks = own.any(axis=0) | (own.any(axis=0).sum() > 1.5 * own.sum(axis=1, keepdims=True))
        return norm, np.fmax(x.sum(axis=(1, 2)) / np.sqrt(k), norm / 2), mean, deviation, chunks

    norm, weight, mean, deviation, chunks = zip(figures(a.magnitudes), figures(b.magnitudes), strict=True)
    fill = ((chunks[0] & chunks[1]).sum(axis=1) + 2) / chunks[0].shape[1]
    moments, magnitudes, spans = np.array(sampling.reaches)[(fill[:, None] <= FILLS[1:]).sum(axis=1)].T
    terms = a.magnitudes * b.magnitudes
    error, floor = norm[0] * weight[1] + norm[1] * weight[0], terms.sum(axis=(1, 2))
    expensive = error > moments * np.fmax(mean[0] * mean[1] - 1.1 * (deviation[0] * deviation[1]), 0)
    expensive &= np.isfinite(error)
    expensive &= (error > magnitudes * floor) & (
        np.ldexp(norm[0], a.fraction_bits) * np.ldexp(norm[1], b.fraction_bits) > spans
    )
    even = 16 * floor * floor > k * (terms * terms).sum(axis=(1, 2))
    hard = error > sampling.hard_from * floor
    return expensive, hard & even, hard | expensive
