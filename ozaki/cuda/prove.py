"""Prove: launches prove.cu."""

from __future__ import annotations

from ozaki.cuda import device, variants, view
from ozaki.cuda.launch import integers, launch
from ozaki.cuda.result import factor_matrices, packed_levels
from ozaki.job import REPAIR_TILE, Job, Levels, Trial
from ozaki.planning.proof import LEVELS, TERMS
from ozaki.planning.tiling import Block
from ozaki.workspace import Buffer

WARPS = 8


def prove(
    job: Job, trial: Trial, block: Block, magnitudes: Buffer, levels: Levels | None, tallies: Buffer
) -> None:
    out = block.out
    lead = out.columns.start - out.rows.start
    packed = (
        *view.table(trial.left, job.left.stack, block.left, TERMS.itemsize),
        *view.table(trial.right, job.right.stack, block.right, TERMS.itemsize),
        factor_matrices(block),
        *view.sums(magnitudes, 1, out),
        *packed_levels(levels, out),
        integers(*out.shape, view.triangle_sign(job.triangle), lead, len(trial.factors)),
        trial.factors.tobytes().ljust(8 * LEVELS, b"\0"),
    )
    blocks = min(
        -(-view.tiles(out, REPAIR_TILE, REPAIR_TILE) // WARPS), 8 * device.current().profile.multiprocessors
    )
    launch(variants.PROVE, "prove", blocks, 32 * WARPS, packed, tallies or 0)
