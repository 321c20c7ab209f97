"""Turns a solver's Python into a list of steps, and lets that Python take over from steps that have stopped.

A trace runs the solver on made-up addresses and touches no GPU. Each wait gets the usual answer, and leaves a
guard that checks this. A solver that needs anything else from the GPU, such as a norm itself, has no trace.

A wait leaves the GPU idle, so guards are put off and share one. While the solver could still start afresh,
the work after a guard is even queued ahead of it, on speculation. It is not if that work could do harm: an
overwritten operand would be lost, an emulated update may warn or be recorded, unchecked pivots would send a
swap outside its matrix, and cuSOLVER's LU of a tall matrix can hang.
"""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NoReturn, cast

import cupy
import numpy as np

from ozaki.core.context import Context
from ozaki.core.matrix import Matrix
from ozaki.core.raw import Raw
from ozaki.core.settings import ALIGNMENT, Settings
from ozaki.cuda import driver, solver_launches
from ozaki.cuda import solver_steps as steps
from ozaki.cuda.binding import Binding, pointer
from ozaki.cuda.context import GpuContext
from ozaki.cuda.launches import Launch
from ozaki.cuda.mailbox import MAILBOX_BYTES, SCRATCH_BYTES, unwritten
from ozaki.cuda.queue import Answer, Letter, Packer, Queue
from ozaki.cuda.solver_steps import (
    Blank,
    CallScalar,
    Place,
    ResultMaker,
    SolverFrame,
    SolverProgram,
    SolverStep,
)
from ozaki.planning.tiling import padded

MOST_STEPS = 2048  # A longer solve keeps the GPU so busy that its Python costs nothing.
# Up to this size, temporaries share one allocation for the whole call. It must fit in the scratch.
SHARED_BYTES = 2**22
MOST_BACKUP_BYTES = 2**25  # A solve for more right-hand sides takes so long that one wait adds little.
_LETTER_ALIGNMENT = 16

# The made-up addresses lie beyond every real address and size, and so far apart that no offset joins two.
_FIRST_ADDRESS, _SLOT_BYTES = 2**62, 2**44
_LEAST_ADDRESS = _FIRST_ADDRESS - _SLOT_BYTES // 2

# An argument of one of these types is the same in every call.
_CONSTANTS = int, float, complex, str, type(None), Settings, np.ndarray, FunctionType, ModuleType


class Untraceable(Exception):
    """The solver does something that a list of steps cannot repeat."""


def made_up_address(slot: int) -> int:
    """Returns the address that a slot has during a trace."""
    return _FIRST_ADDRESS + slot * _SLOT_BYTES


def _place(address: int) -> Place:
    """Returns the slot and the offset that a made-up address stands for."""
    slot = (address - _LEAST_ADDRESS) // _SLOT_BYTES
    return Place(slot, address - made_up_address(slot))


def _refuse(*_arguments: Any, **_keywords: Any) -> NoReturn:
    raise Untraceable


class AbsentGpu(Context):
    """The context of a traced solver. Any use of it that does not go through the queue ends the trace."""

    xp = cupy
    stream = allocate = free = empty = array = operations = assign = readable = upload = download = _refuse

    def __init__(self, device: int) -> None:
        self.device = device


class UnknownScalar:
    """Stands for a scalar that differs from call to call, but is not zero. It allows no arithmetic."""

    def __init__(self, number: int, is_conjugate: bool = False) -> None:
        self.number, self.is_conjugate = number, is_conjugate

    def conjugate(self) -> "UnknownScalar":
        return UnknownScalar(self.number, not self.is_conjugate)

    def __eq__(self, other: object) -> NoReturn:
        raise Untraceable


class _UnknownBytes(bytes):
    """Stands for an unknown scalar that has been packed."""

    scalar: CallScalar


class _Owner:
    """Notes that a temporary's last view is gone."""

    def __init__(self, frees: list[steps.Free], slot: int) -> None:
        self._frees, self._slot = frees, slot

    def __del__(self) -> None:
        self._frees.append(steps.Free(self._slot))


class _TracedLetter:
    """A letter that each run will find at this offset in its mail."""

    def __init__(self, tracer: "Tracer", offset: int) -> None:
        self._tracer, self.offset = tracer, offset

    def read(self, answer: Answer[Any]) -> bytes:
        if not answer.is_usually_zero:
            raise Untraceable
        zeros = bytes(answer.stop - answer.start)
        self._tracer.expect(zeros.__eq__, Answer(self, answer.start, answer.stop, bytes))
        return zeros


class Tracer(Queue):
    """Notes each piece of work as a step, for a call with so many operands and with these new results."""

    def __init__(
        self, context: GpuContext, operands: int, results: Sequence[ResultMaker], overwrites: bool
    ) -> None:
        super().__init__(context)
        self._steps: list[SolverStep] = []
        self._operations = 0  # This counts the calls that `Resumer` counts.
        self._operands, self._mailbox_slot = operands, operands + len(results)
        self._shared_slot, self._slots = self._mailbox_slot + 1, self._mailbox_slot + 2
        self._shared_bytes = 0
        self._allocations: list[Place] = []
        self._mail_bytes = 0
        self._unread_bytes = 0
        self._last_post: SolverStep | None = None  # This is the last step that posted a letter.
        # These steps are put off: a result until it is used, and the others until more work comes.
        self._unmade = [steps.MakeResult(slot, make) for slot, make in enumerate(results, operands)]
        self._frees: list[steps.Free] = []
        self._checks: list[steps.Check] = []
        self._speculates = not overwrites
        self._restore: steps.LaunchKernel | None = None  # This is set while a backup allows speculation.
        self._backup: object = None  # This owns the backup's memory meanwhile.
        self._scratch_slot: int | None = None

    def program(self) -> SolverProgram:
        """Returns the steps so far. The last temporaries need none, as the end of the call frees them."""
        self._make_results(range(self._mailbox_slot))
        self._guard()
        # The next call may use the scratch on another stream, so no work on it may be left in this one.
        ends_with_letter = len(self._steps) > 1 and self._steps[-2] is self._last_post
        if self._shared_bytes and ends_with_letter and not self._scratch_slot:
            self._scratch_slot = self._shared_slot
        elif self._shared_bytes:
            self._steps.insert(0, steps.Allocate(self._shared_slot, self._shared_bytes))
        slots = self._slots, self._mailbox_slot, self._scratch_slot
        return SolverProgram(tuple(self._steps), *slots, tuple(self._allocations))

    def _add(self, step: SolverStep) -> None:
        """Notes the step that carries out one operation."""
        if len(self._steps) >= MOST_STEPS:
            raise Untraceable
        self._steps.append(step)
        self._operations += 1

    def _make_results(self, slots: Iterable[int]) -> None:
        """Adds the steps that make any new results among these slots, and all those before them."""
        last = max((slot for slot in slots if slot < self._mailbox_slot), default=-1)
        while self._unmade and self._unmade[0].slot <= last:
            self._steps.append(self._unmade.pop(0))

    def _prepare_for_work(self, slots: Iterable[int]) -> None:
        """Adds the steps that must precede work on these slots, unless that work only posts a letter."""
        self._make_results(slots)
        if self._speculates:  # The work may spoil the memory with which the solver would have resumed.
            self._checks = [check._replace(done_before=0) for check in self._checks]
        elif self._checks:
            self._guard()
        self._steps += self._frees
        self._frees.clear()

    def _guard(self) -> None:
        """Adds a wait for any letters that are on their way, with the checks that have been put off."""
        if not (self._unread_bytes or self._checks):
            return
        self._steps.append(steps.Guard(self._unread_bytes, self._checks, self._restore))
        self._unread_bytes, self._checks = 0, []
        if self._restore:
            self._speculates, self._restore, self._backup = False, None, None

    def _allocate_slot(self, size: int, is_optional: bool = False) -> tuple[Place, _Owner]:
        """Adds the step that allocates a new slot, and returns its place and its owner."""
        slot, self._slots = self._slots, self._slots + 1
        self._prepare_for_work(())
        self._steps.append(steps.Allocate(slot, size, is_optional))
        return Place(slot, 0), _Owner(self._frees, slot)

    def allocate(self, size: int) -> tuple[int, object]:
        if self._shared_bytes + size <= SHARED_BYTES:
            place, owner = Place(self._shared_slot, self._shared_bytes), None
            self._shared_bytes += padded(size, ALIGNMENT)
        else:
            place, owner = self._allocate_slot(size)
        self._operations += 1
        self._allocations.append(place)
        return made_up_address(place.slot) + place.offset, owner

    def stop_speculating(self) -> None:
        self._speculates = False

    def backup_for(self, b: Matrix) -> Matrix | None:
        dtype = b.backend.dtype
        size = b.rows * b.columns * dtype.itemsize
        # After any other operation, there may be more to undo, or a check whose failure would find no copy.
        is_wanted = not (self._speculates or self._operations) and _place(b.address).slot < self._operands
        if not (is_wanted and b.members == 1 and size <= MOST_BACKUP_BYTES):
            return None
        slot = self._slots
        if size <= SCRATCH_BYTES:
            self._scratch_slot, self._slots = slot, slot + 1
        else:
            _start, self._backup = self._allocate_slot(size, is_optional=True)
        address, across = made_up_address(slot), b.rows * dtype.itemsize
        backup = Matrix(b.backend, None, address, b.rows, b.columns, dtype.itemsize, across)
        self._restore = self._launch_step(solver_launches.copy(dtype, backup, b, lower_only=False))
        self._speculates = True
        return backup

    def packed(self, number: complex | UnknownScalar, pack: Packer) -> bytes:
        if not isinstance(number, UnknownScalar):
            return super().packed(number, pack)
        unknown = _UnknownBytes(pack(0, 0))
        unknown.scalar = CallScalar(number.number, number.is_conjugate, pack)
        return unknown

    def _launch_step(self, launch: Launch, last_word: int | None = None) -> steps.LaunchKernel:
        """Returns the step for a launch. A `last_word` replaces the last field of its argument."""
        kernel, shared_bytes = driver.load(launch, self.card)
        words, pointers, scalars = [0], [], []
        for field in launch.argument if last_word is None else (*launch.argument[:-1], last_word):
            own = driver.words_of([field])
            if isinstance(field, _UnknownBytes):
                scalars.append((len(words), field.scalar))
            elif not isinstance(field, bytes):
                pointers += [(at, *_place(x)) for at, x in enumerate(own, len(words)) if x >= _LEAST_ADDRESS]
            words += own
        grid = launch._replace(argument=None)  # A matrix in the argument would keep its memory's owner.
        done = self._operations
        return steps.LaunchKernel(grid, kernel, shared_bytes, array("q", words), pointers, scalars, done)

    def launch(self, launch: Launch) -> None:
        step = self._launch_step(launch)
        if launch.cooperative:  # It may stop the program, and `Resumer` needs every letter until then.
            self._guard()
        self._prepare_for_work(slot for _, slot, _ in step.pointers)
        self._add(step)

    def post(self, launch: Launch, size: int) -> Letter:
        empty = unwritten(size).ljust(padded(size, _LETTER_ALIGNMENT), b"\0")
        size = len(empty)
        if self._unread_bytes + size > MAILBOX_BYTES:
            self._guard()
        step = self._launch_step(launch, made_up_address(self._mailbox_slot) + self._unread_bytes)
        self._make_results(slot for _, slot, _ in step.pointers)
        self._steps.append(steps.ClearMailbox(self._unread_bytes, empty))
        self._add(step)
        self._last_post = step
        letter = _TracedLetter(self, self._mail_bytes)
        self._unread_bytes += size
        self._mail_bytes += size
        return letter

    def invoke(self, binding: Binding, function: Callable[..., int], *arguments: object) -> None:
        pointers: list[tuple[int, int, int]] = []
        blanks: list[tuple[int, Blank]] = []
        for index, each in enumerate(arguments):
            if isinstance(each, pointer) and each.value and each.value >= _LEAST_ADDRESS:
                pointers.append((index, *_place(each.value)))
            elif isinstance(each, _UnknownBytes):
                blanks.append((index, each.scalar))
            elif isinstance(each, ctypes.Array):
                blanks.append((index, steps.HostScratch(ctypes.sizeof(each))))
        self._prepare_for_work(slot for _, slot, _ in pointers)
        self._add(steps.Invoke(binding, function, list(arguments), pointers, blanks))

    def perform(self, function: Callable[..., object], *arguments: object) -> None:
        blanks = [(index, blank) for index, blank in enumerate(map(_blank_for, arguments)) if blank]
        self._prepare_for_work(range(self._mailbox_slot))
        self._add(steps.Perform(function, list(arguments), blanks))

    def expect(self, holds: Callable[..., object], *answers: Callable[[], object]) -> bool:
        if self._restore and self._checks:  # The backup serves only the first check after it.
            self._guard()
        parts = []
        for each in answers:
            if not isinstance(each, Answer):
                raise Untraceable
            offset = cast(_TracedLetter, each.letter).offset
            parts.append((slice(offset + each.start, offset + each.stop), each.parse))
        self._checks.append(steps.Check(holds, parts, self._operations))
        return True


def _blank_for(argument: object) -> Blank | None:
    """Returns how each run fills an argument of `perform`, or None if it is constant."""
    if isinstance(argument, Raw) and argument.address >= _LEAST_ADDRESS:
        return steps.PlacedRaw(_place(argument.address), argument)
    if isinstance(argument, int) and argument >= _LEAST_ADDRESS:
        return _place(argument)
    if isinstance(argument, UnknownScalar):
        return CallScalar(argument.number, argument.is_conjugate)
    if isinstance(argument, AbsentGpu):
        return steps.CallContext()
    if isinstance(argument, _CONSTANTS):
        return None
    raise Untraceable


class _ReadLetter:
    """A letter that has arrived already."""

    def __init__(self, contents: bytes) -> None:
        self._contents = contents

    def read(self, answer: Answer[Any]) -> bytes:
        return self._contents[answer.start : answer.stop]


class Resumer(Queue):
    """Passes over the operations that a program did before it stopped, and then works as any queue does.

    The solver runs again from its start, and gets the program's memory and answers. Up to the stop those were
    the usual ones, so it asks for the same operations as in the trace.
    """

    def __init__(self, program: SolverProgram, frame: SolverFrame, done: int) -> None:
        super().__init__(frame.context)
        self._frame, self._done = frame, done
        self._allocations = iter(program.allocations)
        self._shared_slot = program.mailbox_slot + 1
        self._mail_bytes = 0

    def _is_done(self) -> bool:
        """Counts an operation, and returns whether the program has done it."""
        self._done -= 1
        return self._done >= 0

    def allocate(self, size: int) -> tuple[int, object]:
        if not self._is_done():
            return super().allocate(size)
        place = next(self._allocations)
        owner = None if place.slot == self._shared_slot else self._frame.owners.pop(place.slot, None)
        return place.filled(self._frame), owner

    def launch(self, launch: Launch) -> None:
        if not self._is_done():
            super().launch(launch)

    def post(self, launch: Launch, size: int) -> Letter:
        if not self._is_done():
            return super().post(launch, size)
        start = self._mail_bytes
        self._mail_bytes += padded(size, _LETTER_ALIGNMENT)
        return _ReadLetter(self._frame.mail[start : start + size])

    def invoke(self, binding: Binding, function: Callable[..., int], *arguments: object) -> None:
        if not self._is_done():
            super().invoke(binding, function, *arguments)

    def perform(self, function: Callable[..., object], *arguments: object) -> None:
        if not self._is_done():
            function(*arguments)
