"""The reference of the multiply stage, whose kernels are in multiply_*.cu.

It makes the INT8 products with the float64 BLAS, in which they are exact.
"""

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.job import Planes
from ozaki.core.stack import Address, Window
from ozaki.core.steps import Multiply
from ozaki.cpu import panels
from ozaki.cpu.encode import stored
from ozaki.schemes.scheme import CHUNK, Scheme

_SUM_TYPES = {1: np.uint8, 4: np.float32, 8: np.int64}


def stored_sums(scheme: Scheme, out: Window, at: Address, frame: Frame) -> NDArray[np.number]:
    """Returns the memory of a block's sums as an array of plane × matrix × row × column."""
    return frame.records(at, _SUM_TYPES[scheme.sum_bytes], (scheme.planes, *out.shape))


def multiply(step: Multiply, frame: Frame) -> None:
    """Adds the products of planes over one part of k to the sums, and reduces each sum by its modulus."""
    scheme, block = step.scheme, step.block
    is_first_part = block.left.columns.start == 0

    def plane(planes: Planes, window: Window, digit: int, form: int) -> NDArray[np.float64]:
        number = digit * planes.encoding.forms + form
        values = stored(planes, frame)[number][panels.within(window, planes.window)]
        if scheme.floating:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.reshape(*window.batch_shape, len(window.rows), len(window.columns)).astype(float)

    outputs = iter(stored_sums(scheme, block.out, step.sums, frame))
    if scheme.floating:
        out = next(outputs)
        if is_first_part:
            out[...] = 0
        _add_by_chunks(plane(step.left, block.left, 0, 0), plane(step.right, block.right, 0, 0), out)
        return
    for diagonal in scheme.diagonals:
        for each in scheme.sums:
            out = next(outputs)
            total = np.zeros(out.shape) if is_first_part else out.astype(float)
            for left_digit, right_digit in scheme.digit_pairs(diagonal):
                for left_form, right_form in each.pairs:
                    left = plane(step.left, block.left, left_digit, left_form)
                    right = plane(step.right, block.right, right_digit, right_form)
                    total += (left @ right.mT).reshape(out.shape)
            if each.modulus:
                total -= np.floor(total / each.modulus) * each.modulus
            out[...] = total


def _add_by_chunks(left: NDArray[np.float64], right: NDArray[np.float64], out: NDArray[np.float32]) -> None:
    """Adds left · rightᵀ to `out`, and rounds after each chunk, so that no cut along k changes the sums."""
    for start in range(0, left.shape[-1], CHUNK):
        out += (left[..., start : start + CHUNK] @ right[..., start : start + CHUNK].mT).reshape(out.shape)
