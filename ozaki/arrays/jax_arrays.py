"""JAX arrays, lent to NumPy or CuPy through DLPack. Imported only once there is one."""

import sys
import weakref
from functools import partial
from typing import Any

import jax
import numpy as np

from ozaki.arrays import door
from ozaki.arrays.library import Description, Library
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Device, Layout
from ozaki.core.site import Site

SCRATCH_SIZES = 16  # in each octave: JAX compiles the making of every new shape


class Jax(Library):
    namespace = "jax.numpy"
    row_major = True

    def describe(self, value: Any) -> Description:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("ozaki takes concrete JAX arrays: call it outside jax.jit, jax.grad and jax.vmap")
        if len(value.devices()) > 1:
            raise ValueError("a JAX array is spread over several devices; move it to one")
        if getattr(value.dtype, "isbuiltin", 2) == 2:  # JAX's own, such as bfloat16 or a random key
            raise TypeError(f"a JAX array of type {value.dtype} cannot be used in this call: cast it")
        (device,) = value.devices()
        if device.platform == "cpu":
            (_, *layout), address, lent = NUMPY.describe(np.from_dlpack(value))
        else:
            cupy = door.adapter("cupy_arrays").site(device.local_hardware_id).xp
            with cupy.cuda.Device(device.local_hardware_id):
                (_, *layout), address, lent = door.describe(cupy.from_dlpack(value))
        return (self, *layout), address, lent

    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        if jax.dtypes.canonicalize_dtype(layout.dtype) != layout.dtype:
            raise TypeError(f"the result is {layout.dtype}, which JAX would truncate; set jax_enable_x64")
        if layout.device is None:
            return NUMPY.empty(layout, order)
        with jax.ensure_compile_time_eval():
            array = jax.numpy.empty(layout.shape or (1,), layout.dtype, device=_device(layout.device))
        return self.describe(array)[1], array  # nobody else has seen it, so it may still be written to

    def deliver(self, array: Any, layout: Layout) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array) if layout.device is None else array.reshape(layout.shape)

    def site(self, device: Device) -> Site:
        if device is None:
            return Site()
        # JAX knows nothing of our stream, and may reuse an operand's memory as soon as we return.
        return door.adapter("cupy_arrays").site(device, allocator=partial(_allocate, device), waits=True)

    def refusal_to_write(self, value: Any) -> str | None:
        return "JAX arrays are immutable"


LIBRARY = Jax()


def _device(number: int) -> Any:
    return next(each for each in jax.local_devices(backend="gpu") if each.local_hardware_id == number)


def _allocate(device: int, size: int) -> tuple[int, Any]:
    step = max(2 ** size.bit_length() // (2 * SCRATCH_SIZES), 2**16)
    layout = Layout.packed((-(-size // step), step), np.dtype("B"), device)
    pool = _device(device).memory_stats()
    if pool and layout.size > pool["bytes_limit"] - pool["bytes_in_use"]:
        raise MemoryError("JAX's pool is full")  # its allocator would wait ten seconds before it said so
    _, address, lent = LIBRARY.describe(array := LIBRARY.empty(layout, "C")[1])
    stream = sys.modules["cupy"].cuda.get_current_stream()
    weakref.finalize(lent, lambda _: stream.synchronize(), array)  # which keeps the array until then
    return address, lent
