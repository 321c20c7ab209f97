"""The epilogue (alpha, beta, bias and activation) and the Copy step, written for NumPy and CuPy alike.

The kernels have the same epilogue in result.cuh.
"""

import importlib
import math
from types import ModuleType

import numpy as np

from ozaki.core.context import HOST, Frame
from ozaki.core.job import Activation
from ozaki.core.layout import Array, on_gpu
from ozaki.core.steps import Copy, Finish
from ozaki.core.windows import in_triangle

_ERFC_MODULES = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}


def times(factor: complex, values: Array) -> Array:
    """Returns factor·values, with every real product and sum rounded by itself.

    A real factor scales the two parts of a complex value separately, so an Inf in one leaves the other alone.
    """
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
    """Returns alpha·product + beta·addend, or the first term alone if there is no addend."""
    return times(alpha, product) if addend is None else times(alpha, product) + times(beta, addend)


def mirrored(alpha: complex, product: Array, hermitian: bool) -> Array:
    """Returns alpha·product, conjugated if `hermitian`. Its transpose is a rank-2k update's second term."""
    return times(alpha, product).conj() if hermitian else times(alpha, product)


def activated(xp: ModuleType, values: Array, activation: Activation | None) -> Array:
    """Returns the values after the activation, if any. `xp` is `numpy`, `cupy`, `jax.numpy` or `torch`."""
    if activation is None:
        return values
    if xp.__name__ == "torch":
        return getattr(xp.nn.functional, activation)(values)
    if activation == "relu":
        return xp.maximum(values, values.dtype.type(0))
    # GELU is x·Φ(x), and Φ(x) = erfc(−x/√2)/2.
    erfc = importlib.import_module(_ERFC_MODULES[xp.__name__]).erfc
    scaled = values * -math.sqrt(0.5)
    return (0.5 * erfc(scaled) * values).astype(scaled.dtype)


def make_diagonal_real(values: Array, offset: int = 0) -> None:
    """Clears the imaginary parts of the entries (i, i + offset) of each matrix."""
    diagonal = values.imag.diagonal(offset, -2, -1)
    if not on_gpu(values):
        diagonal.flags.writeable = True
    diagonal[...] = 0


def finish(step: Finish, frame: Frame) -> None:
    """Scales `out` by beta if there was no product, adds the bias, and applies the activation."""
    context = frame.context
    activation = step.epilogue.activation
    with context.operations():
        out = context.array(step.out.layout, frame[step.out.at])
        if not step.product:
            written = context.xp.asarray(in_triangle(step.out.whole, step.triangle, context.xp))
            # A fused beta may be a power of two outside the range of single precision.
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
    """Carries out a Copy step, which casts, broadcasts and conjugates as its two stacks require."""
    # A host array is copied on the host, wherever the product is made.
    context = HOST if step.source.device is None else frame.context
    # Along an axis on which the target has a stride of zero, its one entry is written only once.
    once = (*(slice(None if stride else 1) for stride in step.target.layout.strides), ...)
    with context.operations():
        source = context.array(step.source.layout, frame[step.source.at])[once]
        target = context.array(step.target.layout, frame[step.target.at])[once]
        context.assign(target, source)
        if step.source.conjugate != step.target.conjugate:
            context.xp.conjugate(target, out=target)
