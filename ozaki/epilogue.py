"""The epilogue in array operations, for the twin and for native products. Kernel: result.cuh."""

from __future__ import annotations

import math

import numpy as np

from ozaki.operand import Activation, Array, on_gpu


def times(factor: complex, values: Array) -> Array:
    """factor·values, with every product and sum rounded. A real factor scales each part alone."""
    if factor == 1:
        return values
    real_type = values.real.dtype.type
    real, imag = real_type(factor.real), real_type(factor.imag)
    if values.dtype.kind != "c":
        return values * real
    result = values.copy()
    result.real = values.real * real - values.imag * imag if imag else values.real * real
    result.imag = values.imag * real + values.real * imag if imag else values.imag * real
    return result


def combined(alpha: complex, product: Array, beta: complex, addend: Array | None) -> Array:
    return times(alpha, product) if addend is None else times(alpha, product) + times(beta, addend)


def activated(values: Array, bias: Array | None, activation: Activation | None) -> Array:
    if bias is not None:
        values = values + bias
    if activation == "relu":
        return np.maximum(values, 0)
    if activation == "gelu":
        if on_gpu(values):
            from cupyx.scipy.special import erfc
        else:
            from scipy.special import erfc
        return 0.5 * erfc(values * -math.sqrt(0.5)) * values
    return values


def make_diagonal_real(values: Array, offset: int = 0) -> None:
    """Clear the imaginary parts of the entries (i, i + offset) of each matrix."""
    diagonal = values.imag.diagonal(offset, -2, -1)
    if not on_gpu(values):
        diagonal.flags.writeable = True
    diagonal[...] = 0
