"""The calls that ozaki makes to cuSOLVER's factorizations."""

import ctypes
import functools
import threading

from ozaki.core.context import Context, OutOfMemory
from ozaki.core.layout import DType
from ozaki.cuda.binding import Binding, Handle, int64, pointer

_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # These are values of cudaDataType.


def _create(what: str) -> ctypes.c_void_p:
    if status := CUSOLVER.function(what)(ctypes.byref(made := ctypes.c_void_p())):
        raise OutOfMemory(
            f"cuSOLVER does not start (status {status}): the GPU may have too little memory free"
        )
    return made


def _new_handle(context: Context) -> Handle:
    return CUSOLVER.handles.setdefault(context.device, Handle(_create("Create"), threading.Lock()))


CUSOLVER = Binding("cusolver", "cusolverDn", "SetStream", _new_handle)


@functools.cache
def _default_parameters() -> ctypes.c_void_p:
    return _create("CreateParams")


def factor(
    context: Context,
    name: str,
    dtype: DType,
    shape: tuple[int, int],
    address: int,
    leading: int,
    *outputs: int,
) -> object:
    """Queues "potrf" or "getrf" of a column-major matrix. Keep what it returns until that has run.

    `shape` is the routine's two arguments before the matrix: uplo and n, or m and n. `outputs` are the
    addresses of any pivots, which are int64, and of `info`.
    """
    kind, (*pivots, info), sizes = _TYPES[dtype.char], map(pointer, outputs), (ctypes.c_size_t * 2)()
    start = _default_parameters(), *map(int64, shape), kind, pointer(address), int64(leading)
    CUSOLVER.invoke(
        context, CUSOLVER.function(f"X{name}_bufferSize"), *start, kind, sizes, ctypes.byref(sizes, 8)
    )
    device_bytes, host_bytes = sizes
    (on_device, _owner), on_host = context.allocate(device_bytes or 1), (ctypes.c_char * host_bytes)()
    scratch = pointer(on_device), int64(device_bytes), on_host, int64(host_bytes)
    CUSOLVER.invoke(context, CUSOLVER.function(f"X{name}"), *start, *pivots, kind, *scratch, info)
    return on_host
