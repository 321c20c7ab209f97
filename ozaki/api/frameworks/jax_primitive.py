"""The primitive `ozaki_product`, and its rules. Imported only once a JAX array is traced."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ozaki.api.frameworks import delegation, xla_callbacks
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays import jax_internals
from ozaki.arrays.jax_arrays import LIBRARY, NEEDS_ONE_DEVICE, check_type
from ozaki.core.layout import DType, Sizes
from ozaki.report import reports_wanted

cache_key = jax.make_user_context()  # JAX traces a function again for each value of this
_devices: set[Any] = set()  # that programs have been made for
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_devices.clear)  # a child has no threads of XLA's to wait for


def product(a: Any, b: Any, pair: Pair) -> Any:
    check_type(pair.dtype)
    pair.check_storable()
    if jax.sharding.get_abstract_mesh().manual_axes or any(_mesh(x).size > 1 for x in (a, b)):
        raise ValueError(NEEDS_ONE_DEVICE)
    # JAX remembers the derivatives of a jitted function. But XLA would turn a FallbackError into its own.
    return (_jitted if pair.settings.fallback == "native" else _primitive.bind)(a, b, pair=pair)


def _mesh(array: Any) -> Any:
    return jax.typeof(array).sharding.mesh


def wait() -> None:
    """Until the products that XLA has queued have been reported. A device runs its programs in order."""
    if not isinstance(threading.current_thread(), threading._DummyThread):  # XLA's would wait for itself
        # JAX takes most of a GPU's memory at its first use.
        used = [x for x in list(_devices) if (x.memory_stats() or {}).get("peak_bytes_in_use", True)]
        with jax.ensure_compile_time_eval(), suppress(RuntimeError):  # an error is for whoever reads a result
            jax.block_until_ready([_marker(device)() for device in used])


@cache
def _marker(device: Any) -> Callable[[], Any]:
    operand = jax.device_put(np.zeros(2**12, "f"), device)  # a smaller program would jump the queue
    return partial(jax.jit(lambda x: x + x).lower(operand).compile(), operand)


def _compute(a: Any, b: Any, *, pair: Pair) -> Any:
    return delegation.compute(
        LIBRARY, pair, *(x if isinstance(x, jax.Array) else jnp.asarray(x) for x in (a, b))
    )


def _without_data(a: jax.Array, b: jax.Array, *, pair: Pair) -> tuple[Sizes, DType]:
    return pair.shape(a.shape, b.shape), pair.dtype


def _transpose(
    side: int, cotangent: jax.Array, other: jax.Array, shape: Sizes, dtype: DType, *, pair: Pair
) -> jax.Array:
    pair, index = pair.transposed(side)
    result = product(other, cotangent, pair) if side else product(cotangent, other, pair)
    if result.dtype != dtype:
        result = (result if dtype.kind == "c" else result.real).astype(dtype)
    return jnp.broadcast_to(result[index], shape) if None in index else result


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], *, pair: Pair) -> tuple[jax.Array, int]:
    return product(operands[0], operands[1], pair.batched(*axes)), 0


def _refuse_jet(*series: object, pair: Pair) -> NoReturn:
    raise ValueError("ozaki does not support jax.experimental.jet: nest jax.jvp for higher derivatives")


def _stage(platform: str, device_count: int | None, a: jax.Array, b: jax.Array, *, pair: Pair) -> jax.Array:
    # XLA would gather sharded operands onto every device, and make the whole product on each.
    if device_count != 1:
        raise ValueError(NEEDS_ONE_DEVICE)
    _devices.update(devices := jax.local_devices(backend=platform))
    device = None if platform == "cpu" else devices[0].local_hardware_id
    return xla_callbacks.staged(pair, device, reports_wanted(), a, b)


_primitive = jax_internals.bilinear_primitive(
    "ozaki_product",
    compute=_compute,
    describe_result=_without_data,
    apply=product,
    transpose=_transpose,
    batch=_batch,
    stage=_stage,
    jet=_refuse_jet,
)
_jitted = jax.jit(_primitive.bind, static_argnames="pair", inline=True)
