"""The one way in which ozaki calls cuBLAS and cuSOLVER: through ctypes, on handles of its own.

`nvmath.bindings` would not serve. It looks each function up among the whole process's symbols first, so it
would take `ozaki run`'s entry points for the library's own, or another cuBLAS than the one that CuPy loaded.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ozaki.core.context import Context

# Declared argument types would be converted anew by each call. ctypes takes a bare int for a C int.
pointer, int64 = ctypes.c_void_p.from_param, ctypes.c_int64.from_param

TYPE_LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}


class Handle(NamedTuple):
    """Threads take turns with a handle, from setting its stream to the end of the call."""

    address: Any
    lock: threading.Lock


class Binding:
    """A library's functions. `new_handle` makes a handle for a context, and may keep it in `handles`."""

    def __init__(self, name: str, prefix: str, set_stream: str, new_handle: Callable[[Any], Handle]) -> None:
        self.name, self._prefix, self._set_stream, self._new_handle = name, prefix, set_stream, new_handle
        self.handles: dict[int | None, Handle] = {}
        self.function = functools.cache(self._find)

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(self.name).abs_path)

    def _find(self, name: str, type_character: str = "") -> Any:
        """Returns the function of this name, after the prefix and the letter for NumPy's type character."""
        return self.library[f"{self._prefix}{TYPE_LETTERS.get(type_character, '')}{name}"]

    def invoke(self, context: Context, function: Any, *arguments: Any) -> None:
        """Calls a function that takes a handle first, on the context's stream, and raises if it fails."""
        stream, handle = (
            pointer(context.stream()),
            self.handles.get(context.device) or self._new_handle(context),
        )
        with handle.lock:
            self.function(self._set_stream)(handle.address, stream)
            status = function(handle.address, *arguments)
        if status:
            raise RuntimeError(f"{function.__name__} failed with status {status}")
