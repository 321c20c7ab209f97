"""Calls cuSOLVER's routines, such as cusolverDnXpotrf or cusolverDnDorgqr, with LAPACK's arguments."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ozaki.core.backend import LapackArgument, Vector, Workspace
from ozaki.core.cache import cached
from ozaki.core.context import Context, OutOfMemory
from ozaki.core.layout import DType
from ozaki.core.matrix import Integers, Matrix
from ozaki.cuda.binding import Binding, Handle, int64, pointer
from ozaki.cuda.context import GpuContext
from ozaki.cuda.queue import Queue

# This is one of a routine's arguments: the function that gives it its C type, and its value.
_Word: TypeAlias = tuple[Callable[[int], object], int]

_TYPES = {"f": 0, "d": 1, "F": 4, "D": 5}  # These are values of cudaDataType.
_REAL_TYPES = {0: 0, 1: 1, 4: 0, 5: 1}  # These lead from each to the type of its real part.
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


def call(queue: Queue, name: str, dtype: DType, arguments: Sequence[LapackArgument]) -> object:
    """Queues a routine for one matrix. Keep what it returns until that has run.

    The last argument is `info`. The routine's generic form is used if it has one, and then any integers
    before `info`, such as pivots, must have 64 bits.
    """
    if not _has_generic_form(name):
        _call_typed(queue, name, dtype, arguments)
        return None
    kind = _TYPES[dtype.char]
    *outputs, info = (pointer(each.address) for each in arguments if isinstance(each, Integers))
    words = _words([each for each in arguments if not isinstance(each, Integers)], kind)
    device_bytes, host_bytes = cached(_generic_workspace, name, kind, *_without_addresses(queue, words))
    on_device, _owner = queue.allocate(device_bytes or 1)
    on_host = ctypes.create_string_buffer(host_bytes) if host_bytes else None
    inputs = _default_parameters(), *_in_c(words)
    scratch = pointer(on_device), int64(device_bytes), on_host, int64(host_bytes)
    queue.invoke(CUSOLVER, CUSOLVER.function(f"X{name}"), *inputs, *outputs, kind, *scratch, info)
    return on_host


def getrf(queue: Queue, dtype: DType, a: Matrix, pivots: Integers, info: Integers) -> None:
    """Queues the typed LU, which is quicker to start than the generic one and writes pivots of 32 bits."""
    words = _words((a.rows, a.columns, a))
    length = cached(_typed_workspace, "getrf", dtype, *_without_addresses(queue, words))
    work, _owner = queue.allocate(max(length, 1) * dtype.itemsize)
    last = pointer(work), pointer(pivots.address), pointer(info.address)
    queue.invoke(CUSOLVER, CUSOLVER.function("getrf", dtype.char), *_in_c(words), *last)


@functools.cache
def _has_generic_form(name: str) -> bool:
    return hasattr(CUSOLVER.library, f"cusolverDnX{name}")


def _call_typed(queue: Queue, name: str, dtype: DType, arguments: Sequence[LapackArgument]) -> None:
    """Queues a routine that has a form for each type, and in it `work`, `lwork` and `info` at the end."""
    *words, info = _words(arguments)
    length = cached(_typed_workspace, name, dtype, *_without_addresses(queue, words))
    work, _owner = queue.allocate(max(length, 1) * dtype.itemsize)
    last = pointer(work), length, *_in_c([info])
    queue.invoke(CUSOLVER, CUSOLVER.function(name, dtype.char), *_in_c(words), *last)


def _words(arguments: Sequence[LapackArgument], kind: int | None = None) -> list[_Word]:
    """Returns LAPACK's arguments as a typed routine takes them, or with its type's `kind` a generic one."""
    size, before_array = (int, []) if kind is None else (int64, [(int, kind)])
    words: list[_Word] = []
    for each in arguments:
        if isinstance(each, Matrix):
            words += *before_array, (pointer, each.address), (size, each.leading)
        elif isinstance(each, Vector):
            own_kind = [(int, _REAL_TYPES[kind])] if each.is_real and kind is not None else before_array
            words += *own_kind, (pointer, each.column.address)
        elif isinstance(each, Integers):
            words.append((pointer, each.address))
        elif not isinstance(each, Workspace):
            words.append((int, _FLAGS[each]) if isinstance(each, str) else (size, each))
    return words


def _in_c(words: Sequence[_Word]) -> list[object]:
    """Returns the words as ctypes takes them."""
    return [convert(value) for convert, value in words]


def _without_addresses(queue: Queue, words: Sequence[_Word]) -> tuple[int, int, tuple[_Word, ...]]:
    """Returns all that a workspace depends on: the device, the stream, and the words with null pointers."""
    shape = tuple([(pointer, 0) if word[0] is pointer else word for word in words])
    return queue.card.number, queue.context.stream(), shape


def _generic_workspace(
    name: str, kind: int, device: int, stream: int, words: Sequence[_Word]
) -> tuple[int, int]:
    """Returns how many bytes a generic routine wants on the GPU and on the host."""
    sizes, ask = (ctypes.c_size_t * 2)(), CUSOLVER.function(f"X{name}_bufferSize")
    arguments = _default_parameters(), *_in_c(words), kind, sizes, ctypes.byref(sizes, 8)
    CUSOLVER.invoke(GpuContext(device, stream=lambda: stream), ask, *arguments)
    return sizes[0], sizes[1]


def _typed_workspace(name: str, dtype: DType, device: int, stream: int, words: Sequence[_Word]) -> int:
    """Returns how many entries of workspace a typed routine wants."""
    length, ask = ctypes.c_int(), CUSOLVER.function(f"{name}_bufferSize", dtype.char)
    CUSOLVER.invoke(GpuContext(device, stream=lambda: stream), ask, *_in_c(words), ctypes.byref(length))
    return length.value
