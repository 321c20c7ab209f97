"""Repair: compute the entries that decode left out, in floating point. Kernel: repair.cu."""

import numpy as np

from ozaki.core import epilogue, windows
from ozaki.core.site import Frame
from ozaki.core.steps import Repair
from ozaki.cpu import panels, result


def repair(step: Repair, frame: Frame) -> None:
    target, block = step.result, step.result.block
    failing = ~result.proved(target, frame) & windows.in_triangle(block.out, target.triangle)
    if not failing.any():
        return
    left, right = panels.values(step.left, frame), panels.values(step.right, frame)
    lefts, rights = (panels.spread(np.arange(side.shape[0]), side, block.out) for side in block[:2])
    values = np.zeros(failing.shape, target.out.stack.dtype)
    for matrix in np.flatnonzero(failing.any(axis=(1, 2))):
        rows, columns = (np.flatnonzero(failing[matrix].any(axis=axis)) for axis in (1, 0))
        a, b = left[lefts[matrix], rows], right[rights[matrix], columns]
        values[matrix][np.ix_(rows, columns)] = np.matmul(a, b.T, dtype=np.result_type(a, b, values))
    addends = windows.read(target.addend, frame) if target.addend else None
    result.store(target, frame, epilogue.combined(frame.alpha, values, frame.beta, addends), failing)
