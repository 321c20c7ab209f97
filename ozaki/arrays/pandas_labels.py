"""Checks the labels of pandas operands, which ozaki multiplies by position. It does not import pandas."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ozaki.arrays.numpy_arrays import container_package
from ozaki.core.layout import Array

if TYPE_CHECKING:
    from pandas import Index


def labels_of(value: Array) -> Sequence["Index"]:
    """Returns the index of each axis of a pandas object, or of an operand that was prepared from one.

    Any other value has none.
    """
    return getattr(value, "axes" if container_package(value) == "pandas" else "_prepared_labels", ())


def check_labels(values: Iterable[Array], axis_names: Iterable[Sequence[str]], strict: bool = False) -> None:
    """Raises if two axes would be paired by position where pandas would align them by their labels.

    `axis_names` names each value's axes, and axes of the same name are paired. Unless the check is `strict`,
    axes that share no label at all may be paired by position.
    """
    first_seen: dict[str, Index] = {}
    for value, names in zip(values, axis_names, strict=True):
        for name, labels in zip(names, labels_of(value), strict=False):
            other = first_seen.setdefault(name, labels)
            if not other.equals(labels) and (strict or labels.isin(other).any()):
                raise ValueError("the operands' pandas labels are not aligned: reindex one, or pass values")
