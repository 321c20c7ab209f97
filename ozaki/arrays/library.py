"""What the adapters need beyond `core/library.py`: the interface of a framework, and plain memory."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NamedTuple, TypeAlias

from ozaki.core.job import Activation
from ozaki.core.layout import Array, Device, DType
from ozaki.core.library import Library

# This is a plain tuple because every call makes one, and a named tuple is slower to make.
TypeAndDevice: TypeAlias = tuple[DType, Device]


class Memory(NamedTuple):
    """Passes memory that has no layout, such as a prepared operand's planes, among a call's operands."""

    address: int
    owner: object  # This keeps the memory alive.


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
