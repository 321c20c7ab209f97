"""Memory that calls take turns with, above all pinned memory in which a kernel leaves a small answer."""

import functools
from collections import defaultdict
from ctypes import c_char
from typing import Any, ClassVar, Self

from cupy.cuda import runtime

from ozaki.core.context import Bytes
from ozaki.cuda import libcuda
from ozaki.cuda.context import out_of_memory_as_such

MAILBOX_BYTES = 2**16
SCRATCH_BYTES = 2**24  # A solve that needs more takes so long that one allocation adds little.
# These four bytes stand for a word that has not arrived yet. An answer that happens to hold them is still
# read rightly, but only once its stream is idle.
_BLANK = b"\xa5\xc3\x5a\xf7"


def unwritten(size: int) -> bytes:
    """Returns what a mailbox must hold before a kernel writes so many bytes to it."""
    return _BLANK * (size // len(_BLANK))


class Mailbox:
    """A piece of pinned memory, in which a kernel leaves an answer.

    The host blanks the answer's place, and then sees the words arrive. That needs nothing in the stream, and
    the kernel need not have ended. It must write each word once.

    It is used again only after it has been read, since a kernel of an interrupted call may yet write to it.
    """

    _unused: ClassVar[dict[int, list[Any]]] = defaultdict(list)

    def __init__(self, device: int) -> None:
        self.device = device
        with out_of_memory_as_such():
            self.address: int = runtime.hostAlloc(MAILBOX_BYTES, runtime.hostAllocPortable)
        self._contents = Bytes.from_address(self.address)
        self.memory = memoryview((c_char * MAILBOX_BYTES).from_address(self.address)).cast("B")

    @classmethod
    def take(cls, device: int) -> Self:
        """Returns a mailbox that nobody is using, for the current GPU."""
        try:
            return cls._unused[device].pop()
        except IndexError:
            return cls(device)

    def watch(self, size: int, stream: int) -> bytes:
        """Waits until kernels on this stream have written the first so many bytes, and returns those."""
        while _BLANK in self._contents[:size] and libcuda.is_busy(stream):
            pass
        return self._contents[:size]

    def give_up(self) -> None:
        """Lets another call take the mailbox. No kernel may still be about to write to it."""
        self._unused[self.device].append(self)


class MailedLetter:
    """So many bytes that a kernel is going to write to a mailbox. Make it before that kernel is launched."""

    def __init__(self, device: int, size: int, stream: int) -> None:
        self.mailbox, self._size, self._stream = Mailbox.take(device), size, stream
        self.mailbox.memory[:size] = unwritten(size)
        self._contents: bytes | None = None

    def contents(self) -> bytes:
        """Waits for the letter and returns it, as often as need be. The first call gives the mailbox up."""
        if self._contents is None:
            self._contents = self.mailbox.watch(self._size, self._stream)
            self.mailbox.give_up()
        return self._contents


class Workbench(Mailbox):
    """The mailbox of a traced solve. It also keeps some memory on the GPU, which saves an allocation.

    All work must have finished with this scratch when the workbench is given up.
    """

    _unused: ClassVar[dict[int, list[Any]]] = defaultdict(list)

    @functools.cached_property
    def scratch(self) -> int:
        """The address of `SCRATCH_BYTES` on the GPU, which are allocated at first use and never freed."""
        with out_of_memory_as_such():
            return runtime.malloc(SCRATCH_BYTES)
