"""The reference of the prove stage, whose kernel is in prove.cu. planning/proof.py states the inequality."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import Frame
from ozaki.core.job import Trial
from ozaki.core.stack import Window
from ozaki.core.steps import Prove, Table
from ozaki.cpu import panels
from ozaki.cpu.multiply import stored_sums
from ozaki.planning.proof import CROWDED, FEW_REPAIRS, LEVELS, REPAIR_TILE, TALLIES, TILE_DOTS
from ozaki.planning.rows import SLAB, RowRecords
from ozaki.schemes.scheme import MAGNITUDES


def prove(step: Prove, frame: Frame) -> None:
    """Finds the first level that proves each entry of a block, and tallies each level's repairs."""
    block, trial = step.block, step.trial
    left = panels.broadcast_records(step.left, block.left, block.out, frame)
    right = panels.broadcast_records(step.right, block.right, block.out, frame)
    magnitudes = None
    if step.magnitudes and panels.is_open(trial.magnitudes, frame):
        (magnitudes,) = stored_sums(MAGNITUDES.scheme, block.out, step.magnitudes, frame)

    # A higher level proves all that a lower one does, so an entry's level is the number at which it fails.
    levels = np.zeros(block.out.shape, np.uint8)
    for _, (matrices, rows) in panels.strips(block.out):
        a = left[matrices, rows, None]
        b = right[matrices, None, :]
        floor = _floors(trial, a, b, None if magnitudes is None else magnitudes[matrices, rows])
        weight_a, weight_b = _weights(trial, a), _weights(trial, b)
        for error_a, error_b in zip(_errors(trial, a, side=0), _errors(trial, b, side=1), strict=True):
            fails = error_a * weight_b + error_b * weight_a > floor
            if not fails.any():
                break
            levels[matrices, rows] += fails
    levels *= windows.in_triangle(block.out, step.triangle)

    if step.levels:
        panels.levels(step.levels, block.out, frame)[...] = levels
    if step.tallies:
        left_bits = _square_occupancies(step.left, block.left, block.out, frame)
        right_bits = _square_occupancies(step.right, block.right, block.out, frame)
        occupied = np.bitwise_count(left_bits[:, :, None] & right_bits[:, None, :])
        frame.records(step.tallies, np.int64, TALLIES)[...] += _tallies(levels, occupied)


def _floors(
    trial: Trial, a: RowRecords, b: RowRecords, magnitudes: NDArray[np.float32] | None
) -> NDArray[np.float32]:
    """Returns the right side of each entry's inequality, from its rows' moments and any sum of magnitudes."""
    floor = np.maximum(a["mean"] * b["mean"] - a["deviation"] * b["deviation"], 0)
    if trial.rooted:
        floor[...] = 0  # The moments bound |a|·|b| itself, and not its fourth root.
    if magnitudes is not None:
        # A sum of magnitudes is zero only if every term is. The error is then zero too, so the entry passes.
        floor = np.fmax(floor, np.where(magnitudes, magnitudes * trial.unit - trial.excess, np.inf))
    # An entry that meets an Inf or NaN fails at every level.
    floor[(a["nonfinite"] | b["nonfinite"]) != 0] = -1
    return floor


def _root_if_rooted(trial: Trial, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns x, or its fourth root if the trial is made between those."""
    return np.sqrt(np.sqrt(x)) if trial.rooted else x


def _weights(trial: Trial, rows: RowRecords) -> NDArray[np.float32]:
    """Returns each row's weight, which multiplies the other row's rounding error in the inequality."""
    if trial.by_norm:
        return _root_if_rooted(trial, np.maximum(rows["total"], rows["norm"] * trial.least_weight))
    return np.sign(rows["norm"]) * trial.least_weight


def _errors(trial: Trial, rows: RowRecords, side: int) -> Iterator[NDArray[np.float32]]:
    """Yields, for each level, a bound on each row's rounding error over the tolerance.

    That is the inequality's error factor times the row's size. `side` is 0 for the left factor's rows, and 1
    for the right one's.
    """
    spans = np.ldexp(rows["norm"], np.minimum(rows["top"] - rows["lowest"], 128))
    errors = np.full_like(spans, np.inf)
    for factors, row_ranges in np.array(trial.ladder, np.float32).reshape(-1, 2, 2):
        factor, row_range = factors[side], row_ranges[side]
        if row_range:
            # The size is the row range over twice the row's scale, which is a little tighter than its norm.
            scale_exponents = (row_range.view(np.int32) - rows["norm"].view(np.int32)) >> 23
            sizes = np.ldexp(row_range, -1 - scale_exponents)
            bounds = _root_if_rooted(trial, sizes) * factor
        else:
            bounds = factor  # Under Ozaki-I the size is 2^top, which is the unit of the records.
        # A row whose span is within the range is not rounded.
        errors = np.where(spans > row_range, np.fmin(errors, bounds), 0)
        yield errors


def _square_occupancies(table: Table, window: Window, out: Window, frame: Frame) -> NDArray[np.uint64]:
    """Returns a factor's occupancy at every REPAIR_TILE-th row of a window, for each result matrix."""
    slabs = np.array(window.rows[::REPAIR_TILE]) // SLAB
    return panels.occupancies(table, window.matrices, frame)[:, slabs][panels.matrix_numbers(window, out)]


def _tallies(levels: NDArray[np.uint8], occupied: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Returns what each level leaves to repair, as `proof.TALLIES` describes it.

    `occupied` gives, for each square of the result, the number of occupancy bits that both factors set.
    """
    count, rows, columns = levels.shape
    _, down, across = occupied.shape
    matrix, row, column = np.ogrid[:count, :rows, :columns]
    square = (matrix * down + row // REPAIR_TILE) * across + column // REPAIR_TILE
    # These arrays are square × level.
    first_proved = np.bincount((square * LEVELS + levels).ravel(), minlength=occupied.size * LEVELS)
    proved = first_proved.reshape(-1, LEVELS).cumsum(axis=1)
    failing = proved[:, -1:] - proved
    dots = np.where(failing > CROWDED, TILE_DOTS, np.minimum(failing, FEW_REPAIRS))
    return np.array([failing.sum(axis=0), occupied.ravel() @ dots, (failing > FEW_REPAIRS).sum(axis=0)])
