"""What the rest of ozaki needs from an array library."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from ozaki.core.context import Context
from ozaki.core.job import Activation
from ozaki.core.layout import Device, DType, Layout, Sizes

# The library and the fields of a Layout; the address; and what keeps the memory, which is a NumPy or CuPy
# array unless it is a tensor. They are plain tuples because every call makes them.
Description: TypeAlias = tuple[tuple[Any, ...], int, Any]
Placed: TypeAlias = tuple[DType, Device]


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

    def shape_of(self, value: Any) -> Sizes:
        return tuple(value.shape)

    def context(self, device: Device) -> Context:
        return Context()

    def deliver(self, array: Any, layout: Layout) -> Any:
        """What the caller gets for an array from `empty`."""
        return array

    def outranks(self, other: "Library") -> bool:
        """Returns whether this library makes the result, where its array follows one of the other's."""
        return other.namespace is None and self.namespace is not None

    def has_own_arithmetic(self, value: Any) -> bool:
        """Whether the library leaves products to the value's class, as for one with units."""
        return False

    def is_transformed(self, value: Any) -> bool:
        """Whether the library follows what is done with it, to differentiate, map or compile that."""
        return False

    def refusal_to_write(self, value: Any) -> str | None:
        return None

    def written(self, value: Any) -> Any:
        """The caller's array, once it has been written to."""
        return value


class Framework(Library):
    """A library that transforms programs. All of this is done in its own operations, which it can follow."""

    xp: ModuleType

    @abc.abstractmethod
    def operator(self) -> Callable[..., Any]:
        """Returns the framework's operation for a `Pair`, or raises if the framework is too old."""

    @abc.abstractmethod
    def type_of(self, value: Any) -> DType: ...

    @abc.abstractmethod
    def device_of(self, value: Any) -> Device:
        """None also where that is not settled yet."""

    @abc.abstractmethod
    def adopt(self, value: Any, device: Device, copy: bool = True) -> Any:
        """Any library's array as one of this. Another library's is copied, unless it will never change."""

    @abc.abstractmethod
    def cast(self, value: Any, dtype: DType) -> Any: ...

    @abc.abstractmethod
    def activated(self, value: Any, activation: Activation) -> Any: ...

    @abc.abstractmethod
    def placed(self, a: Any, b: Any) -> Placed | None:
        """If both are dense, have shapes that are known in full, and share a type and a device."""

    @abc.abstractmethod
    def product(self, left: str, right: str, out: str) -> Callable[[Any, Any], Any]:
        """The framework's quickest `einsum` of two operands, in full precision and in C order."""

    def side_by_side(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns adopted arrays that one operation can take. If one holds no values, then none does."""
        return list(arrays)

    def own_types(self) -> AbstractContextManager[object]:
        """Returns a block in which the framework's operations keep the types of their operands."""
        return nullcontext()

    def constant_part(self, value: Any) -> Any:
        """An array of this library without its derivatives, if it is transformed in no other way."""

    def is_recording(self) -> bool:
        """Whether even what is done with constants must go through the framework's operations."""
        return True
