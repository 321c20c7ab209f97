"""The reference of the SelectPrecision step, whose kernel is in selection.cuh."""

import math

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.steps import HOPELESS, MeasuredSide, SelectPrecision
from ozaki.cpu import panels, screen
from ozaki.planning.rows import FIGURES, ROW, Summary
from ozaki.planning.selection import first_level

# The spread is estimated from so many rows of each factor, and the fill from so many slabs.
SAMPLED_ROWS = 256
SAMPLED_SLABS = 16


def select_precision(step: SelectPrecision, frame: Frame) -> None:
    """Stores the first level that the summaries prove, and leaves what the host needs to plan further.

    `frame.selection` then returns the numbers that `planning.selection.Selection.of` reads, or just HOPELESS.
    """
    stored_level = frame.records(step.selection, np.int64, ())
    votes = screen.tally(step.votes, frame)
    if votes.hopeless:
        stored_level[...] = HOPELESS
        frame.selection = lambda: (HOPELESS,)
        return
    left, right = (Summary._make(frame.records(x.summary, float, (FIGURES,)).tolist()) for x in step.sides)
    level, used = first_level(step.ladder, left, right)
    stored_level[...] = level
    spreads = (_spread(side, frame) for side in step.sides)
    words = level, used, *left, *right, _fill(step, frame), *spreads, votes.graded
    frame.selection = lambda: words


def _evenly_spaced(size: int, count: int) -> NDArray[np.int64]:
    """Returns `count` indices that are spread evenly over range(size), and repeat if that is shorter."""
    return (2 * np.arange(count) + 1) * size // (2 * count)


def _fill(step: SelectPrecision, frame: Frame) -> float:
    """Returns about the share of the product's blocks in which neither factor is all zero."""
    slabs = (panels.occupancies(side.rows, side.matrices, frame).ravel() for side in step.sides)
    left, right = (each[_evenly_spaced(len(each), SAMPLED_SLABS)] for each in slabs)
    shared_bits = int(np.bitwise_count(left[:, None] & right).sum())
    return shared_bits / (SAMPLED_SLABS**2 * step.occupancy_bits)


def _spread(side: MeasuredSide, frame: Frame) -> float:
    """Returns the rms of deviation over mean for a sample of a factor's rows, with each ratio capped at 4.

    For scale, a row in which one entry in n is nonzero, all of one size, has the ratio √(n − 1).
    """
    records = frame.records(side.rows.first, ROW, (side.matrices * side.rows.pitch,))
    rows = records[_evenly_spaced(len(records), SAMPLED_ROWS)]
    rows = rows[rows["mean"] > 0]
    # The ratios are summed as whole 64ths, so that the order of the sum does not matter.
    ratios = (np.minimum(rows["deviation"] / rows["mean"], 4) * 64).astype(np.int64)
    return math.sqrt(int(ratios @ ratios) / max(len(rows), 1)) / 64
