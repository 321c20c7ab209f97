"""Runs a product inside a compiled XLA program, which calls ozaki back with its buffers and its stream."""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ozaki.api.frameworks.forecast import native_report, scratch_bytes
from ozaki.api.frameworks.pair import Pair
from ozaki.api.frameworks.xla_worker import off_main_thread
from ozaki.arrays import adapters, jax_internals
from ozaki.arrays.jax_arrays import LIBRARY
from ozaki.core.layout import Array, Device, Layout
from ozaki.core.settings import ALIGNMENT
from ozaki.planning.tiling import padded
from ozaki.report import Report, patching_threads, publish

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
_FloatingPointMode = ctypes.c_uint64 * 64  # This is larger than the `fenv_t` of any platform.
_USUAL_MODE = _FloatingPointMode()
_libc.fegetenv(_USUAL_MODE)

buffer_callback = partial(jax_internals.buffer_callback, wrap=off_main_thread)


class ExecutionContext(Protocol):
    """Describes the first argument that XLA gives to a callback."""

    stream: int


def staged(pair: Pair, device: Device, is_recorded: bool, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the product in JAX's own primitives: XLA's product if it is native, or else a callback.

    With `is_recorded`, a native product is followed by a callback that publishes its report.
    """
    result = jax.ShapeDtypeStruct(pair.result_shape(a.shape, b.shape), pair.dtype)
    if not (a.size and b.size):
        return jnp.zeros(result.shape, result.dtype)
    # A patch would catch XLA's product, and apply its own options to it.
    may_delegate = a.dtype == b.dtype == pair.dtype and not patching_threads
    if may_delegate and (report := native_report(pair, a.shape, b.shape, device)):
        native = LIBRARY.product(pair.left, pair.right, pair.out)(a, b)
        with_report = buffer_callback(partial(_publish_report, report), result, input_output_aliases={0: 0})
        return with_report(native) if is_recorded else native
    if device is None:
        return buffer_callback(partial(_run_on_cpu, pair), result)(a, b)
    size = scratch_bytes(pair, *(Layout.packed(x.shape, x.dtype, device) for x in (a, b))) + ALIGNMENT
    # The scratch has two axes, because parts of XLA index an axis with 32 bits.
    scratch = jax.ShapeDtypeStruct((-(-size // ALIGNMENT), ALIGNMENT), np.uint8)
    out, _scratch = buffer_callback(partial(_run_on_gpu, pair), (result, scratch))(a, b)
    return out


def _publish_report(report: Report, *_: object) -> None:
    """Publishes the report of a product that XLA has just made itself."""
    publish(report)


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Restores the usual floating-point mode for a block, since XLA's threads flush subnormal numbers."""
    xla_mode = _FloatingPointMode()
    _libc.fegetenv(xla_mode)
    _libc.fesetenv(_USUAL_MODE)
    try:
        yield
    finally:
        _libc.fesetenv(xla_mode)


def _run_on_cpu(pair: Pair, xla_context: ExecutionContext, out: Array, a: Array, b: Array) -> None:
    """Computes the product of XLA's host buffers `a` and `b` into its buffer `out`."""
    with keeping_subnormals():
        pair.run(np.asarray(a), np.asarray(b), np.asarray(out))


def _run_on_gpu(
    pair: Pair, xla_context: ExecutionContext, results: tuple[Array, Array], a: Array, b: Array
) -> None:
    """Computes the product of XLA's GPU buffers on its stream. `results` are the output and the scratch."""
    from ozaki.cuda.context import returning_scratch

    out, scratch = results
    stream = xla_context.stream
    _device_type, device = a.__dlpack_device__()
    arena = Arena(gpu_address(scratch), scratch.shape[0] * scratch.shape[1])

    def allocator(size: int) -> tuple[int, object]:
        """Takes memory from XLA's scratch, or from CuPy's pool if the scratch has too little left."""
        if block := arena.take(size):
            return block
        memory = context.pool.malloc(size)
        return memory.ptr, memory

    context = adapters.adapter("cupy_arrays").context(device, stream=lambda: stream, allocator=allocator)
    with context.entered(), returning_scratch([]), context.operations():
        pair.run(
            *(context.array(Layout.packed(x.shape, x.dtype, device), gpu_address(x)) for x in (a, b, out))
        )


def gpu_address(buffer: Array) -> int:
    """Returns the address of one of XLA's GPU buffers."""
    address, _is_read_only = buffer.__cuda_array_interface__["data"]
    return address


class _Lease:
    """Keeps a block of an `Arena` in use, for as long as anything refers to it."""


class Arena:
    """Hands out blocks of a buffer, for work on one stream. A block is free once its lease is dropped."""

    def __init__(self, address: int, size: int) -> None:
        self.start = padded(address, ALIGNMENT)
        self.end = address + size
        # This maps each lease that is still held to the address at which its block ends.
        self.leases: weakref.WeakKeyDictionary[_Lease, int] = weakref.WeakKeyDictionary()

    def take(self, size: int) -> tuple[int, object] | None:
        """Returns the address and the lease of a new block after all those in use, or None if none fits."""
        address = max(self.leases.values(), default=self.start)
        if address + size > self.end:
            return None
        lease = _Lease()
        self.leases[lease] = address + padded(size, ALIGNMENT)
        return address, lease
