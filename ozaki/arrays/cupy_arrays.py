"""CuPy arrays, and other objects with the CUDA array interface. Imported only once there is one."""

from typing import Any

from ozaki.arrays.library import Description, Library
from ozaki.core.layout import Device, Layout

try:
    import cupy

    from ozaki.cuda.context import GpuContext
except ImportError as error:
    raise ImportError("arrays on a GPU need CuPy: install ozaki[cuda12] or ozaki[cuda13]") from error


class CuPy(Library):
    def describe(self, value: Any) -> Description:
        array = value if isinstance(value, cupy.ndarray) else cupy.asarray(value)
        address, dtype = (memory := array.data).ptr, array.dtype
        kind = self, array.shape, array.strides, dtype, memory.device_id, not address % dtype.itemsize
        return kind, address, array

    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        array = cupy.ndarray(layout.shape, layout.dtype, None, None, order)
        return array.data.ptr, array

    def context(self, device: Device, **others: Any) -> GpuContext:
        return GpuContext(device, **others)


LIBRARY = CuPy()
