"""The few ways in which a solver's backend acts on a GPU. tracing.py can note them down in place of that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from ozaki.core.context import KernelError
from ozaki.core.matrix import Matrix
from ozaki.cuda import availability, driver
from ozaki.cuda.binding import Binding
from ozaki.cuda.context import GpuContext
from ozaki.cuda.launches import Launch
from ozaki.cuda.mailbox import MailedLetter

Parsed = TypeVar("Parsed")
Packer: TypeAlias = Callable[[float, float], bytes]  # It packs a number's real and imaginary parts.


class Letter(Protocol):
    """The bytes that one kernel leaves for the host."""

    def read(self, answer: "Answer[Any]") -> bytes:
        """Waits for the kernel, and returns the bytes of one answer."""


@dataclass(slots=True)
class Answer(Generic[Parsed]):
    """Part of a letter. Calling it waits for that part and returns it parsed, as often as need be."""

    letter: Letter
    start: int
    stop: int
    parse: Callable[[bytes], Parsed]
    is_usually_zero: bool = False  # A trace may then take every byte for zero, under a guard.

    def __call__(self) -> Parsed:
        return self.parse(self.letter.read(self))


class _QueuedLetter(MailedLetter):
    """The letter of a kernel that has been launched with no trace."""

    def read(self, answer: Answer[Any]) -> bytes:
        return self.contents()[answer.start : answer.stop]


class Queue:
    """Puts each piece of work on the context's stream at once."""

    def __init__(self, context: GpuContext) -> None:
        self.context, self.card = context, availability.card(context.device)

    def allocate(self, size: int) -> tuple[int, object]:
        """Returns the address of so many new bytes, and an owner that keeps them while it lives."""
        return self.context.allocate(size)

    def packed(self, number: complex, pack: Packer) -> bytes:
        """Returns a number as an argument for `launch` or `invoke`."""
        return pack(number.real, number.imag)

    def launch(self, launch: Launch) -> None:
        """Launches one of our kernels."""
        driver.launch_now(launch, self.card, self.context.stream())

    def post(self, launch: Launch, size: int) -> Letter:
        """Launches a kernel that writes so many bytes for the host, which saves the wait for a copy.

        The last field of its argument is replaced by the address to write to. Unless the answer is unusual,
        the kernel must have finished with every temporary when its last word arrives.
        """
        stream = self.context.uncaptured_stream()
        letter = _QueuedLetter(self.card.number, size, stream)
        try:
            driver.launch_now(launch, self.card, stream, letter.mailbox.address)
        except KernelError:
            letter.mailbox.give_up()
            raise
        return letter

    def invoke(self, binding: Binding, function: Callable[..., int], *arguments: object) -> None:
        """Calls cuBLAS or cuSOLVER. An address must be a `pointer`, and host scratch a ctypes array."""
        binding.invoke(self.context, function, *arguments)

    def perform(self, function: Callable[..., object], *arguments: object) -> None:
        """Does `Backend.perform`."""
        function(*arguments)

    def expect(self, holds: Callable[..., object], *answers: Callable[[], object]) -> bool:
        """Does `Backend.expect`."""
        return bool(holds(*[answer() for answer in answers]))

    def stop_speculating(self) -> None:
        """Does `Backend.stop_speculating`. Only a trace speculates."""

    def backup_for(self, b: Matrix) -> Matrix | None:
        """Returns memory for a copy of the caller's b, if that would let a trace pass the next `expect`.

        The kernel that answers this `expect` must make the copy whenever it is going to fail.
        """
        return None
