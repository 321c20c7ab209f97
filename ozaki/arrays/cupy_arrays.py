"""The adapter for CuPy arrays, and for other objects with the CUDA array interface.

It is imported only once a call has an array on a GPU.
"""

from collections.abc import Callable
from typing import TypedDict, Unpack

from ozaki.core.layout import Array, Device, Layout
from ozaki.core.library import Description, Library

try:
    import cupy

    from ozaki.cuda.context import GpuContext
except ImportError as error:
    raise ImportError("arrays on a GPU need CuPy: install ozaki[cuda12] or ozaki[cuda13]") from error


class ContextOverrides(TypedDict, total=False):
    """Lists the attributes of a `GpuContext` that another library can supply in place of CuPy's."""

    stream: Callable[[], int]
    allocator: Callable[[int], tuple[int, object]]
    blas_handle: Callable[[], int]
    waits: bool


class CuPy(Library):
    """Adapts CuPy. The adapters of PyTorch and JAX also make their GPU contexts through it."""

    def describe(self, value: Array) -> Description:
        """Returns the key, the address and the owner of the value, read as a CuPy array."""
        array = value if isinstance(value, cupy.ndarray) else cupy.asarray(value)
        memory = array.data
        address = memory.ptr
        dtype = array.dtype
        aligned = not address % dtype.itemsize
        return (self, array.shape, array.strides, dtype, memory.device_id, aligned), address, array

    def empty(self, layout: Layout, order: str) -> tuple[int, Array]:
        """Allocates a CuPy array on the current GPU. Returns its address and the array."""
        array = cupy.ndarray(layout.shape, layout.dtype, None, None, order)
        return array.data.ptr, array

    def context(self, device: Device, **others: Unpack[ContextOverrides]) -> GpuContext:
        """Returns a new context on the GPU, which uses CuPy's stream and allocator unless given others."""
        return GpuContext(device, **others)


LIBRARY = CuPy()
