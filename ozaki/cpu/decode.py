"""The reference of the decode stage, whose kernel is in decode.cu."""

import math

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
    """Rebuilds each entry's integer from its sums, rounds it once, and stores the entries that are proved."""
    scheme, target = step.budget.scheme, step.result
    window = target.block.out
    dtype = target.out.stack.dtype
    fused = target.epilogue.fused
    sums = stored_sums(scheme, window, step.sums, frame)
    left_rows, right_rows = result.factor_rows(target, frame)
    left_scales = scale_exponents(left_rows, step.budget.left)
    right_scales = scale_exponents(right_rows, step.budget.right)
    lowest_bit = scheme.lowest_diagonal * scheme.digit_bits
    addends = windows.read(target.addend, frame) if target.addend and fused else None

    values = np.empty(window.shape, dtype)
    for _, (matrices, rows) in panels.strips(window):
        # An entry is its integer times 2^exponent, which undoes the scales of its row and its column.
        exponent = (lowest_bit - left_scales[matrices, rows, None] - right_scales[matrices, None, :]).ravel()
        strip_sums = sums[:, matrices, rows].reshape(len(scheme.diagonals), len(scheme.sums), -1)
        for part, name in enumerate(["real", "imag"] if dtype.kind == "c" else ["real"]):
            out = getattr(values[matrices, rows], name)
            limbs = _total_of_diagonals(scheme, strip_sums, part)
            if fused:
                y = np.zeros_like(out) if addends is None else getattr(addends[matrices, rows], name)
                out.flat = _rounded_once(limbs, exponent, frame.alpha.real, frame.beta.real, y.ravel())
            else:
                out.flat = integers.rounded(limbs, exponent, out.dtype)
    if not fused:
        values = result.combined(target, frame, values)
    result.store(target, frame, values, result.proved(target, frame))


def _total_of_diagonals(scheme: Scheme, sums: NDArray[np.number], part: int) -> integers.Limbs:
    """Returns the real (0) or imaginary (1) part of each integer. `sums` is diagonal × sum × entry."""
    limbs = np.zeros((scheme.result_bits // 32 + 2, sums.shape[-1]), np.int64)
    for number, diagonal_sums in enumerate(sums):
        word, bit = divmod(number * scheme.digit_bits, 32)
        value = _diagonal_value(scheme, diagonal_sums, part)
        limbs[word : word + len(value)] += value << bit
    return limbs


def _diagonal_value(scheme: Scheme, sums: NDArray[np.number], part: int) -> integers.Limbs:
    """Returns the real (0) or imaginary (1) part of one diagonal for each entry. `sums` is sum × entry."""
    if scheme.wide:
        value = np.array(scheme.weights[part]) @ sums
        return np.array([value & integers.MASK, value >> 32])
    # By the Chinese remainder theorem, the value is Σ residue·weight − quotient·P. It is formed limb by limb
    # in float64, which is exact because each limb's sum stays below 2^53.
    count = -(-scheme.product.bit_length() // 32)
    weights = np.array([integers.split(weight, count) for weight in scheme.weights[part]], float).T
    residues = sums.astype(float)
    quotient = np.floor(np.array(scheme.fractions[part], float) @ residues / 65536 + 0.5)
    return (weights @ residues - np.outer(integers.split(scheme.product, count), quotient)).astype(np.int64)


def _rounded_once(
    limbs: integers.Limbs, exponent: NDArray[np.int64], alpha: float, beta: float, y: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Returns alpha·limbs·2^exponent + beta·y with one rounding. Both scalars are ± powers of two.

    Beta may also be zero if y is.
    """
    if alpha < 0:
        limbs = -limbs
    if beta < 0:
        y = -y
    alpha_exponent, beta_exponent = (math.frexp(scalar)[1] - 1 for scalar in (alpha, beta))
    finite = np.isfinite(y)
    total = integers.rounded_sum(limbs, exponent + alpha_exponent, np.where(finite, y, 0), beta_exponent)
    return np.where(finite, total, y)
