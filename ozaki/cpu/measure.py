"""The reference of the measure stage, whose kernel is in measure.cu. planning/rows.py describes its output.

Magnitudes are truncated relative to the largest entry of their own chunk, and summed as integers. So the
result depends neither on the layout nor on the order of the sums.
"""

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.steps import Measure, MeasureInput, Support
from ozaki.cpu import panels, screen, selection
from ozaki.planning.rows import FIGURES, LEAST_RUN, LEAST_SHARE, ROW, RUNS, SLAB, RowRecords, Summary, spans
from ozaki.schemes.scheme import CHUNK

# These stand for the exponents of the highest and the lowest set bit of a zero.
NO_TOP = -(2**20)
NO_LOWEST = 2**20
# Each chunk is scaled so that its largest part lies in [2^10, 2^11).
MAGNITUDE_BITS = 10
# For the moments, magnitudes are clipped at so many eighths of the mean nonzero one in their chunk. That
# gives the best floor on normally distributed data.
CLIP_EIGHTHS = 13
# When the chunks of a row are merged, their sums and their sums of squares keep so many extra bits.
SUM_FRACTION = 18
SQUARE_FRACTION = 8
# The merged integers then count these fractions of 2^top, and of its square.
SUM_UNIT = 2.0 ** -(MAGNITUDE_BITS + SUM_FRACTION)
SQUARE_UNIT = 2.0 ** -(2 * MAGNITUDE_BITS + SQUARE_FRACTION)
# Each bound is widened by this share, which covers the floating-point roundings that follow.
MARGIN = 2.0**-10


def measure(step: Measure, frame: Frame) -> None:
    """Measures the step's panels unless the product is hopeless, and then runs its selector, if any."""
    if not screen.tally(step.votes, frame).hopeless:
        for side in step.sides:
            _measure_panel(side, frame)
    if step.selector:
        selection.select_precision(step.selector, frame)


def _measure_panel(side: MeasureInput, frame: Frame) -> None:
    """Writes a panel's row records and occupancies, and takes their maxima into the factor's summary."""
    panel = side.panel
    table, window = panel.rows, panel.view.window
    records = panels.records(table, window, frame)
    occupancies = panels.occupancies(table, window.matrices, frame)
    # A slab that begins before this panel keeps the bits that an earlier panel has set.
    occupancies[:, -(-table.first_row // SLAB) :] = 0
    bit_starts = np.arange(0, len(window.columns), CHUNK << table.shift)
    bit_values = 1 << np.arange(len(bit_starts), dtype=np.uint64)
    for strip, (matrices, rows) in panels.strips(window):
        parts = panels.parts(panel, strip, frame)
        row_numbers = table.first_row + np.arange(len(window.rows))[rows]
        records[matrices, rows] = _row_records(parts, panels.shifts(panel, frame), side.support, row_numbers)
        occupied = np.logical_or.reduceat(parts.any(axis=0), bit_starts, axis=-1)
        np.bitwise_or.at(occupancies[matrices].T, row_numbers // SLAB, (occupied @ bit_values).T)
    summary = frame.records(side.summary, float, (FIGURES,))
    np.maximum(0 if side.first else summary, _summary(records), out=summary)


def _row_records(
    parts: NDArray[np.float64],
    shifts: NDArray[np.int32] | int,
    support: Support,
    row_numbers: NDArray[np.int64],
) -> RowRecords:
    """Returns the record of each row in `parts`, which is part × matrix × row × column.

    It also sets to zero, in `parts`, each row that holds an Inf or NaN.
    """
    k = parts.shape[-1]
    nonfinite = ~np.isfinite(parts).all(axis=(0, -1))
    parts[:, nonfinite] = 0
    starts = np.arange(0, k, CHUNK)
    chunk_of = np.arange(k) // CHUNK

    def sum_by_chunk(values: NDArray[np.int64 | np.bool_]) -> NDArray[np.int64]:
        return np.add.reduceat(values, starts, axis=-1, dtype=np.int64)

    nonzero = parts != 0
    fractions, exponents = np.frexp(parts)
    mantissas = (fractions * 2.0**53).astype(np.int64)
    lowest = np.where(nonzero, exponents + shifts - 54 + np.frexp(mantissas & -mantissas)[1], NO_LOWEST)
    tops = np.where(nonzero, exponents + shifts - 1, NO_TOP).max(axis=0)
    chunk_tops = np.maximum.reduceat(tops, starts, axis=-1)

    magnitudes = _truncated_magnitudes(parts, MAGNITUDE_BITS - chunk_tops[..., chunk_of] + shifts)
    nonzeros = sum_by_chunk(nonzero.any(axis=0))
    sums = sum_by_chunk(magnitudes)
    # The upper bounds add back to each nonzero magnitude the most that truncation can have taken from it.
    loss = 1 if len(parts) == 1 else 3
    upper_sums = sums + loss * nonzeros
    upper_squares = sum_by_chunk(magnitudes**2) + loss * (2 * sums + loss * nonzeros)
    clipped = np.minimum(magnitudes, (CLIP_EIGHTHS * sums // np.maximum(8 * nonzeros, 1))[..., chunk_of])

    top = chunk_tops.max(axis=-1)
    gaps = (top[..., None] - chunk_tops).astype(np.int64)

    def in_row_units(chunk_sums: NDArray[np.int64], power: int, round_up: bool) -> NDArray[np.int64]:
        """Returns the chunks' sums (power 1) in SUM_UNIT, or those of squares (power 2) in SQUARE_UNIT."""
        widened = chunk_sums << (SUM_FRACTION if power == 1 else SQUARE_FRACTION)
        bits = np.minimum(power * gaps, 62)
        return (widened + ((1 << bits) - 1) if round_up else widened) >> bits

    clipped_sums = in_row_units(sum_by_chunk(clipped), power=1, round_up=False)
    clipped_squares = in_row_units(sum_by_chunk(clipped**2), power=2, round_up=True)
    if support.direction:
        mean, deviation = _moments_over_runs(clipped_sums, clipped_squares, k, support, row_numbers)
    else:
        mean = clipped_sums.sum(axis=-1) * SUM_UNIT / np.sqrt(k)
        deviation = np.sqrt(clipped_squares.sum(axis=-1) * SQUARE_UNIT * (1 + MARGIN) - mean * mean)
    norm = np.sqrt(in_row_units(upper_squares, power=2, round_up=True).sum(axis=-1) * SQUARE_UNIT)
    total = in_row_units(upper_sums, power=1, round_up=True).sum(axis=-1) * SUM_UNIT

    records = np.zeros(top.shape, ROW)
    records["top"] = top
    records["lowest"] = lowest.min(axis=(0, -1))
    records["norm"] = norm * (1 + MARGIN)
    records["total"] = total * (1 + MARGIN)
    records["mean"] = mean * (1 - MARGIN)
    records["deviation"] = deviation
    records[top == NO_TOP] = 0
    records["nonfinite"] = nonfinite
    return records


def _moments_over_runs(
    chunk_sums: NDArray[np.int64],
    chunk_squares: NDArray[np.int64],
    k: int,
    support: Support,
    row_numbers: NDArray[np.int64],
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns each row's `mean` and `deviation` in a product with a triangular factor, from its chunks' sums.

    Over a run of n columns, Σ|a||b| ≥ (Σa/√k)·(√k·Σb/n)·(1 − ra·rb), where r is deviation over mean. A row a
    of the triangular factor takes the first bracket over its own run as its mean. A row b of the other factor
    takes the least second bracket and the largest r over all runs.
    """
    chunks = chunk_sums.shape[-1]
    is_upper = support.direction > 0
    run_chunks = np.minimum(np.arange(1, RUNS + 1) * -(-chunks // RUNS), chunks)
    lengths = k - (chunks - run_chunks) * CHUNK if is_upper else np.minimum(run_chunks * CHUNK, k)
    least_length = max(k // LEAST_SHARE, min(k, LEAST_RUN))

    def sum_by_run(by_chunk: NDArray[np.int64]) -> NDArray[np.int64]:
        from_shared_end = by_chunk[..., ::-1] if is_upper else by_chunk
        # A sum of 0 is taken as 1, which makes r so large that the floor is negative.
        return np.maximum(from_shared_end.cumsum(axis=-1)[..., run_chunks - 1], 1)

    sums = sum_by_run(chunk_sums) * SUM_UNIT
    squares = sum_by_run(chunk_squares) * SQUARE_UNIT
    ratios = np.sqrt(lengths * squares * (1 + MARGIN) / (sums * sums) - 1)
    if support.own:
        row_lengths = k - row_numbers if is_upper else row_numbers + 1
        own_runs = np.searchsorted(lengths, np.maximum(row_lengths, least_length))
        rows = np.arange(len(own_runs))
        mean = sums[:, rows, own_runs] / np.sqrt(k)
        ratio = ratios[:, rows, own_runs]
    else:
        long_enough = lengths >= least_length
        mean = (sums * np.sqrt(k) / lengths)[..., long_enough].min(axis=-1)
        ratio = ratios[..., long_enough].max(axis=-1)
    return mean, mean * ratio


def _truncated_magnitudes(parts: NDArray[np.float64], exponent: NDArray[np.int32]) -> NDArray[np.int64]:
    """Returns each entry's absolute value times 2^exponent, truncated to an integer.

    If its scaled parts are below 2048, a real entry loses less than 1, and a complex one less than 3.
    """
    floors = np.minimum(np.ldexp(np.abs(parts), exponent), 2047).astype(np.int64)
    return floors[0] if len(floors) == 1 else np.sqrt(floors[0] ** 2 + floors[1] ** 2).astype(np.int64)


def _summary(records: RowRecords) -> Summary:
    """Returns the largest value of each of the summary's figures over these rows."""
    rows = records[records["norm"] > 0]
    norm, total, mean, deviation = (rows[x].astype(float) for x in ("norm", "total", "mean", "deviation"))

    def largest(values: NDArray[np.number]) -> float:
        return float(values.max(initial=0))

    return Summary(
        nonfinite=largest(records["nonfinite"]),
        width=largest(rows["top"] - rows["lowest"] + 1),
        span=largest(spans(rows)),
        norm=largest(norm),
        inverse_norm=largest(1 / norm),
        inverse_total=largest(1 / total),
        inverse_mean=largest(1 / mean),
        total_per_norm=largest(total / norm),
        norm_per_mean=largest(norm / mean),
        total_per_mean=largest(total / mean),
        deviation_per_mean=largest(deviation / mean),
    )
