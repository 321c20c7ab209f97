"""Prove: each entry's first sufficient level, and what each level would leave. Kernel: prove.cu."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import Frame
from ozaki.core.job import Trial
from ozaki.core.steps import Prove
from ozaki.cpu import panels
from ozaki.cpu.multiply import stored_sums
from ozaki.planning.proof import CROWDED, FEW_REPAIRS, LEVELS, REPAIR_TILE, TALLIES, TILE_DOTS
from ozaki.planning.rows import SLAB
from ozaki.schemes.scheme import MAGNITUDES


def prove(step: Prove, frame: Frame) -> None:
    block, trial, sides = (
        step.block,
        step.trial,
        ((step.left, step.block.left), (step.right, step.block.right)),
    )
    left, right = (panels.spread(panels.records(*side, frame), side[1], block.out) for side in sides)
    found = np.zeros(block.out.shape, np.uint8)
    for _, place in panels.strips(block.out):
        a, b = left[place][:, :, None], right[place[0], None, :]
        floor = np.maximum(a["mean"] * b["mean"] - a["deviation"] * b["deviation"], 0) * (not trial.rooted)
        if step.magnitudes and panels.opens(trial.magnitudes, frame):
            sums = stored_sums(MAGNITUDES.scheme, block.out, step.magnitudes, frame)[0][place]
            floor = np.fmax(floor, np.where(sums, sums * trial.unit - trial.excess, np.inf))
        floor[(a["nonfinite"] | b["nonfinite"]) != 0] = -1
        weight_a, weight_b = _weights(trial, a), _weights(trial, b)
        for step_a, step_b in zip(_steps(trial, a, 0), _steps(trial, b, 1), strict=True):
            found[place] += (fails := step_a * weight_b + step_b * weight_a > floor)
            if not fails.any():
                break
    found *= windows.in_triangle(block.out, step.triangle)

    if step.levels:
        panels.levels(step.levels, block.out, frame)[...] = found
    if step.tallies:
        slabs = []
        for table, window in sides:
            own = panels.occupancies(table, window.shape[0], frame)[
                :, np.array(window.rows[::REPAIR_TILE]) // SLAB
            ]
            slabs.append(panels.spread(own, window, block.out))
        occupied = np.bitwise_count(slabs[0][:, :, None] & slabs[1][:, None, :])
        frame.records(step.tallies, np.int64, TALLIES)[...] += _tallies(found, occupied)


def _term(trial: Trial, x: Any) -> NDArray[np.float32]:
    return np.sqrt(np.sqrt(x)) if trial.rooted else x


def _weights(trial: Trial, rows: NDArray[Any]) -> NDArray[np.float32]:
    if trial.by_norm:
        return _term(trial, np.maximum(rows["total"], rows["norm"] * trial.least_weight))
    return np.sign(rows["norm"]) * trial.least_weight


def _steps(trial: Trial, rows: NDArray[Any], side: int) -> Iterator[NDArray[np.float32]]:
    """At each level, the rows' rounding errors over the tolerance."""
    spans = np.ldexp(rows["norm"], np.minimum(rows["top"] - rows["lowest"], 128))
    steps = np.full_like(spans, np.inf)
    for factor, row_range in (level[side::2] for level in np.array(trial.ladder, np.float32)):
        # The room over twice the row's scale.
        sizes = (
            np.ldexp(row_range, -1 - (row_range.view("i4") - rows["norm"].view("i4") >> 23))
            if row_range
            else 1
        )
        yield (steps := np.where(spans > row_range, np.fmin(steps, _term(trial, sizes) * factor), 0))


def _tallies(levels: NDArray[np.uint8], occupied: NDArray[Any]) -> NDArray[np.int64]:
    (count, rows, columns), (_, down, across) = levels.shape, occupied.shape
    matrix, row, column = np.ogrid[:count, :rows, :columns]
    tile = (matrix * down + row // REPAIR_TILE) * across + column // REPAIR_TILE
    at = np.bincount((tile * LEVELS + levels).ravel(), minlength=occupied.size * LEVELS)
    proved = at.reshape(-1, LEVELS).cumsum(axis=1)
    above = proved[:, -1:] - proved
    dots = np.where(above > CROWDED, TILE_DOTS, np.minimum(above, FEW_REPAIRS))
    return np.array([above.sum(axis=0), occupied.ravel() @ dots, (above > FEW_REPAIRS).sum(axis=0)])
