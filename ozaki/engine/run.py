"""One call's run through the engine: it finds its programs, gives them memory, and executes them."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar, TypeVarTuple

from numpy.typing import DTypeLike

from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context, Frame, OutOfMemory
from ozaki.core.layout import Array, Sizes
from ozaki.core.settings import ALIGNMENT
from ozaki.core.stack import Address
from ozaki.engine.placement import Placement
from ozaki.engine.program import Program, Region
from ozaki.planning.tiling import padded

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Mark: TypeAlias = tuple[int, int]  # It counts the bytes of workspace and the allocations that a run holds.


def workspace_too_small(cap: int, least: int) -> ValueError:
    """Returns the error for a `workspace` of `cap` bytes where `least` are needed."""
    return ValueError(f"a workspace of {cap} bytes is too small: at least {least} bytes are needed")


class Run(Frame):
    """Executes the programs of one product, and holds their memory, of which the newest is released first.

    If the caller's cap is too small, the run exceeds it until a program would write the result. Only then
    does it raise the error, which can by then say how much memory would do. A `dry` run skips such programs.
    """

    cap: int | None = None  # The caller's `workspace` option allows this many bytes.
    buffer_start: int | None = None  # This is the first aligned address in the caller's buffer.
    held = 0  # This many bytes of workspace are in use.
    peak = 0
    least_cap = 0  # A smaller cap would not do for the programs so far.

    def __init__(
        self,
        context: Context,
        placement: Placement,
        addresses: dict[str, int],
        alpha: complex = 1,
        beta: complex = 0,
        dry: bool = False,
    ) -> None:
        self.context = context
        self.addresses = addresses
        self.alpha = alpha
        self.beta = beta
        self.dry = dry
        self.card = placement.card
        self.usual_limit = placement.workspace_limit  # This is the workspace limit if there is no cap.
        self.owners: list[object] = []  # These keep the run's allocations alive.

    def set_workspace(self, workspace: int | Array) -> None:
        """Caps the run's memory at a number of bytes, or has it take its memory from a device buffer."""
        if isinstance(workspace, int):
            self.cap = workspace
        else:
            self.buffer_start = padded(workspace.data.ptr, ALIGNMENT)
            self.cap = max(workspace.data.ptr + workspace.nbytes - self.buffer_start, 0)

    @property
    def spare(self) -> int:
        """Returns how many bytes of workspace the next program may take."""
        return self.usual_limit if self.cap is None else self.cap - self.held

    def execute(self, build: Callable[[*Arguments, int], Program[T]], *arguments: *Arguments) -> T:
        """Runs the program `build(*arguments, workspace_limit)`, and returns its outcome.

        The limit is the largest for which memory can be had. The program's lasting regions stay allocated.
        """
        # Every small call passes here, and it need not pay for the property.
        program: Program[T] = cached(build, *arguments, self.usual_limit if self.cap is None else self.spare)
        lasting = None
        if program.memory or self.cap is not None:
            program, lasting = self._provide_memory(program, build, *arguments)
        if not (self.dry and program.writes_result):
            if not program.actions:
                # Loading kernels may wait for the GPU, so a caught call must first see that its stream moves.
                self.context.stream()
            for action in program.actions or program.link():
                action(self)
        if lasting:
            self.release(lasting)
        return program.outcome

    def _provide_memory(
        self, program: Program[T], build: Callable[[*Arguments, int], Program[T]], *arguments: *Arguments
    ) -> tuple[Program[T], Mark]:
        """Allocates a program's regions. While that fails, it builds the program again for less memory.

        Returns the program that got its memory, and the mark up to which that memory is lasting.
        """
        workspace_limit = self.spare
        start = self.mark()
        while True:
            if self.cap is not None:
                self.least_cap = max(self.least_cap, self.held + program.least_limit)
                if program.writes_result and self.least_cap > self.cap:
                    raise workspace_too_small(self.cap, self.least_cap)
            try:
                lasting = start
                for region, size in program.memory:
                    self._allocate(region, size)
                    if region.lasting:
                        lasting = self.mark()
                self.peak = max(self.peak, self.held)
                return program, lasting
            except OutOfMemory:
                self.release(start)
                asked = min(workspace_limit, sum(size for region, size in program.memory if region.counted))
                if asked <= program.least_limit:
                    raise
                workspace_limit = max(program.least_limit, asked * 2 // 3)
                program = cached(build, *arguments, workspace_limit)

    def _allocate(self, region: Region, size: int) -> None:
        """Gives a region its address: in the caller's buffer if it may lie there, or else in new memory."""
        if self.buffer_start is not None and region.counted and size <= self.spare:
            self.addresses[region.name] = self.buffer_start + self.held
        else:
            context = HOST if region.on_host else self.context
            self.addresses[region.name], owner = context.allocate(size)
            self.owners.append(owner)
        if region.counted:
            self.held += size

    def mark(self) -> Mark:
        """Returns a note of the memory that is held now, to which `release` can go back."""
        return self.held, len(self.owners)

    def release(self, mark: Mark = (0, 0)) -> None:
        """Gives back the memory that was taken since a mark, or by default all of it."""
        self.held, allocations = mark
        del self.owners[allocations:]

    def take(self, name: str, size: int) -> Address:
        """Allocates workspace that belongs to no program, and returns its address under this name."""
        self._allocate(Region(name, lasting=True), padded(size, ALIGNMENT))
        self.peak = max(self.peak, self.held)
        return Address(name)

    def upload(self, name: str, array: Array) -> Address:
        """Copies a NumPy array to new workspace on the run's device, and returns its address."""
        at = self.take(name, array.nbytes)
        self.context.upload(self[at], array)
        return at

    def download(self, at: Address, dtype: DTypeLike, shape: Sizes) -> Array:
        """Returns a NumPy copy of a packed array on the run's device."""
        return self.context.download(self[at], dtype, shape)
