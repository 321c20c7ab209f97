"""The adapter for JAX arrays, which it reads as NumPy or CuPy arrays through DLPack.

It is imported only once a call has a JAX array.
"""

import importlib
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, partial

import jax
import numpy as np

from ozaki.arrays import adapters
from ozaki.arrays.jax_internals import Tracer
from ozaki.arrays.library import Framework, TypeAndDevice
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import Context
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import EMULATED, Array, Device, DType, Layout
from ozaki.core.library import Description, split_key
from ozaki.report import patching_threads

# Scratch memory is rounded up to one of this many sizes between two powers of two, because JAX compiles a
# program for each new shape that it allocates.
SCRATCH_SIZES = 16
_USER_DEFINED = 2  # NumPy's `dtype.isbuiltin` has this value for a type that another package added.
NEEDS_ONE_DEVICE = (
    "ozaki does not support JAX arrays that are sharded or spread over several devices, "
    "nor shard_map and pmap; move the operands to one device"
)


class Jax(Framework):
    """Adapts JAX."""

    namespace = "jax.numpy"
    xp = jax.numpy
    row_major = True

    def describe(self, value: jax.Array) -> Description:
        """Returns the key and the address of a JAX array, and a NumPy or CuPy view that keeps it alive."""
        if self.is_transformed(value):
            raise TypeError(
                "only matmul, einsum, tensordot and dot take traced JAX arrays, as operands: "
                "make this call outside jax.jit, jax.grad and jax.vmap, or call JAX's own function "
                "under `ozaki run` or `ozaki.patch()`, which speed that up inside them"
            )
        if len(value.devices()) > 1:
            raise ValueError(NEEDS_ONE_DEVICE)
        self.type_of(value)  # This raises for a type that NumPy lacks.
        (device,) = value.devices()
        if device.platform == "cpu":
            key, address, view = NUMPY.describe(np.from_dlpack(value))
        else:
            cupy = adapters.adapter("cupy_arrays").context(device.local_hardware_id).xp
            with cupy.cuda.Device(device.local_hardware_id):
                key, address, view = adapters.describe(cupy.from_dlpack(value))
        _library, shape, strides, dtype, gpu, aligned = key
        return (self, shape, strides, dtype, gpu, aligned), address, view

    def empty(self, layout: Layout, order: str) -> tuple[int, Array]:
        """Allocates a NumPy array on the host, or a JAX array on a GPU. Returns its address and the array."""
        check_type(layout.dtype)
        if layout.device is None:
            return NUMPY.empty(layout, order)
        with jax.ensure_compile_time_eval():
            array = jax.numpy.empty(layout.shape or (1,), layout.dtype, device=_device(layout.device))
        # JAX's arrays are immutable, but nobody else has seen this one, so it may still be written to.
        _key, address, _view = self.describe(array)
        return address, array

    def deliver(self, array: Array, layout: Layout) -> jax.Array:
        """Returns an array from `empty` as a JAX array of the layout's shape."""
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array) if layout.device is None else array.reshape(layout.shape)

    def context(self, device: Device) -> Context:
        """Returns a new context. On a GPU it uses JAX's pool, and a call waits for ozaki's kernels."""
        if device is None:
            return Context()
        # JAX knows nothing of our stream, and may reuse an operand's memory as soon as we return.
        return adapters.adapter("cupy_arrays").context(
            device, allocator=partial(_allocate, device), waits=True
        )

    def operator(self) -> Callable[..., jax.Array]:
        """Returns the function that applies ozaki's primitive, or raises if JAX is too old for it."""
        # Earlier versions cannot be made to trace a function again for each block of options.
        if jax.__version_info__ < (0, 7, 2):
            raise RuntimeError(
                f"under jax.jit, jax.grad, jax.vmap and other transformations, ozaki needs JAX 0.7.2 or "
                f"later, but this is {jax.__version__}: upgrade JAX, or make this call outside them"
            )
        return importlib.import_module("ozaki.api.frameworks.jax_primitive").product

    def refusal_to_write(self, value: jax.Array) -> str | None:
        """Returns why the array cannot be written to, which holds for every JAX array."""
        return "JAX arrays are immutable"

    def is_transformed(self, value: jax.Array) -> bool:
        """Returns whether the value is a tracer of `jit`, `grad`, `vmap` or another transformation."""
        return isinstance(value, Tracer)

    def type_of(self, value: jax.Array) -> DType:
        """Returns the array's NumPy dtype, or raises if its type is one that only JAX has."""
        # JAX has types of its own, such as bfloat16 and those of random keys.
        if getattr(value.dtype, "isbuiltin", _USER_DEFINED) == _USER_DEFINED:
            raise TypeError(f"a JAX array of type {value.dtype} cannot be used in this call: cast it")
        return value.dtype

    def device_of(self, value: jax.Array) -> Device:
        """Returns None, since the device of a traced array is not settled yet."""
        return None  # JAX itself moves constants to where the program runs.

    def adopt(self, value: Array, device: Device, copy: bool = True) -> jax.Array:
        """Converts any library's array to a JAX array. Only one on the host can be spared the copy."""
        if adapters.library_of(value) is self:
            return value
        key, _address, array = adapters.describe(value)
        _library, layout = split_key(key)
        dtype = layout.dtype.newbyteorder("=")
        check_type(dtype)
        if layout.device is None:
            return jax.numpy.asarray(np.asarray(array).astype(dtype, copy=copy))
        with jax.ensure_compile_time_eval():
            return jax.dlpack.from_dlpack(array.clone() if adapters.is_tensor(array) else array.copy())

    def cast(self, value: jax.Array, dtype: DType) -> jax.Array:
        """Returns the array converted to this type, or raises if JAX would narrow the type."""
        check_type(dtype)
        return value.astype(dtype)

    def activated(self, value: jax.Array, activation: Activation) -> jax.Array:
        """Returns the result of applying ReLU or GELU to the array, in JAX's operations."""
        # ReLU is not left to `maximum`, whose derivative at zero is a half.
        return jax.nn.relu(value) if activation == "relu" else activated(jax.numpy, value, activation)

    def placed(self, a: jax.Array, b: jax.Array) -> TypeAndDevice | None:
        """Returns the type and the one device that two untraced arrays share, or else None.

        Under a patch it returns None too, since the patch would catch a product that was left to JAX.
        """
        if isinstance(a, Tracer) or isinstance(b, Tracer) or patching_threads:
            return None
        return _shared_type_and_device(a.dtype, b.dtype, a.sharding, b.sharding, jax.config.jax_enable_x64)

    def product(self, left: str, right: str, out: str) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """Returns a jitted `jax.numpy.einsum` for these subscripts, at the highest precision."""
        return jax.jit(partial(jax.numpy.einsum, f"{left},{right}->{out}", precision="highest"))


LIBRARY = Jax()


@lru_cache
def _shared_type_and_device(
    a_type: DType,
    b_type: DType,
    a_sharding: jax.sharding.Sharding,
    b_sharding: jax.sharding.Sharding,
    has_doubles: bool,
) -> TypeAndDevice | None:
    """Returns the emulated type and the one device that two arrays share, or None if they do not.

    It also returns None unless double precision is enabled.
    """
    device, *others = a_sharding.device_set | b_sharding.device_set
    if others or a_type != b_type or a_type not in EMULATED or not has_doubles:
        return None
    return a_type, None if device.platform == "cpu" else device.local_hardware_id


def check_type(dtype: DType) -> None:
    """Raises if JAX would narrow this type, as it does 64-bit ones unless `jax_enable_x64` is set."""
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"this call has {dtype} values, which JAX would truncate; set jax_enable_x64")


def _device(number: int) -> jax.Device:
    """Returns JAX's object for the GPU that has this CUDA number."""
    return next(each for each in jax.local_devices(backend="gpu") if each.local_hardware_id == number)


def _allocate(device: int, size: int) -> tuple[int, Array]:
    """Takes at least `size` bytes of scratch from JAX's pool. Returns their address and their owner."""
    step = max(2 ** size.bit_length() // (2 * SCRATCH_SIZES), 2**16)
    layout = Layout.packed((-(-size // step), step), np.dtype("B"), device)
    pool = _device(device).memory_stats()
    if pool and layout.size > pool["bytes_limit"] - pool["bytes_in_use"]:
        raise MemoryError("JAX's pool is full")  # JAX's allocator would wait ten seconds before it said so.
    _address, array = LIBRARY.empty(layout, "C")
    _key, address, view = LIBRARY.describe(array)
    stream = sys.modules["cupy"].cuda.get_current_stream()
    # The finalizer holds the JAX array until the view is dropped and our stream has finished with it.
    weakref.finalize(view, lambda _: stream.synchronize(), array)
    return address, view
