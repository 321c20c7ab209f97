"""Scratch memory on the GPU, from the caller's buffer or CuPy's pool, and the way in for host arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from operator import methodcaller
from typing import Any, Self

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.typing import NDArray

from ozaki import layout
from ozaki.cuda import recording
from ozaki.cuda.courier import Courier, without_repeats
from ozaki.cuda.device import Card
from ozaki.cuda.staging import Incoming, IncomingFactor, Outgoing, Slot, now
from ozaki.cuda.view import MOST_AXES
from ozaki.operand import Array, Stack, Triangle, on_gpu
from ozaki.planning.tiling import GRANULE
from ozaki.workspace import ALIGNMENT, Buffer, Span, Workspace

MOST_PINNED = 2**22  # for a download; CuPy's pool keeps pinned memory for good
LARGEST_OUTGOING = 2**29  # smaller blocks of the result start their way home sooner
STAGING_RESERVE = 2**28  # of a cap, kept clear of slots that are larger than they must be


class DeviceWorkspace(Workspace):
    recording: recording.Recording | None = None  # the one being made
    _courier: Courier | None = None
    _outgoing: Outgoing | None = None
    _stand_in: tuple[Stack, Stack] | None = None

    def __init__(self, card: Card, given: int | Array | None) -> None:
        self.index, self.base = card.index, None
        if on_gpu(given):
            assert given is not None and not isinstance(given, int)
            self.base = given.data.ptr + -given.data.ptr % ALIGNMENT
            given = max(given.data.ptr + given.nbytes - self.base, 0)
        super().__init__(given, card.memory // 3)

    def __enter__(self) -> Self:
        self._callers = runtime.getDevice()
        if self._callers != self.index or not driver.ctxGetCurrent():  # a new thread has no context
            runtime.setDevice(self.index)
        return self

    def __exit__(self, *error: Any) -> None:
        if self._courier:
            self._courier.close()
        self.release()
        if self._callers != self.index:
            runtime.setDevice(self._callers)

    def _allocate(self, size: int) -> tuple[Any, Buffer]:
        if self.base is not None and size <= self.spare:
            return None, self.base + self.held
        try:
            memory = cupy.cuda.alloc(size)
        except MemoryError:
            if self.recording:
                self.recording.spoilt = True
            raise
        if self.recording:
            self.recording.add(methodcaller("take", size))
        return memory, memory.ptr

    def release(self, mark: tuple[int, int] = (0, 0)) -> None:
        super().release(mark)
        if self.recording:
            self.recording.add(methodcaller("release", mark))

    def zeros(self, size: int) -> Buffer:
        buffer = self.take(size)
        self.clear_last(size)
        return buffer

    def clear_last(self, size: int) -> None:
        runtime.memsetAsync(self._taken[-1][0], 0, size, _stream())
        if self.recording:
            self.recording.add(methodcaller("clear_last", size))

    def repeatable(self, name: Hashable, work: Callable[[], list[Buffer]]) -> list[Buffer]:
        if self._signature is None:
            return work()
        return recording.run(self, (self._signature[0], name, self.mark()), work)

    def spans(self) -> list[Span]:
        """All that a recorded launch may point into."""
        assert self._signature
        return self._signature[1] + self._taken

    @functools.cached_property
    def _signature(self) -> tuple[Hashable, list[Span]] | None:
        """The operands but for their addresses, and those; None unless they are plain arrays on the GPU."""
        if self.operands is None or self.cap is not None or self._courier:
            return None
        options, stacks = self.operands
        if any(stack and type(stack) is not Stack for stack in stacks):
            return None
        starts = [stack.array.data.ptr if stack else 0 for stack in stacks]
        layouts = [stack and stack.layout for stack in stacks]
        # Operands at one address cannot be told apart in a launch.
        return (self.index, options, *layouts, *map(starts.index, starts)), [(x, 1, None) for x in starts]

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer, array = self.take(array.nbytes), np.ascontiguousarray(array)
        # Pageable memory is copied aside before the call returns, so the array need not outlive it.
        runtime.memcpyAsync(buffer, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, _stream())
        return buffer

    def download(
        self, buffer: Buffer, dtype: Any, shape: tuple[int, ...], meanwhile: Callable[[], None] | None = None
    ) -> NDArray[Any]:
        stream = cupy.cuda.get_current_stream()
        if stream.is_capturing():
            raise RuntimeError(
                'only a product with method="ozaki2", a number of bits as accuracy and a device buffer as '
                "workspace can be captured in a CUDA graph: any other waits for the GPU"
            )
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        # A copy to pageable memory is slower, and would itself wait.
        memory = cupy.cuda.alloc_pinned_memory(size) if size <= MOST_PINNED else np.empty(size, np.uint8)
        array = np.frombuffer(memory, dtype, count)
        runtime.memcpyAsync(array.ctypes.data, buffer, size, runtime.memcpyDeviceToHost, stream.ptr)
        landed = stream.record()
        try:
            if meanwhile:
                meanwhile()
        finally:
            landed.synchronize()
        return array.reshape(shape)

    def readable(self, stack: Stack, is_factor: bool) -> Stack:
        if not on_gpu(stack.array):
            # Balancing reads a factor by columns too.
            least = max(min(stack.rows, GRANULE) * stack.columns, stack.rows) if is_factor else GRANULE**2
            entries = self._slot_entries(stack, least, 8 if is_factor else 32)
            if without_repeats(stack.array).size > 2 * entries:
                return (IncomingFactor if is_factor else Incoming)(
                    stack, self.courier, self._slots(stack, entries), entries
                )
            address = self.take(without_repeats(stack.array).nbytes)
            stack = stack.holding(self.courier.upload(stack.array, address, now()))
        return stack.holding(stack.array.copy()) if _too_many_axes(stack) else stack

    def writable(self, out: Stack, triangle: Triangle | None) -> Stack:
        if not on_gpu(out.array):
            entries = self._slot_entries(out, GRANULE**2, 32)
            entries = min(entries, LARGEST_OUTGOING // out.dtype.itemsize, out.array.size)
            self._outgoing = Outgoing(out, self.courier, self._slots(out, entries), entries)
            self._outgoing.triangle = triangle
            return self._outgoing
        if _too_many_axes(out):
            self._stand_in = out, out.holding(out.array.copy())
            return self._stand_in[1]
        return out

    def deliver(self) -> None:
        if self._outgoing:
            self._outgoing.deliver()

    def finish(self) -> None:
        if self._outgoing:
            self._outgoing.deliver()
        if self._stand_in:
            self._stand_in[0].array[...] = self._stand_in[1].array

    @property
    def courier(self) -> Courier:
        if self._courier is None:
            self._courier = Courier()
            pool = cupy.get_default_memory_pool()
            free = runtime.memGetInfo()[0] + pool.free_bytes()
            free = min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
            self._staging_room = (free if self.cap is None else min(free, self.cap)) - STAGING_RESERVE
        return self._courier

    def _slot_entries(self, stack: Stack, least: int, share: int) -> int:
        assert self.courier
        return max(least, self._staging_room // share // stack.dtype.itemsize)

    def _slots(self, stack: Stack, entries: int) -> list[Slot]:
        return [Slot(self.take(entries * stack.dtype.itemsize), now()) for _ in range(2)]


def _stream() -> int:
    return cupy.cuda.get_current_stream().ptr


def _too_many_axes(stack: Stack) -> bool:
    return stack.array.ndim > MOST_AXES and max(map(len, layout.groups(stack))) > MOST_AXES
