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
Unroll: TypeAlias = Callable[[], Iterable[Step]]  # Each call generates the same steps afresh.

MOST_STEPS = 64  # A program keeps this many steps. Each run generates the rest of a longer one again.
# Under too small a cap, planning goes on with this many bytes, so that the error can say how many would do.
LIMIT_PAST_CAP = 2**23
TRACE = logging.DEBUG // 2  # Each new program is logged at this level.


class Region(NamedTuple):
    """A named block of memory, which each run of a program gets in one allocation."""

    name: str
    lasting: bool  # It is kept for the call's later programs.
    counted: bool = True  # It counts as workspace.
    on_host: bool = False  # It is host memory, even in a program for a GPU.


SCRATCH = Region("scratch", lasting=False)


class Part(NamedTuple):
    """The bytes of a region that are set aside for one use."""

    at: Address
    size: int
    use: str


@dataclass(frozen=True, eq=False)
class Program(Generic[T]):
    """The steps that do some or all of a call's work on one card, or on the CPU, and the memory they need."""

    title: str
    card: Card | None
    memory: tuple[tuple[Region, int], ...]  # Each region comes with its size, and the lasting ones are first.
    parts: tuple[Part, ...]
    least_limit: int  # The program cannot be built for a smaller workspace limit than this.
    writes_result: bool  # It does so whatever the data, and not only behind a gate.
    head: tuple[Step, ...]  # These are the first steps, up to `MOST_STEPS` of them.
    unroll: Unroll | None  # This generates all the steps. It is None if `head` holds them all.
    outcome: T  # `Run.execute` returns this, to tell its caller what was decided in building the program.
    sequel: Unroll = tuple  # This generates steps that the same call may run next, the likeliest first.
    actions: list[Action] = field(default_factory=list)  # `link` fills this in if `unroll` is None.

    def link(self) -> Iterable[Action]:
        """Returns the steps as actions, with their kernels loaded. A short program also keeps them."""
        actions = list(_link(self.head, self.card, self.sequel))
        if self.unroll is None:
            self.actions[:] = actions
            return self.actions
        return itertools.chain(actions, _link_after_head(self.unroll(), self.card))

    def __str__(self) -> str:
        lines = [f"{self.title} on {self.card.name if self.card else 'the CPU'}"]
        lines += [f"  {part.at!r:24}{part.size:14,} bytes  {part.use}" for part in self.parts]
        for step in self.head:
            names = dict.fromkeys(_printed_names(step))
            lines.append(f"  {type(step).__name__:10}{', '.join(names)}")
        if self.unroll:
            lines.append("  …")
        return "\n".join(lines)


def _link(steps: Iterable[Step], card: Card | None, sequel: Unroll = tuple) -> Iterable[Action]:
    """Returns the actions that carry out these steps on the card, or on the CPU if there is none."""
    if card is None:
        return map(reference.link, steps)
    from ozaki.cuda import stages

    return stages.link(steps, card, sequel)


def _link_after_head(steps: Iterable[Step], card: Card | None) -> Iterator[Action]:
    """Yields the actions of the steps that a long program does not keep, linking each when it is due."""
    try:
        for step in itertools.islice(steps, MOST_STEPS, None):
            yield from _link([step], card)
    except (OutOfMemory, KernelError) as error:  # It is too late to start again natively.
        raise RuntimeError(f"the product failed part-way: {error}") from error


def _printed_names(value: object) -> Iterator[str]:
    """Yields the short names of the stacks, buffers and schemes in a step, by which it is printed."""
    if type(value).__name__ in ("Address", "Stack", "View", "Planes", "Scheme"):
        yield repr(value)
    elif isinstance(value, tuple):
        for each in value:
            yield from _printed_names(each)


class ProgramBuilder:
    """Hands out a program's memory while its steps are being made, and then assembles the program."""

    def __init__(self, card: Card | None, workspace_limit: int) -> None:
        self.card = card
        self.device = card.number if card else None
        self.workspace_limit = workspace_limit
        self.sizes: dict[Region, int] = {}  # Each region must be this large.
        self.in_use: dict[Region, int] = {}  # This much of it is in use by the steps made so far.
        self.parts: dict[str, Part] = {}
        self.least_limit = 0

    @property
    def held(self) -> int:
        """Returns the bytes of workspace that are in use."""
        return sum(size for region, size in self.in_use.items() if region.counted)

    def take(self, region: Region, use: str, size: int) -> Address:
        """Sets aside `size` bytes of a region, and returns their address.

        A second request for the same use, such as a later block makes, gets the same memory.
        """
        if use not in self.parts:
            start = self.in_use.get(region, 0)
            size = padded(size, ALIGNMENT)
            self.parts[use] = Part(Address(region.name, start), size, use)
            self.in_use[region] = start + size
            self.sizes[region] = max(self.sizes.get(region, 0), start + size)
        assert size <= self.parts[use].size
        return self.parts[use].at

    def reuse(self, region: Region) -> None:
        """Lets later steps overwrite all that the region holds."""
        self.in_use[region] = 0

    def limit_for(self, least: int) -> int:
        """Returns how many bytes a stage may take, and notes that it cannot work in fewer than `least`."""
        self.least_limit = max(self.least_limit, self.held + least)
        if self.least_limit > self.workspace_limit:
            return max(least, LIMIT_PAST_CAP)
        return self.workspace_limit - self.held

    def program(
        self, title: str, outcome: U, unroll: Unroll, writes_result: bool = False, sequel: Unroll = tuple
    ) -> Program[U]:
        """Returns the program of the steps that `unroll` generates, and logs it."""
        head = tuple(itertools.islice(unroll(), MOST_STEPS))  # Generating these may take more memory.
        regions = [region for region, size in self.sizes.items() if size]
        regions.sort(key=lambda region: not region.lasting)
        program = Program(
            title=title,
            card=self.card,
            memory=tuple((region, self.sizes[region]) for region in regions),
            parts=tuple(part for part in self.parts.values() if part.size),
            least_limit=self.least_limit or self.held,
            writes_result=writes_result,
            head=head,
            unroll=unroll if len(head) == MOST_STEPS else None,
            outcome=outcome,
            sequel=sequel,
        )
        logger.log(TRACE, "%s", program)
        return program
