"""The one way in which ozaki calls cuBLAS and cuSOLVER: through ctypes, on handles of its own.

`nvmath.bindings` would not serve. It looks each function up among the whole process's symbols first, so it
would take `ozaki run`'s entry points for the library's own, or another cuBLAS than the one that CuPy loaded.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from ozaki.core.context import Context

if TYPE_CHECKING:
    from ozaki.cuda.context import GpuContext

# Declared argument types would be converted anew by each call. ctypes takes a bare int for a C int.
int64 = ctypes.c_int64.from_param
pointer = ctypes.c_void_p  # Unlike what `from_param` makes, it still shows its address, which a trace needs.

TYPE_LETTERS = {"f": "S", "d": "D", "F": "C", "D": "Z"}


@dataclass(slots=True)
class Handle:
    """A library's handle. Threads take turns with it, from setting its stream to the end of the call."""

    address: object
    stream: int | None = None  # This is the stream that it was last given.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Binding:
    """A library's functions. `new_handle` makes a handle for a context, and may keep it in `handles`."""

    def __init__(
        self, name: str, prefix: str, set_stream: str, new_handle: Callable[["GpuContext"], Handle]
    ) -> None:
        self.name, self._prefix, self._set_stream, self._new_handle = name, prefix, set_stream, new_handle
        self.handles: dict[int | None, Handle] = {}
        self.function = functools.cache(self._find)

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        """The shared library, which is the one that CuPy has loaded or would load."""
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(self.name).abs_path)

    def _find(self, name: str, type_character: str = "") -> Callable[..., int]:
        """Returns the function of this name, after the prefix and the letter for NumPy's type character."""
        return self.library[f"{self._prefix}{TYPE_LETTERS.get(type_character, '')}{name}"]

    def invoke(self, context: Context, function: Callable[..., int], *arguments: object) -> None:
        """Calls a function that takes a handle first, on the context's stream, and raises if it fails."""
        self.invoke_on(context, context.stream(), function, arguments)

    def invoke_on(
        self, context: Context, stream: int, function: Callable[..., int], arguments: Sequence[object]
    ) -> None:
        """Does `invoke` for a caller that has looked the context's stream up already."""
        handle = self.handles.get(context.device) or self._new_handle(cast("GpuContext", context))
        with handle.lock:
            # Only the default stream, 0, need not be set twice. Any other may have been destroyed, and its
            # address given to a new stream.
            if stream or handle.stream != 0:
                handle.stream = None
                self.function(self._set_stream)(handle.address, pointer(stream))
                handle.stream = stream
            status = function(handle.address, *arguments)
        if status:
            raise RuntimeError(f"{function.__name__} failed with status {status}")
