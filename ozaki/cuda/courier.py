"""Copies between pageable host memory and the GPU, through pinned buffers and on a stream of their own."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ozaki.operand import Array

PARCEL_BYTES = 2**26
THREAD_BYTES = 2**22  # one thread copies host memory at a fraction of the link's speed
THREADS = min(os.cpu_count() or 1, 16)


class Courier:
    """Two pinned buffers take turns: the host fills or empties one while the other is on the link."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._threads = ThreadPoolExecutor(THREADS, "ozaki-copy")
        self._pinned: list[NDArray[np.uint8]] = [np.empty(0, np.uint8)] * 2
        self._landed = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
        self._turns = itertools.cycle((0, 1))

    def close(self) -> None:
        self.stream.synchronize()
        self._threads.shutdown()

    def upload(self, array: NDArray[Any], address: int, after: Any) -> Array:
        """A device copy at `address`, axes in the same order in memory, written once `after` has passed."""
        distinct = without_repeats(array)
        order = np.argsort([-abs(stride) for stride in distinct.strides], kind="stable").tolist()
        ordered = distinct.transpose(order)
        copy = device_array(address, ordered.shape, array.dtype)
        self.stream.wait_event(after)
        for parcel in _runs(ordered, PARCEL_BYTES):
            turn, pinned = self._next_buffer(parcel)
            self._copy(pinned, parcel)
            runtime.memcpyAsync(
                address, pinned.ctypes.data, parcel.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
            )
            self._landed[turn].record(self.stream)
            address += parcel.nbytes
        cupy.cuda.get_current_stream().wait_event(self.stream.record())
        return cupy.broadcast_to(copy.transpose(np.argsort(order).tolist()), array.shape)

    def download(self, address: int, array: NDArray[Any], after: Any) -> None:
        """Fill `array`, in C order, with what is at `address` once `after` has passed."""
        self.stream.wait_event(after)
        previous = None
        for parcel in _runs(array, PARCEL_BYTES):
            turn, pinned = self._next_buffer(parcel)
            runtime.memcpyAsync(
                pinned.ctypes.data, address, parcel.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
            )
            self._landed[turn].record(self.stream)
            address += parcel.nbytes
            if previous:
                self._unpack(*previous)
            previous = turn, pinned, parcel
        if previous:
            self._unpack(*previous)

    def _unpack(self, turn: int, pinned: NDArray[Any], parcel: NDArray[Any]) -> None:
        self._landed[turn].synchronize()
        self._copy(parcel, pinned)

    def _next_buffer(self, like: NDArray[Any]) -> tuple[int, NDArray[Any]]:
        turn = next(self._turns)
        self._landed[turn].synchronize()
        if self._pinned[turn].nbytes < like.nbytes:
            self._pinned[turn] = np.frombuffer(
                cupy.cuda.alloc_pinned_memory(like.nbytes), np.uint8, like.nbytes
            )
        return turn, np.ndarray(like.shape, like.dtype, self._pinned[turn])

    def _copy(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        if source.nbytes <= THREAD_BYTES:
            np.copyto(target, source)
        else:
            list(self._threads.map(np.copyto, _runs(target, THREAD_BYTES), _runs(source, THREAD_BYTES)))


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """The array with each broadcast axis cut to length 1."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def device_array(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = int(np.prod(shape)) * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(address, size, None, runtime.getDevice())
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def _runs(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` bytes that follow one another in C order."""
    if array.nbytes <= limit:
        yield array
    elif (step := limit // array[0].nbytes) > 0:
        yield from (array[start : start + step] for start in range(0, len(array), step))
    else:
        for each in array:
            yield from _runs(each, limit)
