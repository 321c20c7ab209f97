"""JAX arrays, lent to NumPy or CuPy through DLPack. Imported only once there is one."""

import importlib
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from ozaki.arrays import adapters
from ozaki.arrays.jax_internals import Tracer
from ozaki.arrays.library import Description, Framework, Placed
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import Context
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import EMULATED, Device, DType, Layout

SCRATCH_SIZES = 16  # in each octave: JAX compiles the making of every new shape
ONE_DEVICE = (
    "ozaki does not support JAX arrays that are sharded or spread over several devices, "
    "nor shard_map and pmap; move the operands to one device"
)


class Jax(Framework):
    namespace, xp = "jax.numpy", jax.numpy
    row_major = True

    def describe(self, value: Any) -> Description:
        if self.is_transformed(value):
            raise TypeError(
                "only matmul, einsum, tensordot and dot take traced JAX arrays, as operands: "
                "make this call outside jax.jit, jax.grad and jax.vmap"
            )
        if len(value.devices()) > 1:
            raise ValueError(ONE_DEVICE)
        self.type_of(value)
        (device,) = value.devices()
        if device.platform == "cpu":
            (_, *layout), address, lent = NUMPY.describe(np.from_dlpack(value))
        else:
            cupy = adapters.adapter("cupy_arrays").context(device.local_hardware_id).xp
            with cupy.cuda.Device(device.local_hardware_id):
                (_, *layout), address, lent = adapters.describe(cupy.from_dlpack(value))
        return (self, *layout), address, lent

    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        check_type(layout.dtype)
        if layout.device is None:
            return NUMPY.empty(layout, order)
        with jax.ensure_compile_time_eval():
            array = jax.numpy.empty(layout.shape or (1,), layout.dtype, device=_device(layout.device))
        return self.describe(array)[1], array  # nobody else has seen it, so it may still be written to

    def deliver(self, array: Any, layout: Layout) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array) if layout.device is None else array.reshape(layout.shape)

    def context(self, device: Device) -> Context:
        if device is None:
            return Context()
        # JAX knows nothing of our stream, and may reuse an operand's memory as soon as we return.
        return adapters.adapter("cupy_arrays").context(
            device, allocator=partial(_allocate, device), waits=True
        )

    def operator(self) -> Callable[..., Any]:
        if jax.__version_info__ < (0, 7, 2):  # the first that can trace again for each block of options
            raise RuntimeError(
                f"under jax.jit, jax.grad, jax.vmap and other transformations, ozaki needs JAX 0.7.2 or "
                f"later, but this is {jax.__version__}: upgrade JAX, or make this call outside them"
            )
        return importlib.import_module("ozaki.api.frameworks.jax_primitive").product

    def refusal_to_write(self, value: Any) -> str | None:
        return "JAX arrays are immutable"

    def is_transformed(self, value: Any) -> bool:
        return isinstance(value, Tracer)

    def type_of(self, value: Any) -> DType:
        if getattr(value.dtype, "isbuiltin", 2) == 2:  # JAX's own, such as bfloat16 or a random key
            raise TypeError(f"a JAX array of type {value.dtype} cannot be used in this call: cast it")
        return value.dtype

    def device_of(self, value: Any) -> Device:
        return None  # JAX moves constants to where the program runs

    def adopt(self, value: Any, device: Device, copy: bool = True) -> Any:
        if adapters.library_of(value) is self:
            return value
        (*_, dtype, home, _), _, array = adapters.describe(value)
        check_type(dtype := dtype.newbyteorder("="))
        if home is None:
            return jax.numpy.asarray(np.asarray(array).astype(dtype, copy=copy))
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array.clone() if adapters.is_tensor(array) else array.copy())

    def cast(self, value: Any, dtype: DType) -> Any:
        check_type(dtype)
        return value.astype(dtype)

    def activated(self, value: Any, activation: Activation) -> Any:
        # The derivative of `maximum` is a half at zero.
        return jax.nn.relu(value) if activation == "relu" else activated(jax.numpy, value, activation)

    def placed(self, a: Any, b: Any) -> Placed | None:
        if isinstance(a, Tracer) or isinstance(b, Tracer):
            return None
        return _placed(a.dtype, b.dtype, a.sharding, b.sharding, jax.config.jax_enable_x64)

    def product(self, left: str, right: str, out: str) -> Callable[[Any, Any], Any]:
        return jax.jit(partial(jax.numpy.einsum, f"{left},{right}->{out}", precision="highest"))


LIBRARY = Jax()


@lru_cache
def _placed(dtype: DType, other_type: DType, sharding: Any, other: Any, has_doubles: bool) -> Placed | None:
    device, *others = sharding.device_set | other.device_set
    if others or dtype != other_type or dtype not in EMULATED or not has_doubles:
        return None
    return dtype, None if device.platform == "cpu" else device.local_hardware_id


def check_type(dtype: DType) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"this call has {dtype} values, which JAX would truncate; set jax_enable_x64")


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
