"""One call: it finds its programs, gives them memory under the caller's cap, and runs them."""

from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from ozaki.core.cache import cached
from ozaki.core.context import HOST, Frame, OutOfMemory
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import Address
from ozaki.engine.placement import Placement
from ozaki.engine.program import Program, Region
from ozaki.planning.tiling import padded

T = TypeVar("T")


def too_small(cap: int, least: int) -> ValueError:
    return ValueError(f"a workspace of {cap} bytes is too small: at least {least} bytes are needed")


class Run(Frame):
    """Memory is a stack. A cap that proves too small is overstepped until the program that would write."""

    cap: Any = None
    base: Any = None  # of the caller's buffer
    held = peak = least = 0

    def __init__(
        self, context: Any, place: Placement, addresses: Any, alpha: Any = 1, beta: Any = 0, dry: bool = False
    ) -> None:
        self.context, self.addresses, self.alpha, self.beta, self.dry = context, addresses, alpha, beta, dry
        self.card, self.usual = place.card, place.workspace_limit
        self.owners: list[object] = []

    def limit(self, workspace: Any) -> None:
        self.cap = workspace
        if not isinstance(workspace, int):
            self.base = padded(workspace.data.ptr, ALIGNMENT)
            self.cap = max(workspace.data.ptr + workspace.nbytes - self.base, 0)

    @property
    def spare(self) -> int:
        return self.usual if self.cap is None else self.cap - self.held

    def execute(self, build: Callable[..., Program[T]], *arguments: Any) -> T:
        """Run `build(*arguments, room)`, for the most room that can be had, and return its outcome."""
        program, kept = cached(build, *arguments, self.usual if self.cap is None else self.spare), None
        if program.memory or self.cap is not None:
            program, kept = self._provide(program, build, arguments)
        if not (self.dry and program.final):
            if not program.actions:
                # Loading kernels may wait for the GPU, so a caught call must first see that its stream moves.
                self.context.stream()
            for action in program.actions or program.link():
                action(self)
        if kept:
            self.release(*kept)
        return program.outcome

    def _provide(self, program: Program[T], build: Any, arguments: Any) -> tuple[Program[T], tuple[int, int]]:
        """Allocates for the program, or one for less room. Also gives the mark that keeps what is lasting."""
        workspace_limit, start = self.spare, self.mark()
        while True:
            if self.cap is not None:
                self.least = max(self.least, self.held + program.least)
                if program.final and self.least > self.cap:
                    raise too_small(self.cap, self.least)
            try:
                kept = start
                for region, size in program.memory:
                    self._allocate(region, size)
                    kept = self.mark() if region.lasting else kept
                self.peak = max(self.peak, self.held)
                return program, kept
            except OutOfMemory:
                self.release(*start)
                asked = min(workspace_limit, sum(size for region, size in program.memory if region.counted))
                if asked <= program.least:
                    raise
                program = cached(build, *arguments, workspace_limit := max(program.least, asked * 2 // 3))

    def _allocate(self, region: Region, size: int) -> None:
        if self.base is not None and region.counted and size <= self.spare:
            self.addresses[region.name] = self.base + self.held
        else:
            self.addresses[region.name], owner = (HOST if region.on_host else self.context).allocate(size)
            self.owners.append(owner)
        self.held += size * region.counted

    def mark(self) -> tuple[int, int]:
        return self.held, len(self.owners)

    def release(self, held: int = 0, count: int = 0) -> None:
        """Give back all that was taken since a `mark`."""
        self.held = held
        del self.owners[count:]

    def take(self, name: str, size: int) -> Address:
        self._allocate(Region(name, lasting=True), padded(size, ALIGNMENT))
        self.peak = max(self.peak, self.held)
        return Address(name)

    def upload(self, name: str, array: NDArray[Any]) -> Address:
        self.context.upload(self[at := self.take(name, array.nbytes)], array)
        return at

    def download(self, at: Any, dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        return self.context.download(self[at], dtype, shape)
