"""The JAX primitive `ozaki_product`, and its rules. It is imported only once a JAX array is traced."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ozaki.api.frameworks import delegation, xla_callbacks
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays import jax_internals
from ozaki.arrays.jax_arrays import LIBRARY, NEEDS_ONE_DEVICE, check_type
from ozaki.core.layout import Array, DType, Sizes
from ozaki.report import reports_wanted

cache_key = jax.make_user_context()  # JAX traces a function again for each value of this.
_devices: set[jax.Device] = set()  # Programs with the primitive may run on these devices.
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_devices.clear)  # A child has no threads of XLA's to wait for.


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


def wait() -> None:
    """Waits until the products that XLA has queued have run and been reported.

    A device runs its programs in order, so it is enough to queue one more on each, and to wait for those.
    """
    if isinstance(threading.current_thread(), threading._DummyThread):
        return  # One of XLA's own threads would wait for itself.
    # An unused GPU is left alone, because JAX takes most of a GPU's memory at its first use.
    used = [x for x in list(_devices) if (x.memory_stats() or {}).get("peak_bytes_in_use", True)]
    # The error of an earlier program is left for whoever reads that program's result.
    with jax.ensure_compile_time_eval(), suppress(RuntimeError):
        jax.block_until_ready([_marker_program(device)() for device in used])


@cache
def _marker_program(device: jax.Device) -> Callable[[], jax.Array]:
    """Returns a function that queues a small program on the device, behind those that are there already."""
    operand = jax.device_put(np.zeros(2**12, "f"), device)  # A smaller program would jump the queue.
    return partial(jax.jit(lambda x: x + x).lower(operand).compile(), operand)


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
    devices = jax.local_devices(backend=platform)
    _devices.update(devices)
    device = None if platform == "cpu" else devices[0].local_hardware_id
    return xla_callbacks.staged(pair, device, reports_wanted(), a, b)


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
