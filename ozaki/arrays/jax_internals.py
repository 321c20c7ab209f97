"""Every name of JAX's that ozaki uses and that JAX does not promise to keep.

A new release of JAX can then break only this file. Plain calls need nothing from it but `Tracer`, so the
functions import the rest themselves.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax

from ozaki.core.layout import Array, DType, Sizes

if TYPE_CHECKING:
    from jax.extend.core import Primitive

Tracer = jax.core.Tracer


def bilinear_primitive(
    name: str,
    *,
    compute: Callable[..., jax.Array],
    describe_result: Callable[..., tuple[Sizes, DType]],
    apply: Callable[..., jax.Array],
    transpose: Callable[..., jax.Array],
    batch: Callable[..., tuple[jax.Array, int]],
    stage: Callable[..., jax.Array],
    jet: Callable[..., object],
) -> "Primitive":
    """Returns a new primitive that is linear in each of its two operands.

    Each rule is also given the primitive's parameters, as keywords.

    - `compute(a, b)` makes the result from arrays that hold their values.
    - `describe_result(a, b)` gives its shape and type.
    - `apply(a, b)` binds the primitive. It makes each term of a tangent.
    - `transpose(side, cotangent, other, shape, dtype)` gives the cotangent of the operand on that side, 0 or
      1, which has that shape and type.
    - `batch(operands, axes)` gives the result for operands with one more axis, and the result's new axis.
    - `stage(platform, device_count, a, b)` makes the result from other primitives, in a program for XLA.
      The count is None where JAX does not give one.
    - `jet(primals, series)` is the rule for Taylor mode.
    """
    from jax.experimental.jet import jet_rules
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def abstract_result(a: jax.core.ShapedArray, b: jax.core.ShapedArray, **parameters: object) -> object:
        """Returns JAX's description of the result, given its descriptions of the operands."""
        return jax.core.ShapedArray(*describe_result(a, b, **parameters))

    def cotangents(cotangent: Array, a: Array, b: Array, **parameters: object) -> list[jax.Array | None]:
        """Returns the cotangent of the operand that JAX left undefined, and None for the other operand."""
        if type(cotangent) is ad.Zero:
            return [None, None]
        if ad.is_undefined_primal(b):
            return [None, transpose(1, cotangent, a, b.aval.shape, b.aval.dtype, **parameters)]
        return [transpose(0, cotangent, b, a.aval.shape, a.aval.dtype, **parameters), None]

    def lower(
        platform: str, context: "mlir.LoweringRuleContext", a: object, b: object, **parameters: object
    ) -> Sequence[object]:
        """Emits the MLIR for what `stage` computes, and returns the values that hold its result."""
        device_count = getattr(context.module_context.axis_context, "num_devices", None)
        staged = partial(stage, platform, device_count, **parameters)
        return mlir.lower_fun(staged, multiple_results=False)(context, a, b)

    primitive = Primitive(name)
    primitive.def_impl(compute)
    primitive.def_abstract_eval(abstract_result)
    ad.defjvp(
        primitive,
        lambda tangent, a, b, **parameters: apply(tangent, b, **parameters),
        lambda tangent, a, b, **parameters: apply(a, tangent, **parameters),
    )
    ad.primitive_transposes[primitive] = cotangents
    batching.primitive_batchers[primitive] = batch
    jet_rules[primitive] = jet
    for platform in "cpu", "cuda":
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
    return primitive


def buffer_callback(
    callback: Callable[..., None], results: object, **keywords: object
) -> Callable[..., Array]:
    """Returns a function that makes an XLA program call `callback(context, results, *operands)`.

    `results` gives the shape and type of each buffer that the callback fills.
    """
    from jax.experimental import buffer_callback as module

    return module.buffer_callback(callback, results, **keywords)
