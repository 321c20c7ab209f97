"""NumPy arrays, and whatever else can be read as one without losing its meaning."""

import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ozaki.arrays.library import Description, Library
from ozaki.core.context import HOST, address_of

_HOOKS = "__array_ufunc__", "__array_function__"
_JUST_VALUES = ("pandas", "dask")  # once `check_labels` has passed


class NumPy(Library):
    def describe(self, value: Any) -> Description:
        array = value if type(value) is np.ndarray else _as_array(value)
        if array.dtype.kind not in "fciubOm" and not np.can_cast(array.dtype, float):
            raise TypeError(f"an operand must hold numbers, not {array.dtype}")
        kind = self, array.shape, array.strides, array.dtype, None, array.flags.aligned
        return kind, address_of(array), array

    empty = staticmethod(HOST.empty)

    def refusal_to_write(self, value: Any) -> str | None:
        return None if np.asarray(value).flags.writeable else "it is read-only"

    def has_own_arithmetic(self, value: Any) -> bool:
        if type(value) is np.ndarray:
            return False
        overrides = any(getattr(type(value), x, None) not in (None, getattr(np.ndarray, x)) for x in _HOOKS)
        return overrides and _package(value) not in _JUST_VALUES and not is_sparse(value)


NUMPY = NumPy()


def _as_array(value: Any) -> Any:
    if NUMPY.has_own_arithmetic(value):
        raise TypeError(f"a {_name(value)} has arithmetic of its own, which this call would lose")
    array = np.asarray(whole(value))
    if array.dtype == object and not array.ndim and not hasattr(array.item(), "__mul__"):
        raise TypeError(f"an operand must hold numbers, but is a {_name(value)}")
    return array


def whole(value: Any) -> Any:
    """The value, with a list or a Dask array as a NumPy array; or an error if it has holes."""
    if is_sparse(value):
        raise TypeError(f"an operand is sparse ({_name(value)}): make it dense, or use its own product")
    _check_items(value := value.compute() if _package(value) == "dask" else value)
    return np.asarray(value) if isinstance(value, list | tuple) else value


def check_unrounded(value: Any) -> None:
    """NumPy makes floats of a list whose integers fit no one type."""
    is_inexact = isinstance(value, list | tuple) and (array := np.asarray(value)).dtype.kind in "fc"
    if is_inexact and ((array != np.asarray(value, object)) & np.isfinite(array)).any():
        raise ValueError('accuracy="exact" cannot take integers that float64 would round')


def _check_items(value: Any) -> None:
    """For what `numpy.asarray` would drop."""
    if isinstance(value, list | tuple):
        for item in value:
            _check_items(item)
    elif np.ma.is_masked(value):
        raise ValueError("an operand has masked entries, which would count: fill them, or use numpy.ma.dot")
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())) and _has_tangent(value):
        raise TypeError("a list holds tensors with a tangent, which would be lost: stack them")


def _has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def labels_of(value: Any) -> Sequence[Any]:
    return getattr(value, "axes" if _package(value) == "pandas" else "_prepared_labels", ())


def is_sparse(value: object) -> bool:
    return any("sparse" in kind.__module__.split(".") for kind in type(value).__mro__)


def _package(value: object) -> str | None:
    packages = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((package for package in packages if package in _JUST_VALUES), None)


def check_labels(values: Iterable[Any], terms: Iterable[Sequence[Hashable]], strict: bool = False) -> None:
    """Refuse to pair the axes of pandas objects by position where pandas would go by their labels.

    `terms` name each value's axes. Unless `strict`, axes that share no label at all are taken by position.
    """
    seen: dict[Hashable, Any] = {}
    for value, term in zip(values, terms, strict=True):
        for name, labels in zip(term, labels_of(value), strict=False):
            other = seen.setdefault(name, labels)
            if not other.equals(labels) and (strict or labels.isin(other).any()):
                raise ValueError("the operands' pandas labels are not aligned: reindex one, or pass values")


def as_numpy_would(result: Any, *values: Any) -> Any:
    """The result as a scalar, or as the foremost subclass of ndarray among the values."""
    if type(result) is np.ndarray and not result.ndim:
        return result[()]
    subclasses = [each for each in values if isinstance(each, np.ndarray) and type(each) is not np.ndarray]
    foremost = max(subclasses, key=lambda value: value.__array_priority__, default=None)
    fits = type(result) is np.ndarray and not (isinstance(foremost, np.matrix) and result.ndim > 2)
    return foremost.__array_wrap__(result) if fits and foremost is not None else result
