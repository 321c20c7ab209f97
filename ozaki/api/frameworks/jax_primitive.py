"""The primitive `ozaki_product`, and its rules. Imported only once a JAX array is traced."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ozaki.api.frameworks import delegation, xla_callbacks
from ozaki.api.frameworks.pair import Pair
from ozaki.arrays.jax_arrays import LIBRARY, ONE_DEVICE, check_type
from ozaki.report import reports_wanted

cache_key = jax.make_user_context()  # JAX traces a function again for each value of this
_primitive = Primitive("ozaki_product")
_jitted = jax.jit(_primitive.bind, static_argnames="pair", inline=True)
_devices: set[Any] = set()  # that programs have been made for
os.register_at_fork(after_in_child=_devices.clear)  # a child has no threads of XLA's to wait for


def product(a: Any, b: Any, pair: Pair) -> Any:
    check_type(pair.dtype)
    pair.check_storable()
    if jax.sharding.get_abstract_mesh().manual_axes or any(_mesh(x).size > 1 for x in (a, b)):
        raise ValueError(ONE_DEVICE)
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


def _without_data(a: Any, b: Any, *, pair: Pair) -> Any:
    return jax.core.ShapedArray(pair.shape(a.shape, b.shape), pair.dtype)


def _transpose(cotangent: Any, a: Any, b: Any, *, pair: Pair) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    side = int(ad.is_undefined_primal(b))
    (pair, index), own = pair.transposed(side), (b if side else a).aval
    result = product(a, cotangent, pair) if side else product(cotangent, b, pair)
    if result.dtype != own.dtype:
        result = (result if own.dtype.kind == "c" else result.real).astype(own.dtype)
    if None in index:
        result = jnp.broadcast_to(result[index], own.shape)
    return [None, result] if side else [result, None]


def _batch(operands: Any, axes: Any, *, pair: Pair) -> tuple[Any, int]:
    return product(operands[0], operands[1], pair.batched(*axes)), 0


def _refuse_jet(*series: Any, pair: Pair) -> Any:
    raise ValueError("ozaki does not support jax.experimental.jet: nest jax.jvp for higher derivatives")


def _lower(platform: str, context: Any, a: Any, b: Any, *, pair: Pair) -> Any:
    # XLA would gather sharded operands onto every device, and make the whole product on each.
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        raise ValueError(ONE_DEVICE)
    _devices.update(devices := jax.local_devices(backend=platform))
    device = None if platform == "cpu" else devices[0].local_hardware_id
    staged = partial(xla_callbacks.staged, pair, device, reports_wanted())
    return mlir.lower_fun(staged, multiple_results=False)(context, a, b)


_primitive.def_impl(_compute)
_primitive.def_abstract_eval(_without_data)
ad.defjvp(
    _primitive,
    lambda tangent, a, b, *, pair: product(tangent, b, pair),
    lambda tangent, a, b, *, pair: product(a, tangent, pair),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
jet.jet_rules[_primitive] = _refuse_jet
for _platform in "cpu", "cuda":
    mlir.register_lowering(_primitive, partial(_lower, _platform), platform=_platform)
