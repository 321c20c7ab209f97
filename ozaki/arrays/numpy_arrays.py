"""The adapter for NumPy arrays, and for whatever else can be read as one without losing its meaning."""

import sys

import numpy as np

from ozaki.core.context import HOST, address_of
from ozaki.core.layout import Array
from ozaki.core.library import Description, Library

_OVERRIDE_HOOKS = "__array_ufunc__", "__array_function__"
# These packages define the hooks, but multiply as NumPy does once `pandas_labels.check_labels` has passed.
_CONTAINER_PACKAGES = "pandas", "dask"


class NumPy(Library):
    """Adapts NumPy arrays, and also numbers, lists, pandas objects and Dask arrays, by converting them."""

    def describe(self, value: Array) -> Description:
        """Returns the key, the address and the owner of the value, read as a NumPy array."""
        array = value if type(value) is np.ndarray else _as_array(value)
        if array.dtype.kind not in "fciubOm" and not np.can_cast(array.dtype, float):
            raise TypeError(f"an operand must hold numbers, not {array.dtype}")
        key = self, array.shape, array.strides, array.dtype, None, array.flags.aligned
        return key, address_of(array), array

    empty = staticmethod(HOST.empty)

    def refusal_to_write(self, value: Array) -> str | None:
        """Returns why the array cannot be written to, or None if it can."""
        return None if np.asarray(value).flags.writeable else "it is read-only"

    def has_own_arithmetic(self, value: Array) -> bool:
        """Returns whether the value's class overrides NumPy's functions, as one with units does."""
        if type(value) is np.ndarray:
            return False
        overrides = any(
            getattr(type(value), hook, None) not in (None, getattr(np.ndarray, hook))
            for hook in _OVERRIDE_HOOKS
        )
        return overrides and container_package(value) is None and not is_sparse(value)


NUMPY = NumPy()


def _as_array(value: Array) -> np.ndarray:
    """Converts a value to a plain NumPy array, or raises if that would lose some of its meaning."""
    if NUMPY.has_own_arithmetic(value):
        raise TypeError(f"a {_class_name(value)} has arithmetic of its own, which this call would lose")
    array = np.asarray(materialized(value))
    if array.dtype == object and not array.ndim and not hasattr(array.item(), "__mul__"):
        raise TypeError(f"an operand must hold numbers, but is a {_class_name(value)}")
    return array


def materialized(value: Array) -> Array:
    """Computes a Dask array, turns a list or a tuple into a NumPy array, and returns other values unchanged.

    Raises if the value is sparse, or has masked entries.
    """
    if is_sparse(value):
        raise TypeError(f"an operand is sparse ({_class_name(value)}): make it dense, or use its own product")
    if container_package(value) == "dask":
        value = value.compute()
    _refuse_masks_and_tangents(value)
    return np.asarray(value) if isinstance(value, list | tuple) else value


def check_unrounded(value: Array) -> None:
    """Raises if the value is a list or a tuple with integers that `numpy.asarray` would round.

    NumPy converts to floats when no one integer type holds all the entries.
    """
    if not isinstance(value, list | tuple):
        return
    array = np.asarray(value)
    if array.dtype.kind in "fc" and ((array != np.asarray(value, object)) & np.isfinite(array)).any():
        raise ValueError('accuracy="exact" cannot take integers that float64 would round')


def _refuse_masks_and_tangents(value: Array) -> None:
    """Raises if the value, or an item of a nested list, has a mask or a tangent. NumPy would drop those."""
    if isinstance(value, list | tuple):
        for item in value:
            _refuse_masks_and_tangents(item)
    elif np.ma.is_masked(value):
        raise ValueError("an operand has masked entries, which would count: fill them, or use numpy.ma.dot")
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())) and _has_tangent(value):
        raise TypeError("a list holds tensors with a tangent, which would be lost: stack them")


def _has_tangent(tensor: Array) -> bool:
    """Returns whether a PyTorch tensor carries a forward-mode derivative."""
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _class_name(value: object) -> str:
    """Returns the name of the value's class, with its module, for use in an error message."""
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def is_sparse(value: object) -> bool:
    """Returns whether the value's class, or a base of it, comes from a package or module named `sparse`."""
    return any("sparse" in base.__module__.split(".") for base in type(value).__mro__)


def container_package(value: object) -> str | None:
    """Returns "pandas" or "dask" if the value's class, or a base of it, comes from there. Otherwise None."""
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((package for package in packages if package in _CONTAINER_PACKAGES), None)


def as_numpy_would(result: Array, *operands: Array) -> Array:
    """Returns a result in the class that NumPy would give it. Other libraries' arrays are left alone.

    A result without axes becomes a scalar. Any other takes the subclass of `ndarray` that has the highest
    `__array_priority__` among the operands.
    """
    if type(result) is not np.ndarray:
        return result
    if not result.ndim:
        return result[()]
    subclassed = [x for x in operands if isinstance(x, np.ndarray) and type(x) is not np.ndarray]
    foremost = max(subclassed, key=lambda operand: operand.__array_priority__, default=None)
    if foremost is None or (isinstance(foremost, np.matrix) and result.ndim > 2):
        return result
    return foremost.__array_wrap__(result)
