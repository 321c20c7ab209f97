"""The interface that the adapter of each array library implements."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NamedTuple, TypeAlias

from ozaki.core.context import Context
from ozaki.core.job import Activation
from ozaki.core.layout import Array, Device, DType, Layout, Sizes

# These three are plain tuples because every call makes them, and a named tuple is slower to make.

# An array's key is all that a plan depends on: its library, and then the five fields of its `Layout`.
ArrayKey: TypeAlias = tuple["Library", Sizes, Sizes, DType, Device, bool]
# A description holds an array's key, its address, and its owner. The owner is the NumPy array, CuPy array
# or tensor that keeps the memory at that address alive.
Description: TypeAlias = tuple[ArrayKey, int, Array]
TypeAndDevice: TypeAlias = tuple[DType, Device]


def split_key(key: ArrayKey) -> tuple["Library", Layout]:
    """Returns the library and the layout that an array's key holds."""
    library, shape, strides, dtype, device, aligned = key
    return library, Layout(shape, strides, dtype, device, aligned)


class Memory(NamedTuple):
    """Passes memory that has no layout, such as a prepared operand's planes, among a call's operands."""

    address: int
    owner: object  # This keeps the memory alive.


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


class Framework(Library):
    """Adapts a library that can differentiate, map and compile programs: PyTorch or JAX.

    The methods that compute use only the framework's own operations, so that it can track them.
    """

    xp: ModuleType

    @abc.abstractmethod
    def operator(self) -> Callable[..., Array]:
        """Returns the function that applies ozaki's operator to `(a, b, pair)`.

        Raises if the framework is too old for it.
        """

    @abc.abstractmethod
    def type_of(self, value: Array) -> DType:
        """Returns the array's type as a NumPy dtype, or raises if NumPy has no such type."""

    @abc.abstractmethod
    def device_of(self, value: Array) -> Device:
        """Returns the number of the array's GPU, or None if it is on the host or has no device yet."""

    @abc.abstractmethod
    def adopt(self, value: Array, device: Device, copy: bool = True) -> Array:
        """Converts an array of any library to one of this framework.

        Another library's array is copied. For one that will never change, `copy=False` may save that.
        """

    @abc.abstractmethod
    def cast(self, value: Array, dtype: DType) -> Array:
        """Returns the array converted to the framework's equivalent of a NumPy dtype."""

    @abc.abstractmethod
    def activated(self, value: Array, activation: Activation) -> Array:
        """Returns the result of applying ReLU or GELU to the array."""

    @abc.abstractmethod
    def placed(self, a: Array, b: Array) -> TypeAndDevice | None:
        """Returns the type and the device that two dense arrays of known shapes share, or else None."""

    @abc.abstractmethod
    def product(self, left: str, right: str, out: str) -> Callable[[Array, Array], Array]:
        """Returns the framework's quickest function for `einsum("left,right->out", a, b)`.

        The function computes in full precision, and its result is in C order.
        """

    def side_by_side(self, arrays: Sequence[Array]) -> list[Array]:
        """Returns adopted arrays that one operation can take together. If one has no values, none has."""
        return list(arrays)

    def own_types(self) -> AbstractContextManager[object]:
        """Returns a block without autocast, in which operations keep the types of their operands."""
        return nullcontext()

    def constant_part(self, value: Array) -> Array | None:
        """Returns the array detached from its derivatives.

        Returns None if it is transformed in some other way too, or belongs to another library.
        """
        return None

    def is_recording(self) -> bool:
        """Returns whether even operations on constants must go through the framework, as in a trace."""
        return True
