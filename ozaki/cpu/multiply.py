"""Multiply: the INT8 products, through the float64 BLAS, where they are exact. Kernels: multiply_*.cu."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.job import Planes
from ozaki.core.stack import Address, Block, Window
from ozaki.core.steps import Multiply
from ozaki.cpu import panels
from ozaki.cpu.encode import stored
from ozaki.schemes.scheme import CHUNK, Scheme


def stored_sums(scheme: Scheme, out: Window, at: Address, frame: Frame) -> NDArray[Any]:
    """plane × matrix × row × column"""
    return frame.records(at, {1: "u1", 4: "f4", 8: "i8"}[scheme.sum_bytes], (scheme.planes, *out.shape))


def multiply(step: Multiply, frame: Frame) -> None:
    scheme, left, right, block = step[:4]

    def plane(planes: Planes, window: Window, digit: int, form: int) -> NDArray[Any]:
        number, part = digit * planes.encoding.forms + form, panels.within(window, planes.window)
        values = stored(planes, frame)[number][part].reshape(window.batch_shape + window.shape[1:])
        return ((values.astype("u4") << 16).view("f4") if scheme.floating else values).astype(float)

    outputs = iter(stored_sums(scheme, block.out, step.sums, frame))
    if scheme.floating:
        _add_by_chunks(plane(left, block.left, 0, 0), plane(right, block.right, 0, 0), next(outputs), block)
        return
    for diagonal in scheme.diagonals:
        for each in scheme.sums:
            out = next(outputs)
            total = out.astype(float) if block.left.columns.start else np.zeros(out.shape)
            for p, q in scheme.digit_pairs(diagonal):
                for a, b in each.pairs:
                    term = plane(left, block.left, p, a) @ plane(right, block.right, q, b).mT
                    total += term.reshape(out.shape)
            if each.modulus:
                total -= np.floor(total / each.modulus) * each.modulus
            out[...] = total


def _add_by_chunks(left: NDArray[Any], right: NDArray[Any], out: NDArray[np.float32], block: Block) -> None:
    """Rounds after each chunk, so that no cut along k changes the sums."""
    if not block.left.columns.start:
        out[...] = 0
    for start in range(0, left.shape[-1], CHUNK):
        out += (left[..., start : start + CHUNK] @ right[..., start : start + CHUNK].mT).reshape(out.shape)
