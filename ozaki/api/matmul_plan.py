"""The plan of a `matmul` call: NumPy's rules for the shapes and types of `@`, turned into one problem."""

import math
from types import ModuleType
from typing import TypeAlias

import numpy as np

from ozaki.api import exact, unemulated
from ozaki.api.call_plan import CallPlan, PlanStep, Signature
from ozaki.api.labelled_axes import stack_of
from ozaki.api.prepared import factor_stack, term_of
from ozaki.arrays import outputs
from ozaki.arrays.unpatched import unpatched
from ozaki.core.job import Activation, Epilogue, Factor, Target
from ozaki.core.layout import EMULATED, Array, Device, DType, Layout, Sizes, broadcast
from ozaki.core.stack import Stack
from ozaki.engine.prepared import Encoded
from ozaki.engine.problem import Problem

# The details of a call are the encoding of a and that of b, if they were prepared, and the activation.
# They are a plain tuple because every call makes one.
MatmulDetails: TypeAlias = tuple[Encoded | None, Encoded | None, Activation | None]


def result_shape(a: Sizes, b: Sizes, bias: Sizes) -> Sizes:
    """Returns the shape of `a @ b + bias` from the shapes of the three, or raises if they do not fit."""
    mismatch = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{mismatch}: matmul takes no scalars")
    b_inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != b_inner:
        raise ValueError(f"{mismatch}: the inner sizes {a[-1]} and {b_inner} differ")
    batch = broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ValueError(f"{mismatch}: the batches differ, and their leading axes do not broadcast")
    rows = (a[-2],) if len(a) > 1 else ()
    columns = (b[-1],) if len(b) > 1 else ()
    shape = batch + rows + columns
    if broadcast(bias, shape) != shape:
        raise ValueError(f"a bias of shape {bias} does not broadcast to the product's {shape}")
    return shape


def matrix_labels(a_ndim: int, b_ndim: int) -> str:
    """Returns the labels of the result's last axes: "mn", without "m" if a is a vector or "n" if b is."""
    return ("m" if a_ndim > 1 else "") + ("n" if b_ndim > 1 else "")


def build_plan(signature: Signature, details: MatmulDetails) -> CallPlan:
    """Checks the shapes and types of a `matmul` call, and returns its plan, whose last step multiplies."""
    a_encoded, b_encoded, activation = details
    layouts = signature.layouts
    a, b = layouts["a"], layouts["b"]
    bias = layouts.get("bias")
    out = layouts.get("out")
    device = signature.context.device

    shape = result_shape(a.shape, b.shape, bias.shape if bias else ())
    matrix = matrix_labels(len(a.shape), len(b.shape))
    sizes = dict(zip(term_of(len(shape), matrix), shape, strict=True))
    factor_type = np.promote_types(a.dtype, b.dtype)
    dtype = np.promote_types(factor_type, bias.dtype) if bias else factor_type
    if activation is not None and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    if activation == "gelu" and dtype.hasobject:
        raise TypeError(
            "gelu needs a floating-point result, but this one holds Python objects: cast the operands"
        )
    if out:
        activated_type = np.result_type(dtype, 0.5) if activation == "gelu" else dtype
        _check_out(out, device, shape, len(matrix), activated_type)
    rounding_type = exact.rounding_type(dtype, None if bias else out, signature.settings)
    checks = exact.checks(signature, rounding_type)
    result = layouts["out"] = out or Layout.packed(shape, rounding_type, device)

    if not EMULATED.issuperset((factor_type, dtype, rounding_type)):
        batch_size = math.prod(shape[: len(shape) - len(matrix)])
        product_size = batch_size, sizes.get("m", 1), sizes.get("n", 1), a.shape[-1]
        library_call = unemulated.LibraryCall(
            by_library,
            operand_names=["a", "b", "bias"] if bias else ["a", "b"],
            dtype=rounding_type,
            product_sizes=[product_size],
            term_count=math.prod(product_size) if factor_type.kind in "fc" else 0,
            activation=activation,
        )
        return CallPlan(signature, (*checks, PlanStep(library_call)))

    labels = term_of(len(result.shape), matrix)  # The axes of the batch are labelled with integers.
    batch = [x for x, size in zip(labels, result.shape, strict=True) if size != 1 and type(x) is int]
    groups = batch, "m", "n"
    bias_stack = bias and stack_of("bias", bias, labels[len(labels) - len(bias.shape) :], groups, sizes)
    problem = Problem(
        _factor(factor_stack("a", a, "left", batch), a_encoded),
        _factor(factor_stack("b", b, "right", batch), b_encoded),
        Target(stack_of("out", result, labels, groups), None, bias_stack, Epilogue(activation=activation)),
        rounding_type,
        signature.settings,
        widest=dtype,
        is_new=not out,
    )
    return CallPlan(signature, (*checks, PlanStep(problem, allocates=None if out else "out")))


def _check_out(out: Layout, device: Device, shape: Sizes, matrix_ndim: int, dtype: DType) -> None:
    """Raises unless `out` can hold a result of this device, shape and type.

    As in NumPy, `out` may broadcast the batch further, but not the last `matrix_ndim` axes.
    """
    broadcasts = broadcast(shape, out.shape) == out.shape
    fits = broadcasts and all(out.shape[axis] == shape[axis] for axis in range(-matrix_ndim, 0))
    outputs.check_output(out, device, out.shape if fits else shape)
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the {dtype} result to out's {out.dtype}")


def _factor(stack: Stack, encoded: Encoded | None) -> Factor:
    """Returns the stack as a factor, together with its measurements and planes if it was prepared."""
    return encoded.factor(stack) if encoded else Factor(stack)


def by_library(xp: ModuleType, a: Array, b: Array, bias: Array | None = None) -> Array:
    """Returns `a @ b + bias` as the array library `xp` itself computes it."""
    result = unpatched(xp, "matmul")(a, b)
    return result if bias is None else result + bias
