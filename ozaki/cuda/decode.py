"""Decode: launches decode.cu."""

from __future__ import annotations

from ozaki.cuda import variants, view
from ozaki.cuda.launch import integers, launch
from ozaki.cuda.result import packed_target
from ozaki.job import Job, Target
from ozaki.operand import PLAIN
from ozaki.planning.tiling import GRANULE, Block
from ozaki.schemes.scheme import Budget
from ozaki.workspace import Buffer


def decode(job: Job, budget: Budget, block: Block, sums: Buffer, target: Target) -> None:
    scheme, plain = budget.scheme, target.epilogue == PLAIN and not (job.triangle or target.levels)
    launch(
        variants.decode(job.dtype, scheme, plain, target.fused),
        "decode",
        view.tiles(block.out, GRANULE, GRANULE),
        256,
        packed_target(job, block, target),
        view.sums(sums, scheme.planes, block.out),
        view.scaling(budget.left),
        view.scaling(budget.right),
        integers(scheme.lowest_diagonal * scheme.digit_bits),
    )
