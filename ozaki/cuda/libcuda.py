"""The two functions of the CUDA driver that CuPy lacks, or calls without letting other threads run.

They go through ctypes, which takes arguments that were packed beforehand as they are.
"""

import ctypes
import functools
import struct
import sys
from array import array

from cupy.cuda import driver

from ozaki.core.stack import Address

_NOT_READY = 600
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # These are CUlaunchAttributeIDs.
_SIZES = struct.Struct("7I4x")  # A CUlaunchConfig starts with its grid, its block and its shared memory.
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
    sizes = _SIZES.pack(blocks, 1, 1, threads, 1, 1, shared_bytes)
    return [sizes, stream, ctypes.addressof(_STARTS_EARLY), int(early)]


class OneCluster:
    """Holds a CUlaunchConfig whose blocks all form one cluster, at `address`."""

    def __init__(self, blocks: int, threads: int, stream: int) -> None:
        self._attribute = (ctypes.c_uint32 * 18)(_CLUSTER_DIMENSION, 0, blocks, 1, 1)
        rest = struct.pack("3Q", stream, ctypes.addressof(self._attribute), 1)
        self._fields = array("q", _SIZES.pack(blocks, 1, 1, threads, 1, 1, 0) + rest)
        self.address = self._fields.buffer_info()[0]


def try_launch(kernel: int, configuration: int, arguments: int) -> int:
    """Launches a kernel, given the addresses of its configuration and of its list of arguments.

    Returns the driver's status, which is 0 for success.
    """
    return _library().cuLaunchKernelEx(configuration, kernel, arguments, None)


def launch(kernel: int, configuration: int, arguments: int) -> None:
    """Does `try_launch`, and raises if the driver refuses."""
    if status := try_launch(kernel, configuration, arguments):
        raise driver.CUDADriverError(status)


def is_busy(stream: int) -> bool:
    """Returns whether a stream has unfinished work, or raises the error with which its work has failed."""
    status = _library().cuStreamQuery(stream)
    if status and status != _NOT_READY:
        raise driver.CUDADriverError(status)
    return bool(status)
