"""A product inside a program of XLA's, which calls us back with its buffers and its stream."""

import ctypes
import sys
import weakref
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ozaki.api.frameworks.pair import Pair, native_report, scratch_bytes
from ozaki.arrays import adapters
from ozaki.arrays.jax_arrays import LIBRARY
from ozaki.arrays.jax_internals import buffer_callback
from ozaki.core.layout import Device, Layout
from ozaki.core.settings import ALIGNMENT
from ozaki.planning.tiling import padded
from ozaki.report import Report, overheard, publish

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_FloatingPointMode = ctypes.c_uint64 * 64  # more than any fenv_t
_libc.fegetenv(_USUAL_MODE := _FloatingPointMode())


def staged(pair: Pair, device: Device, is_recorded: bool, a: Any, b: Any) -> Any:
    """The product in JAX's own primitives."""
    result = jax.ShapeDtypeStruct(pair.shape(a.shape, b.shape), pair.dtype)
    if not (a.size and b.size):
        return jnp.zeros(result.shape, result.dtype)
    if a.dtype == b.dtype == pair.dtype and (report := native_report(pair, a.shape, b.shape, device)):
        made = LIBRARY.product(*pair[:3])(a, b)
        announced = buffer_callback(partial(_announce, report), result, input_output_aliases={0: 0})
        return announced(made) if is_recorded else made
    if device is None:
        return buffer_callback(partial(_on_cpu, pair), result)(a, b)
    size = scratch_bytes(pair, *(Layout.packed(x.shape, x.dtype, device) for x in (a, b))) + ALIGNMENT
    # Two axes, since parts of XLA count along one with 32 bits.
    scratch = jax.ShapeDtypeStruct((-(-size // ALIGNMENT), ALIGNMENT), np.uint8)
    return buffer_callback(partial(_on_gpu, pair), (result, scratch))(a, b)[0]


def _announce(report: Report, *_: Any) -> None:
    with overheard():
        publish(report)


def _on_cpu(pair: Pair, xla_context: Any, out: Any, a: Any, b: Any) -> None:
    _libc.fegetenv(xlas := _FloatingPointMode())  # which flushes subnormal numbers to zero
    _libc.fesetenv(_USUAL_MODE)
    try:
        with overheard():
            pair.run(np.asarray(a), np.asarray(b), np.asarray(out))
    finally:
        _libc.fesetenv(xlas)


def _on_gpu(pair: Pair, xla_context: Any, results: Any, a: Any, b: Any) -> None:
    from ozaki.cuda.context import returning_scratch

    (out, scratch), stream, device = results, xla_context.stream, a.__dlpack_device__()[1]
    arena = Arena(_address(scratch), scratch.shape[0] * scratch.shape[1])

    def allocator(size: int) -> tuple[int, Any]:
        return arena.take(size) or ((memory := context.pool.malloc(size)).ptr, memory)

    context = adapters.adapter("cupy_arrays").context(device, stream=lambda: stream, allocator=allocator)
    with overheard(), context.entered(), returning_scratch([]), context.operations():
        pair.run(*(context.array(Layout.packed(x.shape, x.dtype, device), _address(x)) for x in (a, b, out)))


def _address(buffer: Any) -> int:
    return buffer.__cuda_array_interface__["data"][0]


class _Lease:
    """Keeps a block of an arena."""


class Arena:
    """Hands out blocks of a buffer, for work on one stream. A block is free once its lease is dropped."""

    def __init__(self, address: int, size: int) -> None:
        self.start, self.end = padded(address, ALIGNMENT), address + size
        self.leases: weakref.WeakKeyDictionary[_Lease, int] = weakref.WeakKeyDictionary()  # to their ends

    def take(self, size: int) -> tuple[int, object] | None:
        address = max(self.leases.values(), default=self.start)
        if address + size > self.end:
            return None
        self.leases[lease := _Lease()] = address + padded(size, ALIGNMENT)
        return address, lease
