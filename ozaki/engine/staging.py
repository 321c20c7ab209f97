"""The steps that bring each stack to where the stages can reach it, and the result back."""

from collections.abc import Generator, Iterator
from typing import TypeAlias, TypeVar

from ozaki.core.job import Factor, Job, Target
from ozaki.core.layout import Device, DType
from ozaki.core.stack import MOST_AXES, Address, Stack, Triangle, View, Window
from ozaki.core.steps import Copy, Fetch, Panel, Release, Send, Step, Table
from ozaki.engine.problem import Problem
from ozaki.engine.program import ProgramBuilder, Region
from ozaki.planning.rows import ROW, occupancies_start, occupancy_shift
from ozaki.planning.tiling import GRANULE

T = TypeVar("T")
Steps: TypeAlias = Generator[Step, None, T]
Names: TypeAlias = tuple[str, ...]

TABLES = Region("tables", lasting=True)
HOST_COPIES = Region("host copies", lasting=True, counted=False, on_host=True)
LARGEST_OUTGOING = 2**29  # smaller blocks of the result start their way home sooner
STAGING_RESERVE = 2**28  # of the room, kept clear of slots that are larger than they must be


def is_reachable(stack: Stack) -> bool:
    """Whether the kernels can take the stack as it lies."""
    return stack.layout.regular and max(map(len, stack.groups)) <= MOST_AXES


class Arrival:
    """Copies what has the wrong type, alignment or axes, or lies in the result's way; uploads host stacks."""

    def __init__(
        self, problem: Problem, builder: ProgramBuilder, overlapping: Names, capturing: bool, native: bool
    ) -> None:
        self.builder, self.overlapping, self.native, self.out = (
            builder,
            overlapping,
            native,
            problem.target.out.at,
        )
        # A captured call may use no memory but its workspace.
        self.copies = Region("copies", lasting=True, counted=capturing)
        self.staging_limit = (
            builder.workspace_limit * (3 if problem.settings.workspace is None else 1) - STAGING_RESERVE
        )
        self.steps: list[Step] = []
        self.departure: tuple[Step, ...] = ()
        self.job = self._factors(problem.job, problem.types) if problem.multiplies else problem.job
        self.target = self._target(problem.target, problem.job) if problem.job.entries else problem.target

    def _factors(self, job: Job, types: tuple[DType, ...]) -> Job:
        def arrived(side: str, factor: Factor, dtype: DType) -> Factor:
            _, rows, k = factor.stack.whole.shape
            least = max(min(rows, GRANULE) * k, rows)  # balancing reads a factor by columns too
            stack = self._uploaded(side, self._usable(side, factor.stack, dtype), least, 8)
            if stack.at == self.out and (
                stack.slots or not self.native
            ):  # only the BLAS's trmm works in place
                stack = self._uploaded(side, self._copied(side, factor.stack, dtype), least, 8)
            return factor if stack is factor.stack else Factor(stack)

        left = arrived("left", job.left, types[0])
        if job.gram and not left.stack.slots:
            mirror = left.stack._replace(conjugate=job.right.stack.conjugate)
            return job._replace(left=left, right=Factor(mirror))
        return job._replace(left=left, right=arrived("right", job.right, types[1]))

    def _target(self, target: Target, job: Job) -> Target:
        out, addend, bias = target[:3]
        if out.dtype != job.dtype or out.batch_shape != job.shape.batch or not is_reachable(out):
            given, out = out, out._replace(batch_axes=tuple((size, 0) for size in job.shape.batch))
            at = self.builder.take(self._region(out), "result", out.layout.size * job.dtype.itemsize)
            out = out.packed(at, job.dtype, out.device)
            self.departure = (Copy(out, given),)
            if addend == given or job.written:
                self.steps.append(Copy(given, out))
            addend = out if addend == given else addend
        # The BLAS takes a structured factor whole, so that a block must hold a whole line of the result.
        least = max(GRANULE**2, job.shape.k * bool(job.left.stack.structure or job.right.stack.structure))
        addend, bias = (
            stack and self._uploaded(use, self._usable(use, stack, job.dtype), least, 32)
            for use, stack in (("addend", addend), ("bias", bias))
        )
        if self.builder.card and out.device is None:
            entries = min(self._slot_entries(out, least, 32), LARGEST_OUTGOING // out.dtype.itemsize)
            out = self._in_slots("result", out, min(entries, out.layout.size))
        return Target(out, addend, bias, target.epilogue)

    def _usable(self, use: str, stack: Stack, dtype: DType) -> Stack:
        if stack.dtype == dtype and is_reachable(stack) and stack.at.name not in self.overlapping:
            return stack
        return self._copied(use, stack, dtype)

    def _copied(self, use: str, stack: Stack, dtype: DType) -> Stack:
        copy = self._place(self._region(stack), f"copy of the {use}", stack, dtype, stack.device)
        self.steps.append(Copy(stack, copy))
        return copy

    def _uploaded(self, use: str, stack: Stack, least: int, share: int) -> Stack:
        if self.builder.card is None or stack.device is not None:
            return stack
        entries = self._slot_entries(stack, least, share)
        size = len(stack.packed(stack.at, stack.dtype, None, alike=True).layout.reach)
        if size > 2 * entries * stack.dtype.itemsize:
            return self._in_slots(use, stack, entries)
        copy = self._place(TABLES, f"the {use} on the GPU", stack, stack.dtype, self.builder.device)
        axes = tuple(stack.layout.axes[axis] for axis in copy.memory_order())
        source = stack._replace(batch_axes=(), row_axes=(), column_axes=axes, structure=None)
        self.steps.append(Send(View(source, source.whole), copy.at))
        return copy

    def _place(self, region: Region, use: str, stack: Stack, dtype: DType, device: Device) -> Stack:
        copy = stack.packed(stack.at, dtype, device, alike=True)
        copy = copy if is_reachable(copy) else stack.packed(stack.at, dtype, device)
        return copy._replace(at=self.builder.take(region, use, len(copy.layout.reach)))

    def _region(self, stack: Stack) -> Region:
        return HOST_COPIES if stack.device is None else self.copies

    def _slot_entries(self, stack: Stack, least: int, share: int) -> int:
        return max(least, self.staging_limit // share // stack.dtype.itemsize)

    def _in_slots(self, use: str, stack: Stack, entries: int) -> Stack:
        """Two, so that one window can cross the link while the other is in use."""
        size, count = entries * stack.dtype.itemsize, 1 if entries >= stack.layout.size else 2
        slots = tuple(
            self.builder.take(TABLES, f"slot {number} of the {use}", size) for number in range(count)
        )
        return stack._replace(slots=slots, capacity=entries)


class Ferry:
    """Windows of stacks as the stages see them. Those of streamed stacks take turns in their slots."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.latest: dict[Address, tuple[Address, View]] = {}  # by a stack's first slot
        self.leaving: list[Step] = []

    def incoming(self, stack: Stack, window: Window) -> Steps[View]:
        if not stack.slots:
            return View(stack, window)
        slot, view = self.latest.get(stack.slots[0], (None, None))
        if slot is None or view != (stack, window):
            if slot:
                yield Release(slot)
            slot = self._next_slot(stack, window)
            yield Send(View(stack, window), slot)
        return self._in_slot(stack, window, slot)

    def panel(self, factor: Factor, window: Window) -> Steps[Panel]:
        """A factor's rows come with all of k, however the product is cut."""
        whole_rows = window._replace(columns=range(factor.stack.columns))
        stack, local = yield from self.incoming(factor.stack, whole_rows)
        view = View(stack, local._replace(columns=window.columns))
        return Panel(view, table(factor, window), factor.shifts)

    def outgoing(self, out: Stack, window: Window) -> View:
        return self._in_slot(out, window, self._next_slot(out, window)) if out.slots else View(out, window)

    def deliver(self, out: Stack, triangle: Triangle | None) -> Iterator[Step]:
        """Leave the newest block to the GPU, and meanwhile bring home the one before."""
        if out.slots:
            slot, view = self.latest[out.slots[0]]
            yield from (Release(slot), *self.leaving)
            self.leaving = [Fetch(slot, view, triangle)]
            if len(out.slots) == 1:
                yield self.leaving.pop()

    def _next_slot(self, stack: Stack, window: Window) -> Address:
        first = stack.slots[0]
        slot = stack.slots[-1] if first in self.latest and self.latest[first][0] == first else first
        self.latest[first] = slot, View(stack, window)
        return slot

    def _in_slot(self, stack: Stack, window: Window, slot: Address) -> View:
        local = stack.resized(window.batch_shape, *window.shape[1:]).packed(slot, stack.dtype, self.device)
        return View(local._replace(structure=None), local.whole)  # Send completes a structured matrix


def table(factor: Factor, window: Window) -> Table:
    """The window's part of the factor's `rows`."""
    (count, pitch, k), row = factor.stack.whole.shape, window.rows.start
    assert factor.rows
    slabs = factor.rows.plus(occupancies_start(count, pitch, window.first))
    return Table(
        factor.rows.plus((window.first * pitch + row) * ROW.itemsize), slabs, pitch, row, occupancy_shift(k)
    )
