"""A GPU as the context of a call, with the stream and the allocator of the operands' library."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import cast

import cupy
import numpy as np
from cuda.bindings import driver as cuda_driver
from cupy.cuda import driver, runtime
from numpy.typing import DTypeLike

from ozaki.core.context import Context, OutOfMemory, address_of
from ozaki.core.layout import Array, Device, Layout

_OUT_OF_MEMORY = 2  # This code is the same in the runtime's errors and the driver's.
HEADROOM = 2**23  # The driver counts this much as free, but may not hand it out.
MOST_KEPT = 2**29  # CuPy's pool may keep this much after a product of host arrays.


@contextmanager
def out_of_memory_as_such() -> Iterator[None]:
    """Turns CUDA's own error for a lack of memory into `OutOfMemory`."""
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        raise (OutOfMemory(str(error)) if error.status == _OUT_OF_MEMORY else error) from None


@contextmanager
def ignoring_captures() -> Iterator[None]:
    """Lets this thread allocate and wait without spoiling a graph that some other stream is capturing."""
    relaxed = cuda_driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _, before = cuda_driver.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        cuda_driver.cuThreadExchangeStreamCaptureMode(before)


def _as_cupy_stream(address: int) -> cupy.cuda.Stream:
    """Returns a stream that is known by its address as one of CuPy's."""
    if address and hasattr(cupy.cuda.Stream, "from_external"):  # CuPy has it from version 14.
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, address)))
    return cupy.cuda.ExternalStream(address) if address else cupy.cuda.Stream.null


class GpuContext(Context):
    """A GPU with CuPy's `stream`, `allocator` and `blas_handle`, unless another library gives its own."""

    xp, pool = cupy, cupy.get_default_memory_pool()
    device: int
    allocator: Callable[[int], tuple[int, object]] | None = None
    waits = False  # This says whether the work must be done when the call returns.
    _cuda_context = -1  # While this CUDA context is current, entering takes nothing more.

    def __init__(self, device: Device, **others: object) -> None:
        self.device, self.blas_handle = cast(int, device), cupy.cuda.device.get_cublas_handle
        self.stream = lambda: cupy.cuda.get_current_stream(device).ptr
        vars(self).update(others)

    def enter(self) -> tuple[int, int] | None:
        if (cuda_context := driver.ctxGetCurrent()) == self._cuda_context:
            return None
        before = runtime.getDevice(), cuda_context
        with out_of_memory_as_such():
            runtime.setDevice(self.device)  # This also gives a new thread its CUDA context.
        for partner in self.partners:
            _as_cupy_stream(self.stream()).wait_event(partner.record())
        self._cuda_context = -1 if self.partners or self.waits else driver.ctxGetCurrent()
        return before

    def leave(self, before: tuple[int, int]) -> None:
        device, cuda_context = before
        for partner in self.partners:
            _as_cupy_stream(partner.stream()).wait_event(self.record())
        if self.waits or any(partner.waits for partner in self.partners):
            runtime.streamSynchronize(self.stream())
        if cuda_context:  # It may be one of the program's own, such as a green context.
            driver.ctxSetCurrent(cuda_context)
        elif device != self.device:
            runtime.setDevice(device)

    def allocate(self, size: int) -> tuple[int, object]:
        try:
            if self.allocator:
                return self.allocator(size)
            # When CuPy's pool runs out it collects Python's garbage, which takes longer than most products.
            is_short = self.pool.free_bytes() < size and cupy.cuda.get_allocator() == self.pool.malloc
            if is_short and self.free() < size + HEADROOM:
                raise cupy.cuda.memory.OutOfMemoryError(size, self.pool.total_bytes(), self.pool.get_limit())
            return (memory := cupy.cuda.alloc(size)).ptr, memory
        except Exception as error:  # An allocator may raise anything.
            raise OutOfMemory(f"the GPU cannot spare {size:,} bytes: {error}") from error

    def free(self) -> int:
        with out_of_memory_as_such():
            free, limit = runtime.memGetInfo()[0] + self.pool.free_bytes(), self.pool.get_limit()
        return min(free, limit - self.pool.used_bytes() + HEADROOM) if limit else free

    def release(self) -> None:
        pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if not self.allocator and isinstance(pool, cupy.cuda.MemoryPool):
            pool.free_all_blocks()

    def empty(self, layout: Layout, order: str) -> tuple[int, Array]:
        address, owner = self.allocate(max(len(layout.byte_range), 1))
        return address, self.array(layout, address, owner)

    def array(self, layout: Layout, address: int, owner: object = None) -> Array:
        offsets = layout.byte_range
        memory = cupy.cuda.UnownedMemory(address + offsets.start, len(offsets), owner, self.device)
        return cupy.ndarray(
            layout.shape, layout.dtype, cupy.cuda.MemoryPointer(memory, -offsets.start), layout.strides
        )

    @contextmanager
    def operations(self) -> Iterator[None]:
        def allocator(size: int) -> cupy.cuda.MemoryPointer:
            return self.empty(Layout((size,), (1,), np.dtype("B"), self.device), "C")[1].data

        # A `with` on the stream would forget one that the caller chose by `use`.
        callers, ours = cupy.cuda.get_current_stream(), self.stream()
        (callers if callers.ptr == ours else _as_cupy_stream(ours)).use()
        try:
            with cupy.cuda.using_allocator(allocator if self.allocator else cupy.cuda.get_allocator()):
                yield
        finally:
            callers.use()

    def assign(self, target: Array, source: Array) -> None:
        """Copies one array into another. Unaligned entries would crash CuPy, so they go as bytes."""
        if source.dtype != target.dtype:
            source = self.readable(source)
            source = source if _is_regular(target) else source.astype(target.dtype)
        if not (_is_regular(target) and _is_regular(source)):
            target, source = self._bytes(target), self._bytes(source)
        cupy.copyto(target, source, "unsafe")

    def readable(self, array: Array) -> Array:
        if _is_regular(array := cupy.asarray(array)):
            return array
        self.assign(copy := cupy.empty(array.shape, array.dtype), array)
        return copy

    def _bytes(self, array: Array) -> Array:
        """Returns a view of an array with each entry's bytes along a further axis."""
        layout = Layout((*array.shape, array.itemsize), (*array.strides, 1), np.dtype("B"), self.device)
        return self.array(layout, array.data.ptr, array)

    def upload(self, address: int, array: Array) -> None:
        array, stream = np.ascontiguousarray(array), self.uncaptured_stream()
        # Pageable memory is copied aside before the call returns, so the array need not outlive it.
        runtime.memcpyAsync(address, address_of(array), array.nbytes, runtime.memcpyHostToDevice, stream)

    def download(self, address: int, dtype: DTypeLike, shape: tuple[int, ...], array: Array = None) -> Array:
        array, stream = np.empty(shape, dtype) if array is None else array, self.uncaptured_stream()
        runtime.memcpyAsync(address_of(array), address, array.nbytes, runtime.memcpyDeviceToHost, stream)
        runtime.streamSynchronize(stream)
        return array

    def clear(self, address: int, size: int) -> None:
        """Writes so many zero bytes."""
        runtime.memsetAsync(address, 0, size, self.stream())

    def record(self) -> cupy.cuda.Event:
        """Returns an event that passes when the work queued so far is done."""
        runtime.eventRecord((event := cupy.cuda.Event(disable_timing=True)).ptr, self.stream())
        return event

    def is_capturing(self) -> bool:
        return bool((stream := self.stream()) and runtime.streamIsCapturing(stream))

    def uncaptured_stream(self) -> int:
        """Returns the stream for work that the host waits for. It raises if a graph is being captured."""
        if (stream := self.stream()) and runtime.streamIsCapturing(stream):
            raise RuntimeError(
                "this product waits for the GPU, so a CUDA graph cannot capture it. That takes arrays on the "
                'GPU, a device buffer as workspace, and either accuracy "entrywise" or "normwise" without '
                'max_bits, or a number of bits with method="ozaki2"'
            )
        return stream


@contextmanager
def returning_scratch(owners: list[object]) -> Iterator[None]:
    """Clears `owners` after a block, and shrinks CuPy's pool if the block made it large.

    It is for callers that do not use CuPy themselves, and whose own libraries may want the memory.
    """
    pool = GpuContext.pool
    pooled = pool.total_bytes()
    try:
        yield
    finally:
        owners.clear()
        if pool.total_bytes() > max(pooled, pool.used_bytes() + MOST_KEPT):
            pool.free_all_blocks()


def _is_regular(array: Array) -> bool:
    """Returns whether every entry of a CuPy array is aligned to its own size."""
    return not math.gcd(array.data.ptr, *array.strides) % array.itemsize
