"""A caught call's pointers as arrays, with the caller's stream."""

import ctypes
import functools
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.arrays.raw_pointers import Raw, RawPointers
from ozaki.core.cache import cached
from ozaki.core.layout import Array, Device, Layout
from ozaki.core.site import OutOfMemory, Site
from ozaki.hooks.preload.routines import ROUTINES

_TYPES = tuple(map(np.dtype, "fdFD"))
_NAMES = tuple(ROUTINES)
_thread = threading.local()  # has the stream of the call in hand


def _words(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _words("address rows columns leading stride row_major type")


class Call(ctypes.Structure):
    """The first part of call.h's."""

    _fields_ = (
        *_words("routine type width listed has_no_status forced has_no_original"),
        ("flags", ctypes.c_int64 * 5),
        *_words("m n k batch"),
        *((name, Matrix) for name in ("a", "b", "c", "addend", "bias")),
        *_words("alpha beta pivots info device stream scalars_on_device gpu_is_usable"),
        *_words("outcome status settled ran_on_gpu native_entries normwise_saving"),
        ("why", ctypes.c_char * 144),
    )


class Caller(RawPointers):
    def site(self, device: Device) -> Site:
        if device is None:
            return Site()
        from ozaki.cuda.site import GpuSite

        allocator = functools.partial(_allocate, device)
        return GpuSite(device, stream=lambda: _thread.stream, allocator=allocator, blas_handle=_no_handle)


CALLER = Caller()


class _Allocation:
    """Stream-ordered memory. The driver takes back what lies idle when the program needs it."""

    def __init__(self, device: int, size: int) -> None:
        from cupy.cuda import runtime

        self.address = runtime.mallocFromPoolAsync(size, _pool(device), _thread.stream)
        weakref.finalize(self, runtime.freeAsync, self.address, _thread.stream).atexit = False


def _allocate(device: int, size: int) -> tuple[int, Any]:
    return (allocation := _Allocation(device, size)).address, allocation


@functools.cache
def _pool(device: int) -> int:
    from cupy.cuda import runtime

    kind = (
        runtime.cudaMemAllocationTypePinned,
        runtime.cudaMemHandleTypeNone,
        runtime.cudaMemLocationTypeDevice,
    )
    pool = runtime.memPoolCreate(runtime.MemPoolProps(*kind, device))
    # It keeps this much between calls, since mapping memory anew takes longer than a product gains.
    runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, runtime.memGetInfo()[1] // 4)
    return pool


def _no_handle() -> int:
    raise OutOfMemory("the GPU has too little memory free for a second cuBLAS handle")


class Operands:
    def __init__(self, call: Call) -> None:
        self.call, self.routine, self.dtype = call, _NAMES[call.routine], _TYPES[call.type]
        self.device: Device = None if call.device < 0 else call.device
        self.site: Site = cached(CALLER.site, self.device)
        self.alpha: complex = 1
        self.beta: complex = 1
        self.products_done = 0  # of a listed batch
        _thread.stream = call.stream

    def raw(self, matrix: Matrix, is_result: bool = False) -> Raw:
        size, address, batch = self.dtype.itemsize, matrix.address, self.call.batch
        shape: tuple[int, ...] = matrix.rows, matrix.columns
        strides: tuple[int, ...] = (matrix.leading * size, size)[:: 1 if matrix.row_major else -1]
        if batch > 1 and (matrix.stride or self.call.listed or is_result):
            stride = matrix.leading * max(shape) if self.call.listed else matrix.stride
            shape, strides = (batch, *shape), (stride * size, *strides)
        return Raw(
            address, Layout(shape, strides, self.dtype, self.device, self._is_aligned(address)), CALLER
        )

    def _is_aligned(self, address: int) -> bool:
        return not address % (self.dtype.alignment if self.device is None else self.dtype.itemsize)

    def matrices(self) -> tuple[Raw, ...]:
        """a, b and c. If they are listed, only the shapes are true."""
        return self.raw(self.call.a), self.raw(self.call.b), self.raw(self.call.c, is_result=True)

    def listed_matrices(self) -> list[tuple[Raw, ...]]:
        """One batch, if the addresses are evenly spaced; or else each product alone."""
        call, size = self.call, self.dtype.itemsize
        lists = [self._read(x.address, np.dtype(np.int64), call.batch) for x in (call.a, call.b, call.c)]
        steps = [np.unique(np.diff(addresses)).tolist() or [0] for addresses in lists]
        is_even = all(len(step) == 1 and step[0] >= 0 and not step[0] % size for step in steps)

        def member(like: Raw, address: int, step: int) -> Raw:
            batch = ((call.batch,), (step,)) if is_even and step else ((), ())
            shape, strides = (front + own[-2:] for front, own in zip(batch, like.layout[:2], strict=True))
            return Raw(address, Layout(shape, strides, self.dtype, self.device, not address % size), CALLER)

        is_even &= steps[2][0] > 0
        starts = list(zip(*(addresses.tolist() for addresses in lists), strict=True))[
            : 1 if is_even else None
        ]
        return [tuple(map(member, self.matrices(), each, (step[0] for step in steps))) for each in starts]

    def extras(self, beta: complex) -> dict[str, Any]:
        """What cublasLtMatmul adds to a GEMM."""
        call, found = self.call, {}
        if beta and call.addend.address and (addend := self.raw(call.addend)) != self.raw(call.c):
            found["addend"] = addend
        if call.bias.address:
            found["bias"] = self.raw(call.bias)
        return found

    def scalars(self) -> tuple[complex, complex]:
        def value(name: str) -> complex:
            if not (address := getattr(self.call, name)):
                return 0
            dtype = np.finfo(self.dtype).dtype if name in ROUTINES[self.routine].real else self.dtype
            if self.call.scalars_on_device:
                number = self._read(address, dtype, 1).item()
            else:
                number = np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype).item()
            return number if number.imag else number.real

        self.alpha, self.beta = value("alpha"), value("beta")
        return self.alpha, self.beta

    def _read(self, address: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        with self.site.entered():
            return self.site.download(address, dtype, (count,))

    def overwritten_inputs(self) -> list[Raw]:
        a, b, c = self.matrices()
        if self.call.info:
            return [a, b] if self.routine == "gesv" else [a]
        reads_c = c == b if self.routine.startswith("tr") else self.beta and "addend" not in self.extras(1)
        return [c] if reads_c else []

    def view(self, raw: Raw) -> Array:
        return self.site.array(raw.layout, raw.address)

    def outcome(self) -> tuple[Raw, Raw]:
        """Returns the pivots and `info`. cuSOLVER's `info` has 32 bits even where its pivots have 64."""
        integer = np.dtype(f"i{self.call.width}")
        info = Layout.packed((1, 1), integer if self.device is None else np.dtype(np.int32), self.device)
        pivots = Layout.packed((self.call.k, 1), integer, self.device)
        return Raw(self.call.pivots, pivots, CALLER), Raw(self.call.info, info, CALLER)
