"""Repair: launches repair.cu."""

from __future__ import annotations

from ozaki.cuda import variants, view
from ozaki.cuda.launch import launch
from ozaki.cuda.result import packed_target
from ozaki.job import REPAIR_TILE, Job, Target
from ozaki.planning.tiling import Block

WARPS = 8


def repair(job: Job, block: Block, target: Target) -> None:
    left, right = job.left.stack, job.right.stack
    launch(
        variants.repair(job.dtype, left.dtype, right.dtype),
        "repair",
        -(-view.tiles(block.out, REPAIR_TILE, REPAIR_TILE) // WARPS),
        32 * WARPS,
        packed_target(job, block, target),
        view.view(left, block.left),
        view.view(right, block.right),
    )
