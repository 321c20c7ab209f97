"""Finds the library that a value belongs to, and the library that makes a call's result."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar, overload

import numpy as np

from ozaki.arrays import raw_pointers
from ozaki.arrays.library import Framework, Memory
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import Context
from ozaki.core.layout import Array, Device, DType, Layout, Sizes, one_device
from ozaki.core.library import ArrayKey, Description, Library, split_key
from ozaki.core.raw import Raw

if TYPE_CHECKING:
    from ozaki.arrays.cupy_arrays import CuPy

# A describer works like `Library.describe`, except that the key of a `Memory` is empty.
Describer: TypeAlias = Callable[[Array], tuple[ArrayKey | tuple[()], int, Array]]

Result = TypeVar("Result")


def cache_by_type(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates a function whose arguments are classes, so that it remembers its results."""
    return functools.lru_cache(maxsize=128)(function)


@overload
def adapter(module: Literal["cupy_arrays"]) -> "CuPy": ...
@overload
def adapter(module: Literal["torch_tensors"]) -> Framework: ...
@overload
def adapter(module: str) -> Library: ...
def adapter(module: str) -> Library:
    """Returns the adapter in this module of `ozaki.arrays`. The first call imports its array library."""
    return importlib.import_module(f"ozaki.arrays.{module}").LIBRARY


@cache_by_type
def library_of_type(cls: type) -> Library | None:
    """Returns the adapter for the arrays of a class, or None if it is not a known class of arrays."""
    if cls is Raw:
        return raw_pointers.LIBRARY
    # Classes are recognized by name, so that no library is imported only to be compared with.
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__}
    if ("torch", "Tensor") in bases:
        return adapter("torch_tensors")
    if ("cupy", "ndarray") in bases:
        return adapter("cupy_arrays")
    is_from_jax = any(package in ("jax", "jaxlib") for package, _ in bases)
    is_literal = issubclass(cls, np.ndarray | int | float | complex)  # JAX has subclasses of these.
    if is_from_jax and not is_literal and "sparse" not in cls.__module__:
        return adapter("jax_arrays")
    return NUMPY if ("numpy", "ndarray") in bases else None


def library_of(value: object) -> Library:
    """Returns the adapter for any value. Lists, numbers and unknown objects on the host get NumPy's."""
    library = library_of_type(type(value))
    return library or (adapter("cupy_arrays") if hasattr(value, "__cuda_array_interface__") else NUMPY)


def is_array_of(library: Library, value: object) -> bool:
    """Returns whether the value is one of a library's own arrays, and not merely one that it can read."""
    if library_of_type(type(value)) is library:
        return True
    # NumPy's adapter also reads lists, and each subclass of `Tensor` has an adapter of its own.
    return library is not NUMPY and type(library_of(value)) is type(library)


def is_tensor(value: object) -> bool:
    """Returns whether the value is a PyTorch tensor."""
    return library_of(value).namespace == "torch"


@cache_by_type
def are_plain(*classes: type) -> bool:
    """Returns whether no value of these classes can have a gradient, labels, a mask or its own arithmetic."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", None)
    return {*classes} <= {type(None), int, float, complex, list, np.ndarray, cupy_array, Raw}


def describe(value: Array) -> Description:
    """Returns the key, the address and the owner of any library's array, as `Library.describe` does."""
    return library_of(value).describe(value)


@cache_by_type
def describer(cls: type) -> Describer:
    """Returns the function that describes the values of a class, which saves finding each one's library."""
    if cls is Memory:
        return lambda memory: ((), memory.address, memory)
    library = library_of_type(cls)
    return library.describe if library else describe


def layout_of(value: Array) -> Layout:
    """Returns the layout of any library's array. Raises for a value that `describe` refuses."""
    key, _address, _owner = describe(value)
    _library, layout = split_key(key)
    return layout


def raw_of(array: Array) -> Raw:
    """Returns any library's array by its address. The caller must keep the array."""
    key, address, _owner = describe(array)
    library, layout = split_key(key)
    return Raw(address, layout, library)


def dtype_of(value: Array) -> DType:
    """Returns `layout_of(value).dtype`, without the cost of making a layout."""
    key, _address, _owner = describe(value)
    _library, _shape, _strides, dtype, _device, _aligned = key
    return dtype


def array_of(value: Array) -> Array:
    """Returns the value as a NumPy array, a CuPy array or a tensor. Raises if `describe` refuses it."""
    _key, _address, owner = describe(value)
    return owner


def shape_of(value: Array) -> Sizes:
    """Returns the shape of any operand, even a list or a traced array, as a plain tuple."""
    shape = getattr(value, "shape", None)
    if type(shape) is tuple:
        return shape
    return layout_of(value).shape if shape is None else library_of(value).shape_of(value)


def result_library_and_context(operands: Iterable[tuple[Library, Device]]) -> tuple[Library, Context]:
    """Returns the library that makes a call's result, and the context that the call runs in.

    If any operand is on a GPU, only the operands on that GPU count. The contexts of their other libraries
    become the partners of the one returned, so that the call waits for their streams too.
    """
    distinct = dict.fromkeys(operands)
    device = one_device(operand_device for _, operand_device in distinct)
    libraries = [library for library, operand_device in distinct if operand_device == device]
    chosen = functools.reduce(lambda earlier, later: later if later.outranks(earlier) else earlier, libraries)
    context = chosen.context(device)
    context.partners = [library.context(device) for library in libraries if type(library) is not type(chosen)]
    return chosen, context
