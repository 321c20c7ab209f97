"""The JAX primitive `ozaki_product`, and its rules. It is imported only once ozaki meets JAX's tracing."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp

from ozaki.api.frameworks import delegation, xla_callbacks, xla_queues
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays import jax_internals
from ozaki.arrays.jax_arrays import LIBRARY, NEEDS_ONE_DEVICE, check_type
from ozaki.core.layout import Array, DType, Sizes
from ozaki.report import reports_wanted

cache_key = jax.make_user_context()  # JAX traces a function again for each value of this.


def product(a: jax.Array, b: jax.Array, pair: Pair) -> jax.Array:
    """Applies the primitive to two operands, or raises if they are sharded or JAX cannot hold the call."""
    check_type(pair.dtype)
    pair.check_storable()
    if jax.sharding.get_abstract_mesh().manual_axes or _is_sharded(a) or _is_sharded(b):
        raise ValueError(NEEDS_ONE_DEVICE)
    # The jitted form is faster, because JAX remembers its derivatives. But it cannot announce a fallback,
    # since XLA would turn a FallbackError into an error of its own.
    bind = _jitted if pair.settings.fallback == "native" else _primitive.bind
    return bind(a, b, pair=pair)


def _is_sharded(array: jax.Array) -> bool:
    """Returns whether the array's type places it on a mesh of more than one device."""
    return jax.typeof(array).sharding.mesh.size > 1


def _compute(a: Array, b: Array, *, pair: Pair) -> jax.Array:
    """Returns the primitive's value, for operands that hold their data."""
    a, b = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in (a, b))
    return delegation.compute(LIBRARY, pair, a, b)


def _describe_result(a: jax.Array, b: jax.Array, *, pair: Pair) -> tuple[Sizes, DType]:
    """Returns the shape and the type of the primitive's result."""
    return pair.result_shape(a.shape, b.shape), pair.dtype


def _transpose(
    side: int, cotangent: jax.Array, other: jax.Array, shape: Sizes, dtype: DType, *, pair: Pair
) -> jax.Array:
    """Returns the cotangent of operand `side`, which has this shape and type, given that of the result."""
    pair, index = pair.transposed(side)
    result = product(other, cotangent, pair) if side else product(cotangent, other, pair)
    if result.dtype != dtype:
        result = (result if dtype.kind == "c" else result.real).astype(dtype)
    return jnp.broadcast_to(result[index], shape) if None in index else result


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, pair: Pair) -> tuple[jax.Array, int]:
    """Returns the product of operands with a batch along these axes, and the result's batch axis."""
    a, b = operands
    return product(a, b, pair.batched(*axes)), 0


def _refuse_jet(*series: object, pair: Pair) -> NoReturn:
    """Raises, because the primitive has no rule for Taylor mode."""
    raise ValueError("ozaki does not support jax.experimental.jet: nest jax.jvp for higher derivatives")


def _stage(platform: str, device_count: int | None, a: jax.Array, b: jax.Array, *, pair: Pair) -> jax.Array:
    """Returns the product in primitives that XLA can compile for this platform, "cpu" or "cuda"."""
    # XLA would gather sharded operands onto every device, and make the whole product on each.
    if device_count != 1:
        raise ValueError(NEEDS_ONE_DEVICE)
    return xla_callbacks.staged(pair, xla_queues.watch(platform), reports_wanted(), a, b)


_primitive = jax_internals.bilinear_primitive(
    "ozaki_product",
    compute=_compute,
    describe_result=_describe_result,
    apply=product,
    transpose=_transpose,
    batch=_batch,
    stage=_stage,
    jet=_refuse_jet,
)
_jitted = jax.jit(_primitive.bind, static_argnames="pair", inline=True)
