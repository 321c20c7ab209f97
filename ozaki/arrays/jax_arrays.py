"""JAX arrays, lent to NumPy or CuPy through DLPack. Imported only once there is one."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import jax
import numpy as np

from ozaki.arrays.cupy_arrays import CUPY, gpu_site
from ozaki.arrays.library import Library, Operand
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Device, Layout
from ozaki.core.site import HOST, Site

SCRATCH_SIZES = 16  # in each octave: JAX compiles the making of every new shape


class Jax(Library):
    namespace = "jax.numpy"
    row_major = True

    def describe(self, value: Any) -> Operand:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("ozaki takes concrete JAX arrays: call it outside jax.jit, jax.grad and jax.vmap")
        if len(value.devices()) > 1:
            raise ValueError("a JAX array is spread over several devices; move it to one")
        if getattr(value.dtype, "isbuiltin", 0) != 1:
            raise TypeError(f"a JAX array of type {value.dtype} cannot be used in this call: cast it")
        (device,) = value.devices()
        if device.platform == "cpu":
            return NUMPY.describe(np.from_dlpack(value))._replace(library=self)
        cupy = gpu_site().xp
        with cupy.cuda.Device(device.local_hardware_id):
            return CUPY.describe(cupy.from_dlpack(value))._replace(library=self)

    def empty(self, layout: Layout, order: str) -> Operand:
        if jax.dtypes.canonicalize_dtype(layout.dtype) != layout.dtype:
            raise TypeError(f"the result is {layout.dtype}, which JAX would truncate; set jax_enable_x64")
        if layout.device is None:
            return NUMPY.empty(layout, order)._replace(library=self)
        # Nobody else has seen this array, so it may still be written to.
        array = _empty(layout.shape or (1,), layout.dtype, layout.device)
        return Operand(layout, self.describe(array).address, array, self, layout.device)

    def deliver(self, result: Operand) -> Any:
        with jax.ensure_compile_time_eval():
            if result.home is None:
                return jax.dlpack.from_dlpack(result.value)
            return result.value if result.layout.shape else result.value[0]

    def site(self, device: Device) -> Site:
        if device is None:
            return HOST
        site = gpu_site()(device, None, functools.partial(_allocate, device))
        site.waits = True  # JAX knows nothing of our stream, and may reuse an operand's memory at once
        return site

    def refusal_to_write(self, value: Any) -> str | None:
        return "JAX arrays are immutable"


JAX = Jax()


def _device(number: int) -> Any:
    return next(each for each in jax.local_devices(backend="gpu") if each.local_hardware_id == number)


def _empty(shape: tuple[int, ...], dtype: Any, device: int) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.numpy.empty(shape, dtype, device=_device(device))


def _allocate(device: int, size: int) -> tuple[Any, int]:
    step = max(2 ** size.bit_length() // (2 * SCRATCH_SIZES), 2**16)
    steps = -(-size // step)
    # JAX's allocator waits ten seconds before it gives up.
    pool = _device(device).memory_stats() or {}
    if steps * step > pool.get("bytes_limit", np.inf) - pool.get("bytes_in_use", 0):
        raise MemoryError("JAX's pool is full")
    array = _empty((steps, step), np.uint8, device)
    lent = JAX.describe(array)
    stream = gpu_site().xp.cuda.get_current_stream()
    weakref.finalize(lent.value, lambda _: stream.synchronize(), array)  # which keeps the array until then
    return lent.value, lent.address
