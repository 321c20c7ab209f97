"""The steps of a traced solve, and the frame in which they become calls whose arguments lie ready.

Such a call returns None, or stops the program by returning how many of the queue's operations are done.
If it returns 0, the solver starts afresh.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from ozaki.core.context import OutOfMemory
from ozaki.core.layout import Array
from ozaki.core.raw import Raw
from ozaki.cuda import driver
from ozaki.cuda.binding import Binding, pointer
from ozaki.cuda.context import GpuContext
from ozaki.cuda.launches import Launch
from ozaki.cuda.mailbox import Workbench
from ozaki.cuda.queue import Packer

ResultMaker: TypeAlias = Callable[[], tuple[int, Array]]  # It returns a new result's address and array.
ReadyCall: TypeAlias = Callable[[], int | None]

_MOST_FILLS = 64  # About so many arguments are filled at a time, so that the GPU need not wait for the rest.


class SolverStep(Protocol):
    def bind(self, frame: "SolverFrame") -> Iterator[ReadyCall]:
        """Yields the calls that carry the step out in this frame."""


class SolverProgram(NamedTuple):
    """What a solver does for one signature, as long as every answer from the GPU is the usual one.

    Its memory is numbered in *slots*: first the operands, then new results, the mailbox and temporaries.
    """

    steps: tuple[SolverStep, ...]
    slots: int
    mailbox_slot: int  # The next slot is the allocation that small temporaries share.
    scratch_slot: int | None  # This slot has the workbench's scratch for its memory.
    allocations: tuple["Place", ...]  # The solver's allocations got these places, in order.


class SolverFrame:
    """A program's calls for one stream and one workbench, with the state of the run that is using them."""

    def __init__(self, program: SolverProgram, context: GpuContext, stream: int, mailbox: Workbench) -> None:
        self.context, self.stream, self.mailbox = context, stream, mailbox
        self.addresses = [0] * program.slots  # A slot that has an address already keeps it for every run.
        self.addresses[program.mailbox_slot] = mailbox.address
        if program.scratch_slot:
            self.addresses[program.scratch_slot] = mailbox.scratch
        self.scalars: tuple[complex, ...] = ()
        self.results: list[Array] = []  # These are the new results that have been made so far.
        self.owners: dict[int, object] = {}  # These keep the memory of the temporaries' slots.
        self.mail = b""  # These are all the letters so far, one after another.
        self.calls: list[ReadyCall] = []
        self.arguments: list[array[int]] = []  # These keep the kernels' arguments, which go by address.
        self._fills: _Fills | None = None
        for step in program.steps:
            calls = list(step.bind(self))  # This may first append the call that fills their arguments.
            self.calls += calls
            if isinstance(step, Allocate | MakeResult) or (self._fills and self._fills.count > _MOST_FILLS):
                self._fills = None

    def fill_address(self, words: "array[int]", index: int, slot: int, offset: int) -> None:
        """Arranges for a word to hold an offset from a slot's address, by the time of the next call."""
        if self.addresses[slot]:
            words[index] = self.addresses[slot] + offset
        else:
            self._open_fills().addresses.append((words, index, slot, offset))

    def fill(self, target: Any, key: int | slice, blank: "Blank") -> None:
        """Arranges for `target[key]` to hold a blank's value, by the time of the next call."""
        self._open_fills().blanks.append((target, key, blank))

    def _open_fills(self) -> "_Fills":
        """Returns the call that fills the next step's arguments. That must come after any allocation."""
        if not self._fills:
            self._fills = _Fills([], [])
            self.calls.append(partial(self._fills.run, self))
        return self._fills


@dataclass(slots=True)
class _Fills:
    """Writes one run's addresses and scalars into the arguments of some consecutive steps."""

    addresses: list[tuple["array[int]", int, int, int]]
    blanks: list[tuple[Any, int | slice, "Blank"]]

    @property
    def count(self) -> int:
        return len(self.addresses) + len(self.blanks)

    def run(self, frame: SolverFrame) -> None:
        addresses = frame.addresses
        for words, index, slot, offset in self.addresses:
            words[index] = addresses[slot] + offset
        for target, key, blank in self.blanks:
            target[key] = blank.filled(frame)


class Place(NamedTuple):
    """An address, as an offset in bytes from that of a slot."""

    slot: int
    offset: int

    def filled(self, frame: SolverFrame) -> int:
        return frame.addresses[self.slot] + self.offset


class PlacedRaw(NamedTuple):
    """An array at a place."""

    place: Place
    raw: Raw

    def filled(self, frame: SolverFrame) -> Raw:
        return Raw(self.place.filled(frame), self.raw.layout, self.raw.library)


class CallScalar(NamedTuple):
    """One of the call's scalars or its conjugate, as a number, or as bytes if there is a `pack`."""

    number: int
    is_conjugate: bool
    pack: Packer | None = None

    def filled(self, frame: SolverFrame) -> complex | bytes:
        value = frame.scalars[self.number]
        value = value.conjugate() if self.is_conjugate else value
        return self.pack(value.real, value.imag) if self.pack else value


class HostScratch(NamedTuple):
    """Host memory that a routine writes to, so that each run needs its own."""

    size: int

    def filled(self, frame: SolverFrame) -> object:
        return ctypes.create_string_buffer(self.size)


class CallContext:
    """The context of the call."""

    def filled(self, frame: SolverFrame) -> GpuContext:
        return frame.context


Blank = Place | PlacedRaw | CallScalar | HostScratch | CallContext  # It is an argument that each run fills.


@dataclass(slots=True)
class Allocate:
    """Gives a slot new memory."""

    slot: int
    size: int
    is_optional: bool = False  # This says that the solver's Python can do without it.

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        yield partial(self.run, frame)

    def run(self, frame: SolverFrame) -> int | None:
        try:
            frame.addresses[self.slot], frame.owners[self.slot] = frame.context.allocate(self.size)
        except OutOfMemory:
            if self.is_optional:
                return 0
            raise
        return None


@dataclass(slots=True)
class MakeResult:
    """Allocates the next new result. That is left until a step needs it, when the GPU may have work to do."""

    slot: int
    make: ResultMaker

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        yield partial(self.run, frame)

    def run(self, frame: SolverFrame) -> None:
        frame.addresses[self.slot], result = self.make()
        frame.results.append(result)


@dataclass(slots=True)
class Free:
    """Gives a slot's memory back."""

    slot: int

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        yield partial(frame.owners.__delitem__, self.slot)


@dataclass(slots=True)
class LaunchKernel:
    """Launches one of our kernels. It stops the program if the stream is too narrow for the launch."""

    launch: Launch
    kernel: int
    shared_bytes: int
    words: "array[int]"
    pointers: list[tuple[int, int, int]]  # Each is a word's index, a slot and an offset.
    scalars: list[tuple[int, CallScalar]]  # Each fills two words from an index.
    done_before: int

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        frame.arguments.append(words := self.words[:])
        for index, slot, offset in self.pointers:
            frame.fill_address(words, index, slot, offset)
        for index, scalar in self.scalars:
            frame.fill(memoryview(words).cast("B"), slice(8 * index, 8 * index + 16), scalar)
        launch = driver.launcher(self.launch, self.kernel, self.shared_bytes, words, frame.stream)
        yield partial(self._try, launch) if self.launch.cooperative else launch

    def _try(self, launch: ReadyCall) -> int | None:
        try:
            return launch()
        except driver.TooManyBlocks:
            return self.done_before


@dataclass(slots=True)
class Invoke:
    """Calls a routine of cuBLAS or cuSOLVER."""

    binding: Binding
    function: Callable[..., int]
    arguments: list[object]
    pointers: list[tuple[int, int, int]]  # Each is an argument's index, a slot and an offset.
    blanks: list[tuple[int, Blank]]

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        arguments, words = self.arguments[:], array("q", [0] * len(self.pointers))
        for word, (index, slot, offset) in enumerate(self.pointers):
            arguments[index] = pointer.from_buffer(words, 8 * word)  # Each call reads the word anew.
            frame.fill_address(words, word, slot, offset)
        for index, blank in self.blanks:
            frame.fill(arguments, index, blank)
        yield partial(self.binding.invoke_on, frame.context, frame.stream, self.function, arguments)


@dataclass(slots=True)
class Perform:
    """Calls a Python function that queues work of its own, such as an emulated update."""

    function: Callable[..., object]
    arguments: list[object]
    blanks: list[tuple[int, Blank]]

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        yield partial(self.run, frame)

    def run(self, frame: SolverFrame) -> None:
        arguments = self.arguments[:]
        for index, blank in self.blanks:
            arguments[index] = blank.filled(frame)
        self.function(*arguments)


@dataclass(slots=True)
class ClearMailbox:
    """Blanks the place of the next letter."""

    start: int
    contents: bytes

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        place = slice(self.start, self.start + len(self.contents))
        yield partial(frame.mailbox.memory.__setitem__, place, self.contents)


class Check(NamedTuple):
    """One `expect` of the solver's."""

    holds: Callable[..., object]
    answers: list[tuple[slice, Callable[[bytes], object]]]  # Each is part of the mail, and how to parse it.
    done_before: int


@dataclass(slots=True)
class Guard:
    """Waits for any letters that are on their way, and stops the program at the first check that fails."""

    unread: int  # The letters take so many bytes of the mailbox, which can then be written again.
    checks: list[Check]
    restore: LaunchKernel | None  # After a failure, this copies a backup over the caller's operand.

    def bind(self, frame: SolverFrame) -> Iterator[ReadyCall]:
        (restore,) = self.restore.bind(frame) if self.restore else (None,)
        yield partial(self.run, frame, restore)

    def run(self, frame: SolverFrame, restore: ReadyCall | None) -> int | None:
        mail = frame.mail = frame.mail + frame.mailbox.watch(self.unread, frame.stream)
        for holds, answers, done_before in self.checks:
            parsed = []
            for part, parse in answers:  # A comprehension would cost a call, while the GPU stands idle.
                parsed.append(parse(mail[part]))
            if not holds(*parsed):
                if restore:
                    restore()
                return done_before
        return None
