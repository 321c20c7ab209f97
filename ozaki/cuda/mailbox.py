"""Memory that calls take turns with, above all pinned memory in which a kernel leaves a small answer."""

import functools
from array import array
from collections import defaultdict
from ctypes import c_char
from typing import Any, ClassVar, Self

from cupy.cuda import runtime

from ozaki.core.context import Bytes
from ozaki.cuda import libcuda
from ozaki.cuda.context import out_of_memory_as_such

MAILBOX_BYTES = 2**16
_BLANK = -(2**62)  # This word has not arrived yet. As a float64 it is -2.
SCRATCH_BYTES = 2**22


class Mailbox:
    """A piece of pinned memory, in which a kernel leaves an answer.

    The host either waits for an event after the kernel, with `post` and `read`, or sees the words arrive,
    with `clear` and `watch`. The second needs nothing in the stream, and the kernel need not have ended.

    It is used again only after it has been read, since a kernel of an interrupted call may yet write to it.
    """

    _unused: ClassVar[dict[int, list[Any]]] = defaultdict(list)

    def __init__(self, device: int) -> None:
        self.device = device
        with out_of_memory_as_such():
            self.address: int = runtime.hostAlloc(MAILBOX_BYTES, runtime.hostAllocPortable)
            self.posted = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        self.contents = Bytes.from_address(self.address)
        self._words = memoryview((c_char * MAILBOX_BYTES).from_address(self.address)).cast("B").cast("q")

    @classmethod
    def take(cls, device: int) -> Self:
        """Returns a mailbox that nobody is using, for the current GPU."""
        try:
            return cls._unused[device].pop()
        except IndexError:
            return cls(device)

    def post(self, stream: int) -> None:
        """Marks the point in a stream at which the answer has been written."""
        runtime.eventRecord(self.posted, stream)

    def read(self, size: int) -> bytes:
        """Waits for the answer, returns so many bytes of it, and gives the mailbox up."""
        runtime.eventSynchronize(self.posted)
        answer = self.contents[:size]
        self.give_up()
        return answer

    def clear(self, size: int) -> None:
        """Blanks so many bytes for `watch`. The kernel must write each word once, and never a blank."""
        self._watched = self._words[: size // 8]
        self._watched[:] = array("q", [_BLANK]) * len(self._watched)

    def watch(self, stream: int) -> bytes:
        """Waits until a kernel on this stream has written every blank word. The rest is as in `read`."""
        while _BLANK in self._watched and libcuda.is_busy(stream):
            pass
        answer = self._watched.tobytes()
        self.give_up()
        return answer

    def give_up(self) -> None:
        """Lets another call take the mailbox. No kernel may still be about to write to it."""
        self._unused[self.device].append(self)


class Workbench(Mailbox):
    """The mailbox of a traced solve. It also keeps some memory on the GPU, which saves an allocation.

    No work that uses this scratch may still be queued when the workbench is given up.
    """

    _unused: ClassVar[dict[int, list[Any]]] = defaultdict(list)

    @functools.cached_property
    def scratch(self) -> int:
        """The address of `SCRATCH_BYTES` on the GPU, which are allocated at first use and never freed."""
        with out_of_memory_as_such():
            return runtime.malloc(SCRATCH_BYTES)
