"""Where a call runs, and the values that a program's steps are given there."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ozaki.core.layout import Array, Device, Layout, on_gpu
from ozaki.core.stack import Address

# `Bytes.from_address(address)` is all the memory from there on, as a buffer for NumPy.
Bytes: Any = ctypes.c_char * sys.maxsize
_ALL_MEMORY = Bytes.from_address(1)  # NumPy takes no buffer that starts at address 0.
_BYTE = np.dtype(np.uint8)


def address_of(array: Array) -> int:
    """Returns a NumPy array's address, five times as fast as `array.ctypes.data`.

    In NumPy's ABI it is the field after the object's header.
    """
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class OutOfMemory(MemoryError):
    """Memory ran out before anything was written. Its cause is any error of the allocator's."""


class GpuUnavailable(RuntimeError):
    """Host arrays cannot go to the GPU now. It is raised before anything is written, and says why."""


class KernelError(RuntimeError):
    """A kernel does not compile or load."""


class Context:
    """A device, with the stream and the allocator to use on it.

    This class is the host's. cuda/context.py has the one for a GPU, which is not the same as a CUDA context.
    """

    device: Device = None
    xp: ModuleType = np
    partners: Sequence[Any] = ()  # These are the contexts of the other operands' libraries.
    stream: Callable[[], int] = int
    has_written_to_host = False  # Once it has, a failed call on host arrays cannot start again on the CPU.

    def enter(self) -> tuple[int, int] | None:
        """Makes the device current. Returns what `leave` must be given, or None if it need not be called."""

    def leave(self, before: tuple[int, int]) -> None:
        """Undoes `enter`."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes the device current for a block."""
        before = self.enter()
        try:
            yield
        finally:
            if before is not None:
                self.leave(before)

    def allocate(self, size: int) -> tuple[int, object]:
        """Returns the address of so many new bytes, and an owner that keeps them while it lives."""
        try:
            return self.empty(Layout((size,), (1,), _BYTE, None), "C")
        except MemoryError as error:
            raise OutOfMemory from error

    def free(self) -> float:
        """Returns how many more bytes could be allocated."""
        return math.inf

    def release(self) -> None:
        """Gives back the memory that the allocator has cached, which may be too fragmented to use."""

    def is_capturing(self) -> bool:
        """Returns whether the context's stream is being captured into a CUDA graph."""
        return False

    def empty(self, layout: Layout, order: str) -> tuple[int, Array]:
        """Returns the address of a new array that is packed in this order, and the array."""
        array = np.empty(layout.shape, layout.dtype, "F" if order == "F" else "C")
        return address_of(array), array

    def array(self, layout: Layout, address: int) -> Array:
        """Returns a view for `xp` of memory that someone else keeps."""
        return np.ndarray(layout.shape, layout.dtype, _ALL_MEMORY, max(address - 1, 0), layout.strides)

    def operations(self) -> AbstractContextManager[object]:
        """Returns a block in which `xp`'s functions use this context's stream and allocator."""
        return np.errstate(all="ignore")  # Like the BLAS, we give Inf and NaN without a warning.

    def assign(self, target: Array, source: Array) -> None:
        """Copies one of `xp`'s arrays into another, whatever their types and alignment."""
        np.copyto(target, source, "unsafe")

    def readable(self, array: Array) -> Array:
        """Returns the array, or a copy of it, that `xp`'s functions can read."""
        return array.get() if on_gpu(array) else array

    def upload(self, address: int, array: Array) -> None:
        """Copies a NumPy array to packed memory on the device."""
        np.ndarray(array.shape, array.dtype, Bytes.from_address(address))[...] = array

    def download(self, address: int, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
        """Waits for packed memory on the device, and returns a copy of it as a NumPy array."""
        return np.ndarray(shape, dtype, Bytes.from_address(address)).copy()


HOST = Context()


class Frame:
    """The addresses and scalars of one run of a program."""

    # The step SelectPrecision sets this function, which waits for the selection and returns its fields.
    selection: Callable[[], tuple[Any, ...]]
    # Each Post step sets this function, which waits for that step's bytes and returns them.
    posted: Callable[[], bytes]
    marks: dict[Address, Any] | None = None  # This holds the event that each Release step recorded.

    def __init__(
        self, context: Any, addresses: dict[str, int], alpha: complex = 1, beta: complex = 0
    ) -> None:
        self.context, self.addresses, self.alpha, self.beta = context, addresses, alpha, beta

    def __getitem__(self, at: Address) -> int:
        """Returns the address that a program's named place has in this run."""
        return self.addresses[at.name] + at.offset

    def records(self, at: Address, dtype: DTypeLike, shape: tuple[int, ...]) -> Array:
        """Returns a view of a packed array in host memory."""
        return np.ndarray(shape, dtype, Bytes.from_address(self[at]))


Action: TypeAlias = Callable[[Frame], object]  # This is a step that is ready to run.
