"""Measure: launches measure.cu."""

from __future__ import annotations

from ozaki.cuda import variants, view
from ozaki.cuda.launch import launch
from ozaki.job import Factor
from ozaki.operand import Window
from ozaki.planning.rows import Summary
from ozaki.planning.tiling import STRIP
from ozaki.schemes.scheme import CHUNK
from ozaki.workspace import Buffer

MERGED_ROWS = 16


def measure(factor: Factor, window: Window, scratch: Buffer, summaries: Buffer, slot: int) -> None:
    variant = variants.measure(factor.stack.dtype, factor.shifts is not None)
    entries, rows = view.view(factor.stack, window), view.table(factor.rows, factor.stack, window)
    launch(
        variant, "measure_chunks", view.tiles(window, STRIP, CHUNK), 256, entries, factor.shifts or 0, scratch
    )
    blocks = -(-len(window.matrices) * len(window.rows) // MERGED_ROWS)
    summary = summaries + slot * 8 * len(Summary._fields)
    launch(variant, "measure_rows", blocks, 32 * MERGED_ROWS, entries, scratch, rows, summary)
