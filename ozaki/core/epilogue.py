"""The epilogue and the copies in array operations, for NumPy and CuPy alike. Kernel: result.cuh."""

import importlib
import math
from typing import Any

import numpy as np

from ozaki.core.context import HOST, Frame
from ozaki.core.job import Activation
from ozaki.core.layout import Array, on_gpu
from ozaki.core.steps import Copy, Finish
from ozaki.core.windows import in_triangle

_SPECIAL = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}


def times(factor: complex, values: Array) -> Array:
    """factor·values, with every product and sum rounded. A real factor scales each part alone."""
    if factor == 1:
        return values
    real, imag = map(values.real.dtype.type, (factor.real, factor.imag))
    if values.dtype.kind != "c":
        return values * real
    result = values.copy()
    result.real = values.real * real - values.imag * imag if imag else values.real * real
    result.imag = values.imag * real + values.real * imag if imag else values.imag * real
    return result


def combined(alpha: complex, product: Array, beta: complex, addend: Array | None) -> Array:
    return times(alpha, product) if addend is None else times(alpha, product) + times(beta, addend)


def mirrored(alpha: complex, product: Array, hermitian: bool) -> Array:
    """The second term of a rank-2k update."""
    return times(alpha, product).conj() if hermitian else times(alpha, product)


def activated(xp: Any, values: Array, activation: Activation | None) -> Array:
    """For NumPy, CuPy, JAX or PyTorch."""
    if activation is None:
        return values
    if xp.__name__ == "torch":
        return getattr(xp.nn.functional, activation)(values)
    if activation == "relu":
        return xp.maximum(values, values.dtype.type(0))
    erfc, scaled = importlib.import_module(_SPECIAL[xp.__name__]).erfc, values * -math.sqrt(0.5)
    return (0.5 * erfc(scaled) * values).astype(scaled.dtype)


def make_diagonal_real(values: Array, offset: int = 0) -> None:
    """Clear the imaginary parts of the entries (i, i + offset) of each matrix."""
    diagonal = values.imag.diagonal(offset, -2, -1)
    if not on_gpu(values):
        diagonal.flags.writeable = True
    diagonal[...] = 0


def finish(step: Finish, frame: Frame) -> None:
    context, activation = frame.context, step.epilogue.activation
    with context.operations():
        out = context.array(step.out.layout, frame[step.out.at])
        if not step.product:
            written = context.xp.asarray(in_triangle(step.out.whole, step.triangle, context.xp))
            wide = out.astype(np.promote_types(out.dtype, float)) if step.epilogue.fused else out
            context.xp.copyto(out, times(frame.beta, wide) if frame.beta else 0, where=written)
            if step.epilogue.hermitian and step.triangle:
                make_diagonal_real(out)
        if step.bias:
            out += context.array(step.bias.layout, frame[step.bias.at])
        if activation == "relu":
            context.xp.maximum(out, 0, out=out)
        elif activation:
            out[...] = activated(context.xp, out, activation)


def copy(step: Copy, frame: Frame) -> None:
    # A host array is copied on the host, wherever the product is made.
    context = HOST if step.source.device is None else frame.context
    once = (*(slice(None if stride else 1) for stride in step.target.layout.strides), ...)
    with context.operations():
        source, target = (context.array(stack.layout, frame[stack.at])[once] for stack in step)
        context.assign(target, source)
        if step.source.conjugate != step.target.conjugate:
            context.xp.conjugate(target, out=target)
