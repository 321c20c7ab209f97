"""Recognizes the operands that ozaki leaves to their own library's `matmul` or `einsum`."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from ozaki.arrays import adapters, numpy_arrays
from ozaki.core.layout import EMULATED, Array
from ozaki.core.settings import Settings

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)
_DOUBLE_BITS = 53


def required_by(settings: Settings, out: Array | None, *values: Array) -> ModuleType | None:
    """Returns the module (`numpy`, `torch` or `jax.numpy`) that must multiply these values itself, or None.

    PyTorch and JAX multiply their arrays of types that are not emulated, unless an exact product of
    floating-point numbers is wanted. An array whose class has its own arithmetic also goes to its library,
    unless the call has an `out` or asks for more than double precision.
    """
    for value in values:
        library = adapters.library_of(value)
        if library.namespace and str(value.dtype).removeprefix("torch.") not in _EMULATED_NAMES:
            if settings.accuracy != "exact" or not _has_floating_point(values):
                return importlib.import_module(library.namespace)
        elif out is None and library.has_own_arithmetic(value) and not settings.exceeds(_DOUBLE_BITS):
            return importlib.import_module(library.namespace or "numpy")
    return None


def _has_floating_point(values: Sequence[Array]) -> bool:
    """Returns whether any of the values has a real or complex floating-point dtype, in any library."""
    type_names = [str(getattr(value, "dtype", "")) for value in values]
    return any("float" in name or "complex" in name for name in type_names)


def operands(*values: Array) -> list[Array]:
    """Returns the values as they are handed to their library, with lists and Dask arrays as NumPy arrays."""
    return [
        numpy_arrays.materialized(value) if adapters.library_of(value) is numpy_arrays.NUMPY else value
        for value in values
    ]
