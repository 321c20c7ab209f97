"""Pinned host memory in which a kernel leaves a small answer for the host."""

from collections import defaultdict

from cupy.cuda import runtime

from ozaki.core.context import Bytes
from ozaki.cuda.context import out_of_memory_as_such

MAILBOX_BYTES = 2**16


class Mailbox:
    """A piece of pinned memory, with an event that says when it has been written.

    It is used again only after it has been read, since a kernel of an interrupted call may yet write to it.
    """

    def __init__(self, device: int) -> None:
        self.device = device
        with out_of_memory_as_such():
            self.address: int = runtime.hostAlloc(MAILBOX_BYTES, runtime.hostAllocPortable)
            self._posted = runtime.eventCreateWithFlags(runtime.eventDisableTiming)
        self.contents = Bytes.from_address(self.address)

    @staticmethod
    def take(device: int) -> "Mailbox":
        """Returns a mailbox that nobody is using, for the current GPU."""
        try:
            return _unused[device].pop()
        except IndexError:
            return Mailbox(device)

    def post(self, stream: int) -> None:
        """Marks the point in a stream at which the answer has been written."""
        runtime.eventRecord(self._posted, stream)

    def read(self, size: int) -> bytes:
        """Waits for the answer, returns so many bytes of it, and gives the mailbox up."""
        runtime.eventSynchronize(self._posted)
        answer = self.contents[:size]
        self.give_up()
        return answer

    def give_up(self) -> None:
        """Lets another call take the mailbox. No kernel may still be about to write to it."""
        _unused[self.device].append(self)


_unused: dict[int, list[Mailbox]] = defaultdict(list)
