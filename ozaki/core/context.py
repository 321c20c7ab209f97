"""Where a call runs, and the values that a program's steps are given there."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ozaki.core.layout import Array, Device, Layout, on_gpu
from ozaki.core.stack import Address

Bytes: Any = ctypes.c_char * sys.maxsize  # from an address on, as a buffer for NumPy
_ALL_MEMORY = Bytes.from_address(1)  # NumPy takes no buffer that starts at address 0.


def address_of(array: Array) -> int:
    """`array.ctypes.data`, five times as fast: in NumPy's ABI it is the field after the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class OutOfMemory(MemoryError):
    """Raised before anything is written. Its cause is the allocator's own error, if there was one."""


class GpuUnavailable(RuntimeError):
    """Host arrays cannot go to the GPU now. It is raised before anything is written, and says why."""


class KernelError(RuntimeError):
    """A kernel does not compile or load."""


class Context:
    """A device, with the stream and the allocator to use on it. This is the host; cuda/context.py has GPUs."""

    device: Device = None
    xp: ModuleType = np
    partners: Sequence[Any] = ()  # the contexts of the other operands' libraries
    stream: Callable[[], int] = int
    has_written_to_host = False  # Once it has, a failed call on host arrays cannot start again on the CPU.

    def enter(self) -> tuple[int, int] | None:
        """Returns what `leave` must be given afterwards; None if there will be nothing to do."""

    def leave(self, before: tuple[int, int]) -> None: ...

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = self.enter()
        try:
            yield
        finally:
            if before is not None:
                self.leave(before)

    def allocate(self, size: int) -> tuple[int, Any]:
        """The address of so many bytes, and what keeps them."""
        try:
            return self.empty(Layout((size,), (1,), np.dtype("B"), None), "C")
        except MemoryError as error:
            raise OutOfMemory from error

    def free(self) -> float:
        return math.inf

    def is_capturing(self) -> bool:
        """Returns whether the context's stream is being captured into a CUDA graph."""
        return False

    def empty(self, layout: Layout, order: Any) -> tuple[int, Array]:
        return address_of(array := np.empty(layout.shape, layout.dtype, order)), array

    def array(self, layout: Layout, address: int) -> Array:
        """A view for `xp` of memory that someone else keeps."""
        return np.ndarray(layout.shape, layout.dtype, _ALL_MEMORY, max(address - 1, 0), layout.strides)

    def operations(self) -> Any:
        """A block in which `xp`'s functions use this context's stream and allocator."""
        return np.errstate(all="ignore")  # like the BLAS, we give Inf and NaN without a word

    def assign(self, target: Array, source: Array) -> None:
        np.copyto(target, source, "unsafe")

    def readable(self, array: Array) -> Array:
        """The array, or a copy of it, that `xp`'s functions can read."""
        return array.get() if on_gpu(array) else array

    def upload(self, address: int, array: Array) -> None:
        np.ndarray(array.shape, array.dtype, Bytes.from_address(address))[...] = array

    def download(self, address: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, dtype, Bytes.from_address(address)).copy()


HOST = Context()


class Frame:
    """The addresses and scalars of one call."""

    selection: Callable[
        [], tuple[Any, ...]
    ]  # set by SelectPrecision: waits for the SELECTION, and unpacks it
    marks: dict[Address, Any] | None = None  # the event of each Release

    def __init__(
        self, context: Any, addresses: dict[str, int], alpha: complex = 1, beta: complex = 0
    ) -> None:
        self.context, self.addresses, self.alpha, self.beta = context, addresses, alpha, beta

    def __getitem__(self, at: Address) -> int:
        return self.addresses[at.name] + at.offset

    def records(self, at: Address, dtype: Any, shape: tuple[int, ...]) -> Array:
        """A packed array in host memory."""
        return np.ndarray(shape, dtype, Bytes.from_address(self[at]))


Action: TypeAlias = Callable[[Frame], object]
