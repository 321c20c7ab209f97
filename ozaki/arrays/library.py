"""What the rest of ozaki needs from an array library."""

import abc
from typing import Any, NamedTuple, TypeAlias

from ozaki.core.layout import Device, Layout
from ozaki.core.site import Site

# The library and the fields of a Layout; the address; and what keeps the memory, which is a NumPy or CuPy
# array unless it is a tensor. They are plain tuples because every call makes them.
Description: TypeAlias = tuple[tuple[Any, ...], int, Any]


class Memory(NamedTuple):
    """Bytes that stand among the operands only for their address."""

    address: int
    owner: Any


class Library(abc.ABC):
    namespace: str | None = None  # of its own products, if it is not NumPy or CuPy
    row_major = False  # whether it has no other order

    @abc.abstractmethod
    def describe(self, value: Any) -> Description:
        """Or an error that names what about the value would be lost."""

    @abc.abstractmethod
    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        """A new array from this library's allocator, packed in this order, after its address."""

    def site(self, device: Device) -> Site:
        return Site()

    def deliver(self, array: Any, layout: Layout) -> Any:
        """What the caller gets for an array from `empty`."""
        return array

    def has_own_arithmetic(self, value: Any) -> bool:
        """Whether the library leaves products to the value's class, as for one with units."""
        return False

    def refusal_to_write(self, value: Any) -> str | None:
        return None

    def written(self, value: Any) -> Any:
        """The caller's array, once it has been written to."""
        return value
