"""The epilogue and the copies in array operations, for NumPy and CuPy alike. Kernel: result.cuh."""

from __future__ import annotations

import math

import numpy as np

from ozaki.core.job import Activation
from ozaki.core.layout import Array, on_gpu
from ozaki.core.site import HOST, Frame
from ozaki.core.steps import Copy, Finish
from ozaki.core.windows import in_triangle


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


def finish(step: Finish, frame: Frame) -> None:
    site, activation = frame.site, step.epilogue.activation
    with site.operations():
        out = site.array(step.out.layout, frame[step.out.at])
        if not step.product:
            values = times(frame.beta, out) if frame.beta else 0
            site.xp.copyto(
                out, values, where=site.xp.asarray(in_triangle(step.out.whole, step.triangle, site.xp))
            )
            if step.epilogue.hermitian and step.triangle:
                make_diagonal_real(out)
        if step.bias:
            out += site.array(step.bias.layout, frame[step.bias.at])
        if activation == "relu":
            site.xp.maximum(out, 0, out=out)
        elif activation:
            out[...] = activated(out, None, activation)


def copy(step: Copy, frame: Frame) -> None:
    # A host array is copied on the host, wherever the product is made.
    site = HOST if step.source.device is None else frame.site
    once = (*(slice(None if stride else 1) for stride in step.target.layout.strides), ...)
    with site.operations():
        source, target = (site.array(stack.layout, frame[stack.at])[once] for stack in step)
        site.assign(target, source)
        if step.source.conjugate != step.target.conjugate:
            site.xp.conjugate(target, out=target)
