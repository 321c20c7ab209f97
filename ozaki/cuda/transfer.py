"""Copies between host memory and the GPU.

One thread copies pageable memory at a fraction of the link's speed. So a large array is cut into parcels,
and several threads each take one at a time through a pinned buffer and a stream of their own.
"""

import _thread
import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ozaki.core import windows
from ozaki.core.context import Bytes, Frame, address_of
from ozaki.core.layout import Layout
from ozaki.core.stack import Address
from ozaki.core.steps import Clear, Fetch, Post, Release, Send
from ozaki.cuda.context import GpuContext, ignoring_captures
from ozaki.cuda.mailbox import MailedLetter
from ozaki.planning.dispatch import HOST_CORES

PARCEL = 2**22
LARGEST_DIRECT = 2**24  # Up to this size, the driver's own copy takes less time than waking the threads.
THREADS = min(HOST_CORES, 16)


def release(step: Release, frame: Frame) -> None:
    """Notes the moment from which queued kernels no longer need a slot."""
    frame.marks = (frame.marks or {}) | {step.slot: frame.context.record()}


def clear(step: Clear, frame: Frame) -> None:
    """Fills the step's bytes with zeros."""
    frame.context.clear(frame[step.at], step.size)


def post(step: Post, frame: Frame) -> None:
    """Queues a copy of the step's bytes to a mailbox, so that reading them need not wait for later steps."""
    stream = frame.context.stream()
    letter = MailedLetter(frame.context.device, step.size, stream)
    runtime.memcpyAsync(letter.mailbox.address, frame[step.at], step.size, runtime.memcpyDeviceToHost, stream)
    frame.posted = letter.contents


def send(step: Send, frame: Frame) -> None:
    """Copies a window of a host stack to packed memory on the GPU."""
    context, (whole, index) = frame.context, windows.array_of(step.source, frame)
    array = windows.read(step.source, frame) if step.source.stack.structure else whole[index]
    if array.size == 1:  # It goes as a kernel's argument, so that a graph can hold it.
        with context.operations():
            context.array(Layout((), (), array.dtype, context.device), frame[step.target]).fill(array.item())
    elif array.nbytes <= LARGEST_DIRECT:
        context.upload(frame[step.target], array)
    else:
        _copy_large(array, step.target, frame, to_gpu=True)


def fetch(step: Fetch, frame: Frame) -> None:
    """Copies packed memory on the GPU to a window of a host stack, or to one triangle of it."""
    array, index = windows.array_of(step.target, frame)
    direct = index is ... and step.triangle is None
    values = array if direct else np.empty(step.target.window.shape, array.dtype)
    frame.context.has_written_to_host = True
    if values.nbytes <= LARGEST_DIRECT and values.flags.c_contiguous:
        frame.context.download(frame[step.source], None, (), values)
    else:
        _copy_large(values, step.source, frame, to_gpu=False)
    if not direct:
        windows.write(step.target, frame, values, windows.in_triangle(step.target.window, step.triangle))


def _copy_large(array: NDArray[np.generic], at: Address, frame: Frame, to_gpu: bool) -> None:
    """Copies a large array to or from the GPU. It returns when all has arrived, so no step need wait."""
    context, stream = frame.context, frame.context.uncaptured_stream()
    is_free = (frame.marks or {}).pop(at, None)
    if array.flags.c_contiguous and _is_pinned(array):
        _copy_now(address_of(array), frame[at], array.nbytes, to_gpu, stream)
        return
    (is_free or context.record()).synchronize()
    parcels = list(_runs(array, PARCEL))
    addresses = itertools.accumulate((parcel.nbytes for parcel in parcels), initial=frame[at])
    _ParcelCopy(context, to_gpu, deque(zip(parcels, addresses, strict=False))).run()


def _is_pinned(array: NDArray[np.generic]) -> bool:
    """Returns whether the GPU can copy a contiguous array with no help from the CPU."""
    ends = address_of(array), address_of(array) + array.nbytes - 1
    return all(runtime.pointerGetAttributes(end).type == runtime.memoryTypeHost for end in ends)


def _copy_now(host: int, device: int, size: int, to_gpu: bool, stream: int) -> None:
    """Copies between pinned memory and the GPU. Not even an interrupt leaves the copy running."""
    try:
        if to_gpu:
            runtime.memcpyAsync(device, host, size, runtime.memcpyHostToDevice, stream)
        else:
            runtime.memcpyAsync(host, device, size, runtime.memcpyDeviceToHost, stream)
    finally:
        runtime.streamSynchronize(stream)


class _ParcelCopy:
    """The copy of one array, whose parcels the copying threads share among themselves."""

    def __init__(
        self, context: GpuContext, to_gpu: bool, parcels: deque[tuple[NDArray[np.generic], int]]
    ) -> None:
        self.context, self.to_gpu, self.parcels = context, to_gpu, parcels
        self.outcomes: SimpleQueue[Exception | None] = SimpleQueue()  # It gets one for each parcel.

    def run(self) -> None:
        """Copies the array. However this ends, no thread touches it or the GPU's memory afterwards."""
        count, locks = len(self.parcels), [_thread.allocate_lock() for _ in range(_start_threads())]
        if not locks:
            self._run_alone()
            return
        try:
            for lock in locks:
                _requests.put((self, lock))
            for _ in range(count):
                if error := self.outcomes.get():
                    raise error
        finally:
            while locks:
                try:
                    self.parcels.clear()
                    with locks[-1]:  # A thread holds this while it may still be moving a parcel.
                        locks.pop()
                except KeyboardInterrupt:  # A second Ctrl-C must not cut this short wait.
                    continue

    def _run_alone(self) -> None:
        """Copies every parcel on the calling thread."""
        for parcel, address in self.parcels:
            if self.to_gpu:
                self.context.upload(address, parcel)
            else:
                parcel[...] = self.context.download(address, parcel.dtype, parcel.shape)

    def move_parcels(self, lanes: dict[tuple[int, int], tuple[int, int]]) -> None:
        """Runs on a copying thread, which keeps a pinned buffer and a stream for each GPU in `lanes`."""
        runtime.setDevice(self.context.device)
        with ignoring_captures(), contextlib.suppress(IndexError):  # It ends when no parcel is left.
            if (key := (self.context.device, PARCEL)) not in lanes:
                buffer = runtime.hostAlloc(PARCEL, runtime.hostAllocPortable)
                lanes[key] = buffer, runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            buffer, stream = lanes[key]
            while True:
                parcel, address = self.parcels.popleft()
                pinned = np.ndarray(parcel.shape, parcel.dtype, Bytes.from_address(buffer))
                if self.to_gpu:
                    np.copyto(pinned, parcel)
                _copy_now(buffer, address, parcel.nbytes, self.to_gpu, stream)
                if not self.to_gpu:
                    np.copyto(parcel, pinned)
                self.outcomes.put(None)


# The threads are not a `ThreadPoolExecutor`'s, which refuses work once the main thread has ended and which an
# interrupt can leave locked. They hold plain CUDA handles, whose destructors would fail in a forked child.
_requests: SimpleQueue[tuple[_ParcelCopy, _thread.LockType]] = SimpleQueue()
_threads: list[int] = []


def _start_threads() -> int:
    """Returns how many copying threads there are. Python may refuse to start any, as it does at exit."""
    with contextlib.suppress(RuntimeError):
        while len(_threads) < THREADS:
            _threads.append(_thread.start_new_thread(_serve, ()))
    return 0 if sys.is_finalizing() else len(_threads)


def _serve() -> None:
    """Runs a copying thread, which joins each copy that it is asked to."""
    lanes: dict[tuple[int, int], tuple[int, int]] = {}
    while True:
        copy, lock = _requests.get()
        if lock.acquire(blocking=False):
            try:
                copy.move_parcels(lanes)
            except Exception as error:
                copy.outcomes.put(error)
            lock.release()


def _runs(array: NDArray[np.generic], limit: int) -> Iterator[NDArray[np.generic]]:
    """Yields views of at most `limit` bytes that follow one another in C order."""
    if array.nbytes <= limit:
        yield array
    elif (step := limit // array[0].nbytes) > 0:
        yield from (array[start : start + step] for start in range(0, len(array), step))
    else:
        for each in array:
            yield from _runs(each, limit)
