"""result.cuh's Target, which decode and repair share."""

from __future__ import annotations

import struct

from ozaki.cuda import view
from ozaki.cuda.launch import Struct, integers
from ozaki.job import Job, Levels, Target
from ozaki.operand import Window
from ozaki.planning.tiling import Block

_ACTIVATIONS = {None: 0, "relu": 1, "gelu": 2}


def packed_target(job: Job, block: Block, target: Target) -> Struct:
    steps, out = target.epilogue, block.out
    addend, bias = (view.view(stack, out) if stack else view.NO_VIEW for stack in (steps.addend, steps.bias))
    scalars = steps.alpha.real, steps.alpha.imag, steps.beta.real, steps.beta.imag
    flags = _ACTIVATIONS[steps.activation], target.hermitian, view.triangle_sign(job.triangle)
    return (
        *view.view(target.out, out),
        *addend,
        *bias,
        struct.pack("4d4q", *scalars, *flags, out.columns.start - out.rows.start),
        *view.table(job.left.rows, job.left.stack, block.left),
        *view.table(job.right.rows, job.right.stack, block.right),
        factor_matrices(block),
        *packed_levels(target.levels, out),
        integers(target.level),
    )


def factor_matrices(block: Block) -> bytes:
    out = block.out.batch_shape
    return view.matrix_axes(block.left.batch_shape, out) + view.matrix_axes(block.right.batch_shape, out)


def packed_levels(levels: Levels | None, out: Window) -> Struct:
    if levels is None:
        return 0, integers(0, 0)
    stored = levels.window
    _, rows, columns = stored.shape
    row = (out.first - stored.first) * rows + out.rows.start - stored.rows.start
    first = levels.buffer + row * columns + out.columns.start - stored.columns.start
    return first, integers(rows * columns, columns)
