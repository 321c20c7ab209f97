"""A GPU as the site of a call: made current, with the stream and the allocator of the operands' library."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from ozaki.core.layout import Array, Layout
from ozaki.core.site import OutOfMemory, Site

_OUT_OF_MEMORY = 2  # in the runtime's errors and the driver's alike
HEADROOM = 2**23  # that the driver counts as free, but may not hand out
MOST_PINNED = 2**22  # for a download; CuPy's pool keeps pinned memory for good
MOST_KEPT = 2**29  # in CuPy's pool after a product of host arrays


@contextmanager
def out_of_memory_as_such() -> Iterator[None]:
    try:
        yield
    except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise OutOfMemory(str(error)) from None


class _StreamHandle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


def _as_cupy_stream(address: int) -> Any:
    if not address:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):  # from CuPy 14
        return cupy.cuda.Stream.from_external(_StreamHandle(address))
    return cupy.cuda.ExternalStream(address)


class GpuSite(Site):
    """CuPy's stream and allocator, unless others are given. `partners` are the other operands' streams."""

    xp = cupy
    device: int
    partners: tuple[int, ...] = ()
    waits = False  # whether the work must be done when the call returns

    def __init__(
        self,
        device: int,
        stream: int | None = None,
        allocator: Callable[[int], tuple[Any, int]] | None = None,
    ) -> None:
        self.device, self.allocator = device, allocator
        self.stream = cupy.cuda.get_current_stream(device).ptr if stream is None else stream

    def __enter__(self) -> Self:
        self._callers = runtime.getDevice()
        if self._callers != self.device or not driver.ctxGetCurrent():  # a new thread has no context
            with out_of_memory_as_such():
                runtime.setDevice(self.device)
        for partner in self.partners:
            _as_cupy_stream(self.stream).wait_event(_as_cupy_stream(partner).record())
        return self

    def __exit__(self, *error: object) -> None:
        for partner in self.partners:
            _as_cupy_stream(partner).wait_event(self.record(cupy.cuda.Event(disable_timing=True)))
        if self.waits:
            runtime.streamSynchronize(self.stream)
        if self._callers != self.device:
            runtime.setDevice(self._callers)

    def allocate(self, size: int) -> tuple[Any, int]:
        try:
            if self.allocator:
                return self.allocator(size)
            # When CuPy's pool runs out it collects Python's garbage, which takes longer than most products.
            pool = cupy.get_default_memory_pool()
            if (
                pool.free_bytes() < size
                and cupy.cuda.get_allocator() == pool.malloc
                and self.free() < size + HEADROOM
            ):
                raise cupy.cuda.memory.OutOfMemoryError(size, pool.total_bytes(), pool.get_limit())
            memory = cupy.cuda.alloc(size)
        except Exception as error:  # an allocator may raise anything
            raise OutOfMemory(f"the GPU cannot spare {size:,} bytes: {error}") from error
        return memory, memory.ptr

    def free(self) -> int:
        pool = cupy.get_default_memory_pool()
        with out_of_memory_as_such():
            free = runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes() + HEADROOM) if pool.get_limit() else free

    def array(self, layout: Layout, address: int, owner: object = None) -> Array:
        reach = layout.reach
        memory = cupy.cuda.UnownedMemory(address + reach.start, len(reach), owner, self.device)
        return cupy.ndarray(
            layout.shape, layout.dtype, cupy.cuda.MemoryPointer(memory, -reach.start), layout.strides
        )

    @contextmanager
    def operations(self) -> Iterator[None]:
        def allocator(size: int) -> Any:
            owner, address = self.allocate(max(size, 1))
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, self.device), 0)

        # A `with` on the stream would forget one that the caller chose by `use`.
        callers = cupy.cuda.get_current_stream()
        (callers if callers.ptr == self.stream else _as_cupy_stream(self.stream)).use()
        try:
            with (
                cupy.cuda.using_allocator(allocator if self.allocator else cupy.cuda.get_allocator()),
                super().operations(),
            ):
                yield
        finally:
            callers.use()

    def assign(self, target: Array, source: Array) -> None:
        """CuPy's kernels die on entries that are not aligned, so those are moved as bytes."""
        if not (_is_regular(target) and _is_regular(source)) and source.dtype == target.dtype:
            target, source = self._bytes(target), self._bytes(source)
        elif not _is_regular(target):
            target, source = self._bytes(target), self._bytes(self.regular(source).astype(target.dtype))
        cupy.copyto(target, self.regular(source), "unsafe")

    def regular(self, array: Array) -> Array:
        if _is_regular(array):
            return array
        self.assign(copy := cupy.empty(array.shape, array.dtype), array)
        return copy

    def _bytes(self, array: Array) -> Array:
        layout = Layout((*array.shape, array.itemsize), (*array.strides, 1), np.dtype("B"), self.device)
        return self.array(layout, array.data.ptr, array)

    def upload(self, address: int, array: Array) -> None:
        self.check_may_wait()
        array = np.ascontiguousarray(array)
        # Pageable memory is copied aside before the call returns, so the array need not outlive it.
        runtime.memcpyAsync(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream)

    def download(self, address: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        self.check_may_wait()
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = cupy.cuda.alloc_pinned_memory(size) if size <= MOST_PINNED else np.empty(size, np.uint8)
        array = np.frombuffer(memory, dtype, math.prod(shape))
        runtime.memcpyAsync(array.ctypes.data, address, size, runtime.memcpyDeviceToHost, self.stream)
        runtime.streamSynchronize(self.stream)
        return array.reshape(shape)

    def record(self, event: Any) -> Any:
        runtime.eventRecord(event.ptr, self.stream)
        return event

    def is_capturing(self) -> bool:
        self.capturing = bool(self.stream and runtime.streamIsCapturing(self.stream))
        return self.capturing

    def check_may_wait(self) -> None:
        if self.is_capturing():
            raise RuntimeError(
                'only a product of arrays on the GPU, with method="ozaki2", a number of bits as accuracy and a '
                "device buffer as workspace, can be captured in a CUDA graph: any other waits for the GPU"
            )


class Visit(GpuSite):
    """For host arrays, whose library has no memory on the GPU. Other libraries may want it back."""

    def __init__(self, device: int, owners: list[object]) -> None:
        super().__init__(device)
        self.owners = owners

    def __enter__(self) -> Self:
        super().__enter__()
        self._pooled = cupy.get_default_memory_pool().total_bytes()
        return self

    def __exit__(self, *error: object) -> None:
        self.owners.clear()
        if (pool := cupy.get_default_memory_pool()).total_bytes() > max(
            self._pooled, pool.used_bytes() + MOST_KEPT
        ):
            pool.free_all_blocks()
        super().__exit__()


def _is_regular(array: Array) -> bool:
    return not math.gcd(array.data.ptr, *array.strides) % array.itemsize
