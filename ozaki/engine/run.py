"""One call: it finds its programs, gives them memory under the caller's cap, and runs them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import NDArray

from ozaki.core.cache import cached
from ozaki.core.settings import ALIGNMENT
from ozaki.core.site import HOST, Frame, OutOfMemory, Site
from ozaki.core.stack import Address
from ozaki.engine.program import Program, Region
from ozaki.planning.dispatch import Card
from ozaki.planning.tiling import padded

T = TypeVar("T")

HOST_ROOM = 2**29
LEAST_FREE = 2**28  # with less, host arrays would cross to the GPU in pieces too small to gain


def usual_room(card: Card | None) -> int:
    """The most scratch to take when there is no cap."""
    return card.memory // 3 if card else HOST_ROOM


def too_small(cap: int, least: int) -> ValueError:
    return ValueError(f"a workspace of {cap} bytes is too small: at least {least} bytes are needed")


class Run(Frame):
    """Memory is a stack. A cap that proves too small is overstepped until the program that would write."""

    __slots__ = ("base", "cap", "card", "dry", "held", "least", "owners", "peak", "usual")

    def __init__(
        self,
        site: Site,
        card: Card | None,
        addresses: dict[str, int],
        workspace: Any = None,
        alpha: complex = 1,
        beta: complex = 0,
        dry: bool = False,  # nothing is multiplied or written
    ) -> None:
        Frame.__init__(self, site, addresses, alpha, beta)
        self.card, self.dry, self.usual = card, dry, usual_room(card)
        self.cap: Any = workspace
        self.base: Any = None
        if not (workspace is None or isinstance(workspace, int)):
            self.base = padded(workspace.data.ptr, ALIGNMENT)
            self.cap = max(workspace.data.ptr + workspace.nbytes - self.base, 0)
        self.held = self.peak = self.least = 0
        self.owners: list[object] = []

    @property
    def spare(self) -> int:
        return self.usual if self.cap is None else self.cap - self.held

    def fit_what_is_free(self, may_retreat: bool) -> None:
        """For host arrays, which are uploaded whole only if that leaves room for the product."""
        free = self.site.free()
        if may_retreat and free < LEAST_FREE:
            raise OutOfMemory
        if free < 2 * self.usual:
            self.usual = 1 << (free // 6).bit_length()  # few sizes, so that programs are shared

    def execute(self, build: Callable[..., Program[T]], *arguments: Any) -> T:
        """Run `build(*arguments, room)`, for the most room that can be had, and return its outcome."""
        room, mark = self.spare, self.mark()
        while True:
            program = cached(build, *arguments, room)
            if self.cap is not None:
                self.least = max(self.least, self.held + program.least)
                if program.final and self.least > self.cap:
                    raise too_small(self.cap, self.least)
            actions, lasting = program.actions, mark
            try:
                for region, size in program.memory:
                    self._allocate(region, size)
                    lasting = self.mark() if region.lasting else lasting
                break
            except OutOfMemory:
                self.release(*mark)
                asked = min(room, sum(size for region, size in program.memory if region.counted))
                if asked <= program.least:
                    raise
                room = max(program.least, asked * 2 // 3)
        self.peak = max(self.peak, self.held)
        if not (self.dry and program.final):
            for action in itertools.chain(actions, program.later_actions()) if program.unroll else actions:
                action(self)
        self.release(*lasting)
        return program.outcome

    def _allocate(self, region: Region, size: int) -> None:
        if region.counted and self.base is not None and size <= self.spare:
            self.addresses[region.name] = self.base + self.held
        else:
            owner, self.addresses[region.name] = (HOST if region.on_host else self.site).allocate(size)
            self.owners.append(owner)
        self.held += size * region.counted

    def mark(self) -> tuple[int, int]:
        return self.held, len(self.owners)

    def release(self, held: int = 0, count: int = 0) -> None:
        """Give back all that was taken since a `mark`."""
        self.held = held
        del self.owners[count:]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Give back, after the block, all that was taken in it."""
        mark = self.mark()
        yield
        self.release(*mark)

    def take(self, name: str, size: int) -> Address:
        self._allocate(Region(name, lasting=True), padded(size, ALIGNMENT))
        self.peak = max(self.peak, self.held)
        return Address(name)

    def upload(self, name: str, array: NDArray[Any]) -> Address:
        at = self.take(name, array.nbytes)
        self.site.upload(self[at], array)
        return at

    def download(self, at: Address, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        return self.site.download(self[at], dtype, shape)
