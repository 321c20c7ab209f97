"""What the rest of ozaki needs from an array library."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

from ozaki.core.layout import Device, Layout
from ozaki.core.site import HOST, Site
from ozaki.engine.prepared import Encoded


class Operand(NamedTuple):
    layout: Layout
    address: int
    value: Any  # keeps the memory; a NumPy or CuPy array, unless the library is PyTorch
    library: Library
    home: Device  # where results go: the layout's device, unless a host array was prepared on a GPU
    encoded: Encoded | None = None
    parts: tuple[tuple[str, int], ...] = ()  # the addresses of what is encoded, by the ends of their names


class Library(abc.ABC):
    namespace: str | None = None  # of its own products, if it is not NumPy or CuPy
    row_major = False  # whether it has no other order

    @abc.abstractmethod
    def describe(self, value: Any) -> Operand:
        """Or an error that names what about the value would be lost."""

    @abc.abstractmethod
    def empty(self, layout: Layout, order: str) -> Operand:
        """A new array from this library's allocator, for a layout that is packed in this order."""

    def site(self, device: Device) -> Site:
        return HOST

    def deliver(self, result: Operand) -> Any:
        """What the caller gets for an array from `empty`."""
        return result.value

    def has_own_arithmetic(self, value: Any) -> bool:
        """Whether the library leaves products to the value's class, as for one with units."""
        return False

    def refusal_to_write(self, value: Any) -> str | None:
        return None

    def note_write(self, value: Any) -> None:  # noqa: B027
        """Called once a caller's array has been written to."""
