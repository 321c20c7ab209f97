"""The stream and the scratch memory of a call that is taken from JAX on a GPU. Only such calls import this.

The scratch lies outside XLA's own pool, which by default leaves a quarter of the card free. Inside a compiled
program it would have a fixed size, and a program that fitted alone could run out of memory. From outside, a
product that finds little memory is made in tiles, and one that finds none is made natively.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import cast

from cupy.cuda import runtime

from ozaki.arrays.raw_pointers import RawPointers
from ozaki.core.layout import Device
from ozaki.core.library import Library
from ozaki.cuda import stream_pool
from ozaki.cuda.context import GpuContext

LEFT_FREE = 2**29  # XLA needs memory outside its pool too, for kernels, graphs and libraries.
LARGEST_ESSENTIAL = 2**26  # A solver cannot do without its pieces up to this size, which may come from that.
IDLE_SECONDS = 1  # The scratch goes back to the card so long after the last call.

_thread = threading.local()  # Its `stream` is that of the call in hand.
_last_used: dict[int, float] = {}  # Each GPU that is listed has a thread that waits to give its scratch back.
_lock = threading.Lock()


class _Context(GpuContext):
    """A GPU with XLA's stream and our own pool."""

    def free(self) -> int:
        return super().free() + stream_pool.idle_bytes(stream_pool.of(self.device))


class _Xla(RawPointers):
    """The adapter for XLA's buffers."""

    def context(self, device: Device) -> GpuContext:
        allocator = functools.partial(_allocate, cast(int, device))
        return _Context(device, stream=lambda: _thread.stream, allocator=allocator)


XLA = _Xla()


def _allocate(device: int, size: int) -> tuple[int, stream_pool.Allocation]:
    """Returns the address and the owner of new scratch, unless that would leave XLA too little."""
    pool = stream_pool.of(device)
    growth = size - stream_pool.idle_bytes(pool) if size > LARGEST_ESSENTIAL else 0
    if growth > 0 and growth > runtime.memGetInfo()[0] - LEFT_FREE:
        raise MemoryError("too little is free outside XLA's pool")
    allocation = stream_pool.Allocation(pool, size, _thread.stream)
    return allocation.address, allocation


@contextlib.contextmanager
def on_stream(device: int, stream: int) -> Iterator[Library]:
    """Yields the adapter for a call on this stream, and has the scratch given back once it lies idle."""
    _thread.stream = stream
    try:
        yield XLA
    finally:
        with _lock, contextlib.suppress(RuntimeError):  # No thread can start while Python is ending.
            if device not in _last_used:
                threading.Thread(target=_give_back_when_idle, args=(device,), daemon=True).start()
            _last_used[device] = time.monotonic()


def _give_back_when_idle(device: int) -> None:
    """Waits until a GPU has had no call for a while, and then empties its pool."""
    while True:
        time.sleep(IDLE_SECONDS / 4)
        with _lock:
            if time.monotonic() > _last_used[device] + IDLE_SECONDS:
                del _last_used[device]
                break
    if threading.main_thread().is_alive():  # Otherwise the process is ending, and CUDA with it.
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.setDevice(device)
            runtime.memPoolTrimTo(stream_pool.of(device), 0)
