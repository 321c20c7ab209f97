"""SelectPrecision: the selection, and what the host needs to plan further. Kernel: selection.cuh."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.steps import HOPELESS, MeasuredSide, SelectPrecision
from ozaki.cpu import panels, screen
from ozaki.planning.rows import FIGURES, ROW, Summary
from ozaki.planning.selection import first_level

SAMPLED_ROWS, SAMPLED_SLABS = 256, 16  # of each factor


def select_precision(step: SelectPrecision, frame: Frame) -> None:
    (hopeless, graded), level = screen.tally(step.votes, frame), frame.records(step.selection, np.int64, ())
    if hopeless:
        level[...], frame.selection = HOPELESS, lambda: (HOPELESS,)
        return
    left, right = (Summary._make(frame.records(x.summary, float, (FIGURES,)).tolist()) for x in step.sides)
    level[...], used = first_level(step.ladder, left, right)
    slabs = [
        _spaced(panels.occupancies(x.rows, x.matrices, frame).ravel(), SAMPLED_SLABS) for x in step.sides
    ]
    fill = int(np.bitwise_count(slabs[0][:, None] & slabs[1]).sum()) / (
        SAMPLED_SLABS**2 * step.occupancy_bits
    )
    found = int(level), used, *left, *right, fill, *(_spread(side, frame) for side in step.sides), graded
    frame.selection = lambda: found


def _spaced(values: NDArray[Any], count: int) -> NDArray[Any]:
    return values[(2 * np.arange(count) + 1) * len(values) // (2 * count)]


def _spread(side: MeasuredSide, frame: Frame) -> float:
    """The rms of deviation over mean, capped at 4. A row of which 1/n counts has √(n − 1)."""
    rows = _spaced(frame.records(side.rows.first, ROW, (side.matrices * side.rows.pitch,)), SAMPLED_ROWS)
    rows = rows[rows["mean"] > 0]
    ratios = (np.minimum(rows["deviation"] / rows["mean"], 4) * 64).astype(np.int64)
    return math.sqrt(int(ratios @ ratios) / max(len(rows), 1)) / 64
