"""The stream and the scratch memory of a caught call on device arrays. Only such calls import this."""

import ctypes
import functools
import threading
from typing import cast

from ozaki.arrays.raw_pointers import RawPointers
from ozaki.core.context import OutOfMemory
from ozaki.core.layout import Device
from ozaki.cuda import stream_pool
from ozaki.cuda.context import GpuContext

_await_stream = ctypes.CDLL(None).ozaki_await_stream  # Other threads may use the GIL while this waits.
_await_stream.argtypes, _await_stream.restype = [ctypes.c_int64], ctypes.c_bool


class StreamBlocked(BaseException):
    """The caller's stream did not reach the call in time. Being no `Exception`, it is never retried."""


class _Turn(threading.local):
    """The state of the call that a thread has in hand."""

    stream = pool = 0
    has_begun = False  # Until it has, nothing is queued on the stream but allocations.


turn = _Turn()


def _stream() -> int:
    """Returns the caller's stream. The first time, it waits until the stream's earlier work is done.

    By then the call has been planned, so the GPU stands idle only for a launch.
    """
    if not turn.has_begun and not _await_stream(turn.stream):
        raise StreamBlocked
    turn.has_begun = True
    return turn.stream


class Caller(RawPointers):
    """The adapter for a caught call's operands, which gives the caller's stream and our own pool."""

    def context(self, device: Device) -> GpuContext:
        allocator = functools.partial(_allocate, cast(int, device))
        return GpuContext(device, stream=_stream, allocator=allocator, blas_handle=_no_handle)


CALLER = Caller()


def _allocate(device: int, size: int) -> tuple[int, stream_pool.Allocation]:
    """Returns the address and the owner of new scratch on the caller's stream."""
    turn.pool = pool = stream_pool.of(device)  # c/scratch.c empties it once it lies idle.
    if not turn.has_begun and size > stream_pool.idle_bytes(pool):
        _stream()  # A pool that has to grow may wait for the GPU.
    allocation = stream_pool.Allocation(pool, size, turn.stream)
    return allocation.address, allocation


def _no_handle() -> int:
    """Raises in place of lending a cuBLAS handle, since the caller's own must not be touched."""
    raise OutOfMemory("the GPU has too little memory free for a second cuBLAS handle")
