"""The steps of a traced solve. Each has its arguments ready, but for the addresses and scalars of a call.

A step's `run` returns None, or stops the program by returning how many of the queue's operations are done.
If it returns 0, the solver starts afresh.
"""

import ctypes
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from cupy.cuda import runtime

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


@dataclass(slots=True)
class SolverFrame:
    """The state of one run of a traced solve."""

    context: GpuContext
    stream: int
    mailbox: Workbench
    # Each *slot* is an index of this list: first the operands, then new results, the mailbox and temporaries.
    addresses: list[int]
    scalars: tuple[complex, ...]
    results: list[Array]  # These are the new results that have been made so far.
    owners: dict[int, object]  # These keep the memory of the temporaries' slots.
    host_scratch: list[object]  # A queued routine may yet use these.
    mail: bytes = b""  # These are all the letters so far, one after another.


class SolverStep(Protocol):
    def run(self, frame: SolverFrame) -> int | None: ...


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
        frame.host_scratch.append(scratch := ctypes.create_string_buffer(self.size))
        return scratch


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

    def run(self, frame: SolverFrame) -> int | None:
        frame.addresses[self.slot], frame.owners[self.slot] = frame.context.allocate(self.size)
        return None


class AllocateBackup(Allocate):
    """Gives a slot memory that only the program needs. If there is none, the solver's Python does without."""

    def run(self, frame: SolverFrame) -> int | None:
        try:
            frame.addresses[self.slot], frame.owners[self.slot] = frame.context.allocate(self.size)
        except OutOfMemory:
            return 0
        return None


class UseScratch(Allocate):
    """Gives a slot the workbench's scratch. If there is none, the solver's Python allocates as usual."""

    def run(self, frame: SolverFrame) -> int | None:
        try:
            frame.addresses[self.slot], frame.owners[self.slot] = frame.mailbox.scratch, None
        except OutOfMemory:
            return 0
        return None


@dataclass(slots=True)
class MakeResult:
    """Allocates the next new result. That is left until a step needs it, when the GPU may have work to do."""

    slot: int
    make: ResultMaker

    def run(self, frame: SolverFrame) -> None:
        frame.addresses[self.slot], result = self.make()
        frame.results.append(result)


@dataclass(slots=True)
class Free:
    """Gives a slot's memory back."""

    slot: int

    def run(self, frame: SolverFrame) -> None:
        del frame.owners[self.slot]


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

    def run(self, frame: SolverFrame) -> int | None:
        words, addresses = self.words[:], frame.addresses
        for index, slot, offset in self.pointers:
            words[index] = addresses[slot] + offset
        for index, scalar in self.scalars:
            words[index : index + 2] = array("q", scalar.filled(frame))  # type: ignore[arg-type]
        try:
            driver.launch_packed(self.launch, self.kernel, self.shared_bytes, words, frame.stream)
        except driver.TooManyBlocks:
            return self.done_before
        return None


@dataclass(slots=True)
class Invoke:
    """Calls a routine of cuBLAS or cuSOLVER."""

    binding: Binding
    function: Callable[..., int]
    arguments: list[object]
    pointers: list[tuple[int, int, int]]  # Each is an argument's index, a slot and an offset.
    blanks: list[tuple[int, Blank]]
    # This guard comes just before the call. It runs last, so that filling the arguments overlaps its wait.
    guard: "Guard | None"

    def run(self, frame: SolverFrame) -> int | None:
        arguments, addresses = self.arguments[:], frame.addresses
        for index, slot, offset in self.pointers:
            arguments[index] = pointer(addresses[slot] + offset)
        for index, blank in self.blanks:
            arguments[index] = blank.filled(frame)
        if self.guard and (done := self.guard.run(frame)) is not None:
            return done
        self.binding.invoke_on(frame.context, frame.stream, self.function, arguments)
        return None


@dataclass(slots=True)
class Perform:
    """Calls a Python function that queues work of its own, such as an emulated update."""

    function: Callable[..., object]
    arguments: list[object]
    blanks: list[tuple[int, Blank]]

    def run(self, frame: SolverFrame) -> None:
        arguments = self.arguments[:]
        for index, blank in self.blanks:
            arguments[index] = blank.filled(frame)
        self.function(*arguments)


class MarkLetters:
    """Marks the point after the last letter, so that a guard need not wait for the work that follows it."""

    def run(self, frame: SolverFrame) -> None:
        frame.mailbox.post(frame.stream)


class Check(NamedTuple):
    """One `expect` of the solver's."""

    holds: Callable[..., object]
    answers: list[tuple[slice, Callable[[bytes], object]]]  # Each is part of the mail, and how to parse it.
    done_before: int


@dataclass(slots=True)
class Guard:
    """Waits for any letters that are on their way, and stops the program at the first check that fails."""

    unread: int  # The letters take so many bytes of the mailbox, which can then be written again.
    is_marked: bool  # This says that `MarkLetters` has run since the last of them.
    checks: list[Check]
    restore: LaunchKernel | None  # After a failure, this copies a backup over the caller's operand.

    def run(self, frame: SolverFrame) -> int | None:
        if self.unread:
            if self.is_marked:
                frame.mailbox.wait()
            else:
                runtime.streamSynchronize(frame.stream)
            frame.mail += frame.mailbox.contents[: self.unread]
        for holds, answers, done_before in self.checks:
            parsed = []
            for part, parse in answers:  # A comprehension would cost a call, while the GPU stands idle.
                parsed.append(parse(frame.mail[part]))
            if not holds(*parsed):
                if self.restore:
                    self.restore.run(frame)
                return done_before
        return None


class SolverProgram(NamedTuple):
    """What a solver does for one signature, as long as every answer from the GPU is the usual one."""

    steps: tuple[Callable[[SolverFrame], int | None], ...]  # These are the steps' `run` methods.
    other_slots: tuple[int, ...]  # This has a zero for each slot after the operands'.
    mailbox_slot: int  # The next slot is the allocation that small temporaries share.
    allocations: tuple[Place, ...]  # The solver's allocations got these places, in order.
