"""Where a call runs, and the values that a program's steps are given there."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from ozaki.core.layout import Array, Device, Layout
from ozaki.core.stack import Address

_Bytes = ctypes.c_char * sys.maxsize


class OutOfMemory(MemoryError):
    """Raised before anything is written. Its cause is the allocator's own error, if there was one."""


class KernelError(RuntimeError):
    """A kernel does not compile or load."""


def host_array(layout: Layout, address: int, below: int | None = None) -> Array:
    """A NumPy view of memory that someone else keeps. `below` is how far it reaches under its address."""
    below = -layout.reach.start if below is None else below
    memory = _Bytes.from_address(address - below) if address else b""
    return np.ndarray(layout.shape, layout.dtype, memory, below, layout.strides)


class Site:
    """A device, with the stream and the allocator to use on it. This is the host; cuda/site.py has GPUs."""

    device: Device = None
    stream = 0
    capturing = False  # as `is_capturing` last found
    xp: ModuleType = np

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def allocate(self, size: int) -> tuple[Any, int]:
        """What keeps so many bytes, and their address."""
        try:
            owner = np.empty(size, np.uint8)
        except MemoryError as error:
            raise OutOfMemory from error
        return owner, owner.ctypes.data

    def array(self, layout: Layout, address: int, owner: object = None) -> Array:
        """A view for `xp`. On a GPU it keeps `owner` alive."""
        return host_array(layout, address)

    def operations(self) -> AbstractContextManager[Any]:
        """A block in which `xp`'s functions use this site's stream and allocator."""
        return np.errstate(all="ignore")  # like the BLAS, we give Inf and NaN without a word

    def assign(self, target: Array, source: Array) -> None:
        np.copyto(target, source, "unsafe")

    def regular(self, array: Array) -> Array:
        """The array, or a copy of it, that `xp`'s functions can read."""
        return array

    def upload(self, address: int, array: Array) -> None:
        host_array(Layout.packed(array.shape, array.dtype, None), address)[...] = array

    def download(self, address: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        return host_array(Layout.packed(shape, np.dtype(dtype), None), address).copy()

    def free(self) -> int:
        """About how many bytes could be allocated."""
        return sys.maxsize

    def record(self, event: Any) -> Any:
        """The event, set to pass when the work queued so far is done."""

    def is_capturing(self) -> bool:
        return False

    def check_may_wait(self) -> None:
        """Refuse what a graph cannot hold."""


HOST = Site()


class Frame:
    """The addresses and scalars of one call."""

    __slots__ = ("addresses", "alpha", "beta", "marks", "site", "verdict")

    def __init__(self, site: Site, addresses: dict[str, int], alpha: complex = 1, beta: complex = 0) -> None:
        self.site, self.addresses, self.alpha, self.beta = site, addresses, alpha, beta
        self.marks: dict[Address, Any] = {}  # the event of each Release
        self.verdict: Callable[[], tuple[Any, ...]]  # set by Judge: waits for the VERDICT, and unpacks it

    def __getitem__(self, at: Address) -> int:
        return self.addresses[at.name] + at.offset

    def records(self, at: Address, dtype: Any, shape: tuple[int, ...]) -> Array:
        """A packed array in host memory."""
        return np.ndarray(shape, dtype, _Bytes.from_address(self[at]))


Action: TypeAlias = Callable[[Frame], object]
