"""The interface that the adapter of each array library implements."""

import abc
from typing import TypeAlias

from ozaki.core.context import Context
from ozaki.core.layout import Array, Device, DType, Layout, Sizes

# These two are plain tuples because every call makes them, and a named tuple is slower to make.

# An array's key is all that a plan depends on: its library, and then the five fields of its `Layout`.
ArrayKey: TypeAlias = tuple["Library", Sizes, Sizes, DType, Device, bool]
# A description holds an array's key, its address, and its owner. The owner is the NumPy array, CuPy array
# or tensor that keeps the memory at that address alive.
Description: TypeAlias = tuple[ArrayKey, int, Array]


def split_key(key: ArrayKey) -> tuple["Library", Layout]:
    """Returns the library and the layout that an array's key holds."""
    library, shape, strides, dtype, device, aligned = key
    return library, Layout(shape, strides, dtype, device, aligned)


class Library(abc.ABC):
    """Adapts one array library: it describes that library's arrays, allocates results and gives a stream."""

    namespace: str | None = None  # This names the module with its own `matmul`. NumPy and CuPy have None.
    row_major = False  # It is True if the library's arrays can only be in C order.

    @abc.abstractmethod
    def describe(self, value: Array) -> Description:
        """Returns the array's key, its address, and the owner of its memory.

        Raises if reading only the numbers would lose something, such as a mask or a gradient.
        """

    @abc.abstractmethod
    def empty(self, layout: Layout, order: str) -> tuple[int, Array]:
        """Allocates an array that is packed in order "C" or "F". Returns its address and the array."""

    def shape_of(self, value: Array) -> Sizes:
        """Returns the array's shape as a plain tuple of integers."""
        return tuple(value.shape)

    def context(self, device: Device) -> Context:
        """Returns a new context that uses this library's stream and allocator on the device."""
        return Context()

    def deliver(self, array: Array, layout: Layout) -> Array:
        """Returns an array from `empty`, once it has been filled, in the form that the caller gets it."""
        return array

    def outranks(self, other: "Library") -> bool:
        """Returns whether this library makes the result, when an earlier operand belongs to the other."""
        return other.namespace is None and self.namespace is not None

    def has_own_arithmetic(self, value: Array) -> bool:
        """Returns whether the value's class overrides the library's operations, as one with units does."""
        return False

    def is_transformed(self, value: Array) -> bool:
        """Returns whether the library tracks operations on the value, to differentiate, map or compile."""
        return False

    def refusal_to_write(self, value: Array) -> str | None:
        """Returns why the array cannot be written to, or None if it can."""
        return None

    def written(self, value: Array) -> Array:
        """Tells the library that ozaki has written to the caller's array, and returns that array."""
        return value
