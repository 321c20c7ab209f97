"""Measure: each row's statistics, their maxima, and where the zeros are. Kernel: measure.cu.

Magnitudes are quantised against the largest entry of their own chunk and summed as integers, so the
result does not depend on layout or on the order of the sums.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.steps import Measure, Support
from ozaki.cpu import panels, screen, selection
from ozaki.planning.rows import FIGURES, LEAST_RUN, LEAST_SHARE, ROW, RUNS, SLAB, spans
from ozaki.schemes.scheme import CHUNK

NO_TOP, NO_LOWEST = -(2**20), 2**20
MAGNITUDE_BITS = 10  # a chunk's largest part lands in [2^10, 2^11)
CLIP_EIGHTHS = 13  # of the chunk's mean nonzero magnitude: the moments bound is best there on normal data
SUM_FRACTION, SQUARE_FRACTION = 18, 8  # extra bits kept when chunks are merged
SUM_UNIT, SQUARE_UNIT = (
    2.0 ** -(MAGNITUDE_BITS + SUM_FRACTION),
    2.0 ** -(2 * MAGNITUDE_BITS + SQUARE_FRACTION),
)
MARGIN = 2.0**-10  # covers every floating-point rounding of the proof


def measure(step: Measure, frame: Frame) -> None:
    for panel, _, at, first, support in () if screen.tally(step.votes, frame)[0] else step.sides:
        table, window = panel.rows, panel.view.window
        rows, slabs = panels.records(table, window, frame), panels.occupancies(table, window.shape[0], frame)
        slabs[:, -(-table.first_row // SLAB) :] = 0
        starts = np.arange(0, len(window.columns), CHUNK << table.shift)
        for strip, place in panels.strips(window):
            parts, numbers = (
                panels.parts(panel, strip, frame),
                table.first_row + np.arange(len(window.rows))[place[1]],
            )
            rows[place] = _rows(parts, panels.shifts(panel, frame), support, numbers)
            occupied = np.logical_or.reduceat(parts.any(axis=0), starts, axis=-1)
            np.bitwise_or.at(
                slabs[place[0]].T, numbers // SLAB, (occupied @ (1 << np.arange(len(starts), dtype="u8"))).T
            )
        summary = frame.records(at, float, (FIGURES,))
        np.maximum(0 if first else summary, _summary(rows), out=summary)
    if step.selector:
        selection.select_precision(step.selector, frame)


def _rows(
    parts: NDArray[np.float64], shifts: NDArray[np.int32] | int, support: Support, numbers: NDArray[Any]
) -> NDArray[Any]:
    """Of the rows with these numbers. It clears the parts of rows that are not finite."""
    columns, shortfall = parts.shape[-1], 1 if len(parts) == 1 else 3
    nonfinite = ~np.isfinite(parts).all(axis=(0, -1))
    parts[:, nonfinite] = 0
    starts = np.arange(0, columns, CHUNK)
    chunk_of = np.arange(columns) // CHUNK

    def by_chunk(values: NDArray[Any]) -> NDArray[np.int64]:
        return np.add.reduceat(values, starts, axis=-1, dtype=np.int64)

    nonzero = parts != 0
    fractions, exponents = np.frexp(parts)
    mantissas = (fractions * 2.0**53).astype(np.int64)
    lowest = np.where(nonzero, exponents + shifts - 54 + np.frexp(mantissas & -mantissas)[1], NO_LOWEST)
    tops = np.maximum.reduceat(np.where(nonzero, exponents + shifts - 1, NO_TOP).max(axis=0), starts, axis=-1)

    magnitudes = _magnitudes(parts, MAGNITUDE_BITS - tops[..., chunk_of] + shifts)
    nonzeros, sums = by_chunk(nonzero.any(axis=0)), by_chunk(magnitudes)
    squares = by_chunk(magnitudes**2) + shortfall * (2 * sums + shortfall * nonzeros)
    clipped = np.minimum(magnitudes, (CLIP_EIGHTHS * sums // np.maximum(8 * nonzeros, 1))[..., chunk_of])

    top = tops.max(axis=-1)
    gaps = (top[..., None] - tops).astype(np.int64)

    def shifted(chunk_sums: NDArray[np.int64], power: int, upwards: bool) -> NDArray[np.int64]:
        fraction, bits = SUM_FRACTION if power == 1 else SQUARE_FRACTION, np.minimum(power * gaps, 62)
        return ((chunk_sums << fraction) + upwards * ((1 << bits) - 1)) >> bits

    moments = shifted(by_chunk(clipped), 1, False), shifted(by_chunk(clipped**2), 2, True)
    if support.direction:
        mean, deviation = _over_runs(moments, columns, support, numbers)
    else:
        mean = moments[0].sum(axis=-1) * SUM_UNIT / np.sqrt(columns)
        deviation = np.sqrt(moments[1].sum(axis=-1) * SQUARE_UNIT * (1 + MARGIN) - mean * mean)
    rows = np.zeros(top.shape, ROW)
    rows["top"], rows["lowest"] = top, lowest.min(axis=(0, -1))
    rows["norm"] = np.sqrt(shifted(squares, 2, True).sum(axis=-1) * SQUARE_UNIT) * (1 + MARGIN)
    rows["total"] = shifted(sums + shortfall * nonzeros, 1, True).sum(axis=-1) * SUM_UNIT * (1 + MARGIN)
    rows["mean"], rows["deviation"] = mean * (1 - MARGIN), deviation
    rows[top == NO_TOP] = 0
    rows["nonfinite"] = nonfinite
    return rows


def _over_runs(moments: tuple[Any, Any], k: int, support: Support, numbers: NDArray[Any]) -> tuple[Any, Any]:
    """The mean and deviation of each row, from its chunks' sums and sums of squares.

    Over a run of n columns, Σ|a||b| ≥ (Σa/√k)·(√k·Σb/n)·(1 − ra·rb), where r is deviation over mean.
    """
    count, is_upper = moments[0].shape[-1], support.direction > 0
    chunks = np.minimum(np.arange(1, RUNS + 1) * -(-count // RUNS), count)
    lengths = k - (count - chunks) * CHUNK if is_upper else np.minimum(chunks * CHUNK, k)
    # A sum of 0 is taken as 1, which makes r so large that the floor is negative.
    sums, squares = (
        np.maximum(x[..., :: -support.direction].cumsum(axis=-1)[..., chunks - 1], 1) for x in moments
    )
    sums, least = sums * SUM_UNIT, max(k // LEAST_SHARE, min(k, LEAST_RUN))
    ratios = np.sqrt(lengths * (squares * SQUARE_UNIT) * (1 + MARGIN) / (sums * sums) - 1)
    if support.own:
        own = np.searchsorted(lengths, np.maximum(k - numbers if is_upper else numbers + 1, least))
        mean, ratio = (x[:, np.arange(len(own)), own] for x in (sums / np.sqrt(k), ratios))
    else:
        counted = lengths >= least
        mean, ratio = (
            (sums * np.sqrt(k) / lengths)[..., counted].min(axis=-1),
            ratios[..., counted].max(axis=-1),
        )
    return mean, mean * ratio


def _magnitudes(parts: NDArray[np.float64], exponent: NDArray[Any]) -> NDArray[np.int64]:
    """Each modulus times 2^exponent, short by less than 1 (real) or 3 (complex) while below 2048."""
    floors = np.minimum(np.ldexp(np.abs(parts), exponent), 2047).astype(np.int64)
    return floors[0] if len(floors) == 1 else np.sqrt(floors[0] ** 2 + floors[1] ** 2).astype(np.int64)


def _summary(rows: NDArray[Any]) -> list[float]:
    some = rows[rows["norm"] > 0]
    norm, total, mean, deviation = (some[x].astype(float) for x in ("norm", "total", "mean", "deviation"))
    sizes = rows["nonfinite"], some["top"] - some["lowest"] + 1, spans(some), norm
    ratios = 1 / norm, 1 / total, 1 / mean, total / norm, norm / mean, total / mean, deviation / mean
    return [figure.max(initial=0) for figure in (*sizes, *ratios)]
