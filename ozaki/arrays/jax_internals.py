"""The names of JAX's that ozaki's own calls use, and that JAX does not promise to keep.

A new release of JAX can then break only this file and jax_interception.py. Plain calls need nothing from it
but `Tracer`, so the functions import the rest themselves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    from ozaki.core.layout import Array, DType, Sizes

    Wrap = Callable[[Callable[..., object]], Callable[..., object]]

Tracer = jax.core.Tracer
CALLS_SCIPYS_LAPACK = jax.__version_info__ < (0, 12, 2)  # Later releases link a LAPACK of their own.
_PLATFORMS = "cpu", "cuda"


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
) -> Primitive:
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
        platform: str, context: mlir.LoweringRuleContext, a: object, b: object, **parameters: object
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
    for platform in _PLATFORMS:
        mlir.register_lowering(primitive, partial(lower, platform), platform=platform)
    return primitive


def buffer_callback(
    callback: Callable[..., None], results: object, *, wrap: Wrap, **keywords: object
) -> Callable[..., Array]:
    """Returns a function that makes an XLA program call `callback(context, results, *operands)`.

    `results` gives the shape and type of each buffer that the callback fills. JAX puts a function of its own
    around the callback, which takes the context and then every buffer. XLA calls what `wrap` makes of that.
    """
    from jax.experimental import buffer_callback as module

    call = module.buffer_callback(callback, results, **keywords)

    def with_flat_results(*operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(call(*operands))

    def bind(*operands: jax.Array) -> Array:
        outputs = _wrapping_primitive().bind(*operands, function=with_flat_results, wrap=wrap)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    return bind


@cache
def _wrapping_primitive() -> Primitive:
    """Returns the primitive that is lowered as its `function` is, but applies `wrap` to the callbacks."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    def describe(
        *operands: Array, function: Callable[..., Sequence[jax.Array]], wrap: Wrap
    ) -> tuple[object, object]:
        traced = jax.make_jaxpr(function)(*operands)
        return traced.out_avals, traced.effects

    def lower(
        context: mlir.LoweringRuleContext,
        *values: object,
        function: Callable[..., Sequence[jax.Array]],
        wrap: Wrap,
    ) -> Sequence[object]:
        callbacks = context.module_context.host_callbacks
        first = len(callbacks)
        results = mlir.lower_fun(function, multiple_results=True)(context, *values)
        callbacks[first:] = map(wrap, callbacks[first:])
        return results

    primitive = Primitive("ozaki_callback")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(describe)
    mlir.register_lowering(primitive, lower)
    return primitive


def would_miss_the_cache() -> bool:
    """Returns whether a callback would keep a program out of a persistent cache that is in use."""
    return bool(jax.config.jax_compilation_cache_dir) and jax.__version_info__ < (0, 11, 2)


def set_for_every_thread(user_context: Any, value: object) -> None:
    """Gives a result of `jax.make_user_context` this value, on every thread that has not set its own."""
    user_context._obj.set_global(value)


@contextlib.contextmanager
def plain_settings(device: jax.Device) -> Iterator[None]:
    """Sets aside, for a block, any trace and those settings of JAX's that would refuse or log a program."""
    with (
        jax.core.eval_context(),
        jax.set_mesh(jax.sharding.Mesh([device], "only")),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
        jax.log_compiles(False),
        jax.explain_cache_misses(False),
    ):
        yield
