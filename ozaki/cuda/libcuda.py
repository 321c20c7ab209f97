"""The two functions of the CUDA driver that CuPy lacks, or calls without letting other threads run.

They go through ctypes, which takes arguments that were packed beforehand as they are.
"""

import ctypes
import functools
import struct
import sys

from cupy.cuda import driver

from ozaki.core.stack import Address

_NOT_READY = 600
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
# This is the CUlaunchAttribute that lets a kernel start before the previous one in its stream has ended.
_STARTS_EARLY = (ctypes.c_int64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)


@functools.cache
def _library() -> ctypes.CDLL:
    """Returns the driver's library, which CuPy has loaded already."""
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    library.cuLaunchKernelEx.argtypes = [ctypes.c_void_p] * 4
    library.cuStreamQuery.argtypes = [ctypes.c_void_p]
    return library


def configuration(blocks: int, threads: int, shared_bytes: int, stream: Address, early: bool) -> list[object]:
    """Returns the fields of a CUlaunchConfig. A kernel that starts `early` must wait for the previous one."""
    sizes = struct.pack("7I4x", blocks, 1, 1, threads, 1, 1, shared_bytes)
    return [sizes, stream, ctypes.addressof(_STARTS_EARLY), int(early)]


def launch(kernel: int, configuration: int, arguments: int) -> None:
    """Launches a kernel, given the addresses of its packed configuration and of its list of arguments."""
    if status := _library().cuLaunchKernelEx(configuration, kernel, arguments, None):
        raise driver.CUDADriverError(status)


def is_busy(stream: int) -> bool:
    """Returns whether a stream has unfinished work, or raises the error with which its work has failed."""
    status = _library().cuStreamQuery(stream)
    if status and status != _NOT_READY:
        raise driver.CUDADriverError(status)
    return bool(status)
