"""A program: steps, and the memory that they need. It is data, and can be built and printed without a GPU."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from ozaki.core.context import Action, KernelError, OutOfMemory
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import Address
from ozaki.core.steps import Step
from ozaki.cpu import stages as reference
from ozaki.planning.dispatch import Card
from ozaki.planning.tiling import padded
from ozaki.report import logger

T = TypeVar("T", covariant=True)
U = TypeVar("U")
Unroll: TypeAlias = Callable[[], Iterable[Step]]

MOST_STEPS = 64  # that are kept; the rest of a longer program is made again by each run
OVERSTEP = 2**23  # the room that planning takes under too small a cap, so that the error can name the least
TRACE = logging.DEBUG // 2  # the level at which each new program is logged


class Region(NamedTuple):
    """One allocation."""

    name: str
    lasting: bool  # it is kept for the call's later programs
    counted: bool = True  # as workspace
    on_host: bool = False  # even in a program for a GPU


SCRATCH = Region("scratch", lasting=False)


@dataclass(frozen=True, eq=False)
class Program(Generic[T]):
    title: str
    card: Card | None
    memory: tuple[tuple[Region, int], ...]  # the lasting regions first
    parts: tuple[tuple[Address, int, str], ...]  # of the regions: the start, size and use of each
    least: int  # the smallest room that it could be built for
    final: bool  # whether it writes the result, whatever the data
    head: tuple[Step, ...]
    unroll: Unroll | None  # all the steps, if there are more than `head`
    outcome: T  # what its builder has to tell
    actions: list[Action] = field(default_factory=list)

    def link(self) -> Iterable[Action]:
        """The steps as actions, with their kernels loaded. Those of a short program are kept in `actions`."""
        if self.unroll is None:
            self.actions[:] = list(_link(self.head, self.card))
            return self.actions
        return itertools.chain(list(_link(self.head, self.card)), _later(self.unroll(), self.card))

    def __str__(self) -> str:
        lines = [f"{self.title} on {self.card.name if self.card else 'the CPU'}"]
        lines += [f"  {at!r:24}{size:14,} bytes  {use}" for at, size, use in self.parts]
        lines += [f"  {type(step).__name__:10}{', '.join(dict.fromkeys(_names(step)))}" for step in self.head]
        return "\n".join(lines + ["  …"] * bool(self.unroll))


def _link(steps: Iterable[Step], card: Card | None) -> Iterable[Action]:
    if card is None:
        return map(reference.link, steps)
    from ozaki.cuda import stages

    return stages.link(steps, card)


def _later(steps: Iterable[Step], card: Card | None) -> Iterator[Action]:
    try:
        for step in itertools.islice(steps, MOST_STEPS, None):
            yield from _link([step], card)
    except (OutOfMemory, KernelError) as error:  # too late to start again natively
        raise RuntimeError(f"the product failed part-way: {error}") from error


def _names(value: object) -> Iterator[str]:
    """The stacks, buffers and schemes in a step: all that has a short name of its own."""
    if type(value).__name__ in ("Address", "Stack", "View", "Planes", "Scheme"):
        yield repr(value)
    elif isinstance(value, tuple):
        for each in value:
            yield from _names(each)


class ProgramBuilder:
    """A program's memory, while the program is being built."""

    def __init__(self, card: Card | None, workspace_limit: int) -> None:
        self.card, self.device, self.workspace_limit = card, card and card.number, workspace_limit
        self.sizes: dict[Region, int] = {}
        self.ends: dict[Region, int] = {}  # of what is in use
        self.parts: dict[str, tuple[Address, int, str]] = {}
        self.least = 0

    @property
    def held(self) -> int:
        return sum(end for region, end in self.ends.items() if region.counted)

    def take(self, region: Region, use: str, size: int) -> Address:
        """Asked again for the same use, as by a later block, it gives the same memory."""
        if use not in self.parts:
            start, size = self.ends.get(region, 0), padded(size, ALIGNMENT)
            self.parts[use], self.ends[region] = (Address(region.name, start), size, use), start + size
            self.sizes[region] = max(self.sizes.get(region, 0), start + size)
        assert size <= self.parts[use][1]
        return self.parts[use][0]

    def reuse(self, region: Region) -> None:
        """Later steps no longer need what the region holds."""
        self.ends[region] = 0

    def limit_for(self, least: int) -> int:
        """How much a stage may take, given that it cannot work in less than `least`."""
        self.least = max(self.least, self.held + least)
        return (
            self.workspace_limit - self.held if self.least <= self.workspace_limit else max(least, OVERSTEP)
        )

    def program(self, title: str, outcome: U, unroll: Unroll, final: bool = False) -> Program[U]:
        head = tuple(itertools.islice(unroll(), MOST_STEPS))
        memory = tuple(sorted((x for x in self.sizes.items() if x[1]), key=lambda x: not x[0].lasting))
        parts, least = tuple(part for part in self.parts.values() if part[1]), self.least or self.held
        rest = unroll if len(head) == MOST_STEPS else None
        program = Program(title, self.card, memory, parts, least, final, head, rest, outcome)
        logger.log(TRACE, "%s", program)
        return program
