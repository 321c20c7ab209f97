"""CuPy arrays, and other objects with the CUDA array interface."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from ozaki.arrays.library import Library, Operand
from ozaki.core.layout import Device, Layout
from ozaki.core.site import Site


@functools.cache
def gpu_site() -> Any:
    """The class, whose module imports CuPy."""
    try:
        return importlib.import_module("ozaki.cuda.site").GpuSite
    except ImportError as error:
        raise ImportError("arrays on a GPU need CuPy: install ozaki[cuda12] or ozaki[cuda13]") from error


class CuPy(Library):
    def describe(self, value: Any) -> Operand:
        cupy = gpu_site().xp
        if not isinstance(value, cupy.ndarray):
            value = cupy.asarray(value)
        memory, dtype = value.data, value.dtype
        layout = Layout(value.shape, value.strides, dtype, memory.device_id, not memory.ptr % dtype.itemsize)
        return Operand(layout, memory.ptr, value, self, layout.device)

    def empty(self, layout: Layout, order: str) -> Operand:
        array = sys.modules["cupy"].empty(layout.shape, layout.dtype, order)
        return Operand(layout, array.data.ptr, array, self, layout.device)

    def site(self, device: Device) -> Site:
        return gpu_site()(device)


CUPY = CuPy()
