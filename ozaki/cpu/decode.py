"""Decode: rebuild each entry's integer from its sums, round it once and store it. Kernel: decode.cu."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import Frame
from ozaki.core.steps import Decode
from ozaki.cpu import integers, panels, result
from ozaki.cpu.multiply import stored_sums
from ozaki.planning.rows import scale_exponents
from ozaki.schemes.scheme import Scheme


def decode(step: Decode, frame: Frame) -> None:
    (scheme, *scalings), target = step.budget, step.result
    block, dtype, fused = target.block, target.out.stack.dtype, target.epilogue.fused
    planes = stored_sums(scheme, block.out, step.sums, frame)
    left, right = map(scale_exponents, result.factor_rows(target, frame), scalings)
    exponents = scheme.lowest_diagonal * scheme.digit_bits - left[:, :, None]
    addends = windows.read(target.addend, frame) if target.addend and fused else None

    values = np.empty(block.out.shape, dtype)
    for _, place in panels.strips(block.out):
        exponent = (exponents[place] - right[place[0], None, :]).ravel()
        strip = planes[:, place[0], place[1]].reshape(len(scheme.diagonals), len(scheme.sums), -1)
        for part, name in enumerate(["real", "imag"] if dtype.kind == "c" else ["real"]):
            out, limbs = getattr(values[place], name), _integers(scheme, strip, part)
            if fused:
                y = np.zeros_like(out) if addends is None else getattr(addends[place], name)
                out.flat = _fused(limbs, exponent, frame.alpha.real, frame.beta.real, y.ravel())
            else:
                out.flat = integers.rounded(limbs, exponent, out.dtype)
    if not fused:
        values = result.combined(target, frame, values)
    result.store(target, frame, values, result.proved(target, frame))


def _integers(scheme: Scheme, sums: NDArray[Any], part: int) -> integers.Limbs:
    limbs = np.zeros((scheme.result_bits // 32 + 2, sums.shape[-1]), np.int64)
    for d, diagonal in enumerate(sums):
        word, bit = divmod(d * scheme.digit_bits, 32)
        value = _diagonal(scheme, diagonal, part)
        limbs[word : word + len(value)] += value << bit
    return limbs


def _diagonal(scheme: Scheme, sums: NDArray[Any], part: int) -> integers.Limbs:
    if scheme.wide:
        value = np.array(scheme.weights[part]) @ sums
        return np.array([value & integers.MASK, value >> 32])
    # The Chinese remainder theorem: Σ residue·weight − qP. Each sum stays below 2^53.
    count = -(-scheme.product.bit_length() // 32)
    weights = np.array([integers.split(weight, count) for weight in scheme.weights[part]], float).T
    residues = sums.astype(float)
    quotient = np.floor(np.array(scheme.fractions[part], float) @ residues / 65536 + 0.5)
    return (weights @ residues - np.outer(integers.split(scheme.product, count), quotient)).astype(np.int64)


def _fused(limbs: integers.Limbs, exponent: NDArray[Any], alpha: float, beta: float, y: NDArray[Any]) -> Any:
    """alpha·product + beta·y rounded once, where both are ± powers of two."""
    limbs, y = -limbs if alpha < 0 else limbs, -y if beta < 0 else y
    exponent, finite = exponent + math.frexp(alpha)[1] - 1, np.isfinite(y)
    total = integers.rounded_sum(limbs, exponent, np.where(finite, y, 0), math.frexp(beta)[1] - 1)
    return np.where(finite, total, y)
