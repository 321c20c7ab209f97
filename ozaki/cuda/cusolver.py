"""Calls cuSOLVER's routines, such as cusolverDnXpotrf or cusolverDnDorgqr, with LAPACK's arguments."""

import ctypes
import functools
from collections.abc import Sequence

from ozaki.core.backend import LapackArgument, Vector, Workspace
from ozaki.core.cache import cached
from ozaki.core.context import Context, OutOfMemory
from ozaki.core.layout import DType
from ozaki.core.matrix import Integers, Matrix
from ozaki.cuda.binding import Binding, Handle, int64, pointer

_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # These are values of cudaDataType.
_FLAGS = {"L": 0, "U": 1, "R": 1, "N": 0, "T": 1, "C": 2, "V": 1}  # Its enumerations agree on shared letters.


def _create(what: str) -> ctypes.c_void_p:
    """Returns the object that one of cuSOLVER's `Create` functions makes."""
    if status := CUSOLVER.function(what)(ctypes.byref(made := ctypes.c_void_p())):
        raise OutOfMemory(
            f"cuSOLVER does not start (status {status}): the GPU may have too little memory free"
        )
    return made


def _new_handle(context: Context) -> Handle:
    """Creates the handle for a GPU, and keeps it."""
    return CUSOLVER.handles.setdefault(context.device, Handle(_create("Create")))


CUSOLVER = Binding("cusolver", "cusolverDn", "SetStream", _new_handle)


@functools.cache
def _default_parameters() -> ctypes.c_void_p:
    return _create("CreateParams")


def call(context: Context, name: str, dtype: DType, arguments: Sequence[LapackArgument]) -> object:
    """Queues a routine for one matrix. Keep what it returns until that has run.

    The last argument is `info`. The routine's generic form is used if it has one, and then any integers
    before `info`, such as pivots, must have 64 bits.
    """
    if not _has_generic_form(name):
        _call_typed(context, name, dtype, arguments)
        return None
    kind = _TYPES[dtype.char]
    inputs: list[object] = [_default_parameters()]
    outputs = []
    shape: list[object] = [name, kind, context.device, context.stream()]  # The workspace depends on these.
    for each in arguments:
        if isinstance(each, Matrix):
            inputs += kind, pointer(each.address), int64(leading := each.leading)
            shape.append(leading)
        elif isinstance(each, Integers):
            outputs.append(pointer(each.address))
        elif isinstance(each, Vector):
            inputs += kind, pointer(each.column.address)
        elif not isinstance(each, Workspace):
            inputs.append(_FLAGS[each] if isinstance(each, str) else int64(each))
            shape.append(each)
    info, sizes = outputs.pop(), cached(_unknown_sizes, *shape)
    if not sizes:
        answer = (ctypes.c_size_t * 2)()
        ask = CUSOLVER.function(f"X{name}_bufferSize")
        CUSOLVER.invoke(context, ask, *inputs, kind, answer, ctypes.byref(answer, 8))
        sizes[:] = answer
    device_bytes, host_bytes = sizes
    on_device, _owner = context.allocate(device_bytes or 1)
    on_host = ctypes.create_string_buffer(host_bytes) if host_bytes else None
    scratch = pointer(on_device), int64(device_bytes), on_host, int64(host_bytes)
    CUSOLVER.invoke(context, CUSOLVER.function(f"X{name}"), *inputs, *outputs, kind, *scratch, info)
    return on_host


@functools.cache
def _has_generic_form(name: str) -> bool:
    return hasattr(CUSOLVER.library, f"cusolverDnX{name}")


def _call_typed(context: Context, name: str, dtype: DType, arguments: Sequence[LapackArgument]) -> None:
    """Queues a routine that has a form for each type, and in it `work`, `lwork` and `info` at the end."""
    words: list[object] = []
    for each in arguments:
        if isinstance(each, Matrix):
            words += pointer(each.address), each.leading
        elif isinstance(each, Vector | Integers):
            words.append(pointer((each.column if isinstance(each, Vector) else each).address))
        elif not isinstance(each, Workspace):
            words.append(_FLAGS[each] if isinstance(each, str) else each)
    info, length = words.pop(), ctypes.c_int()
    CUSOLVER.invoke(
        context, CUSOLVER.function(f"{name}_bufferSize", dtype.char), *words, ctypes.byref(length)
    )
    work, _owner = context.allocate(max(length.value, 1) * dtype.itemsize)
    CUSOLVER.invoke(context, CUSOLVER.function(name, dtype.char), *words, pointer(work), length, info)


def _unknown_sizes(*shape: object) -> list[int]:
    """Returns the list in which the cache keeps a call's two workspace sizes, once they are known."""
    return []
