"""Multiply: the INT8 products, through the float64 BLAS, where they are exact. Kernels: multiply_*.cu."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.cpu import panels
from ozaki.cpu.encode import stored
from ozaki.job import Planes
from ozaki.operand import Triangle, Window
from ozaki.planning.tiling import Block
from ozaki.schemes.scheme import Scheme
from ozaki.workspace import Buffer, typed


def stored_sums(scheme: Scheme, out: Window, buffer: Buffer) -> NDArray[Any]:
    """plane × matrix × row × column"""
    return typed(buffer, np.int64 if scheme.wide else np.uint8, (scheme.planes, *out.shape))


def can_halve(scheme: Scheme) -> bool:
    """Strassen's algorithm would give the same sums."""
    return False


def multiply(
    scheme: Scheme, left: Planes, right: Planes, block: Block, sums: Buffer, triangle: Triangle | None
) -> None:
    """Add the products over the block's part of k to the sums; the first part starts them afresh."""

    def plane(planes: Planes, window: Window, digit: int, form: int) -> NDArray[np.float64]:
        entries = stored(planes)[digit * planes.encoding.forms + form][panels.within(window, planes.window)]
        return entries.reshape(*window.batch_shape, *window.shape[1:]).astype(float)

    outputs = iter(stored_sums(scheme, block.out, sums))
    for diagonal in scheme.diagonals:
        for each in scheme.sums:
            out = next(outputs)
            total = out.astype(float) if block.left.columns.start else np.zeros(out.shape)
            for p, q in scheme.digit_pairs(diagonal):
                for a, b in each.pairs:
                    total += (plane(left, block.left, p, a) @ plane(right, block.right, q, b).mT).reshape(
                        out.shape
                    )
            if each.modulus:
                total -= np.floor(total / each.modulus) * each.modulus
            out[...] = total
