"""The steps that bring each stack to where the stages can reach it, and that bring the result back.

A stack that the stages cannot take as it lies is *staged*, which means copied or uploaded whole. A host stack
that is too large to upload is *streamed*: it goes through one or two slots on the GPU, a window at a time.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from ozaki.core.job import Factor, Job, Target
from ozaki.core.layout import Device, DType
from ozaki.core.stack import MOST_AXES, Address, Stack, Triangle, View, Window
from ozaki.core.steps import Copy, Fetch, Panel, Release, Send, Step, Table
from ozaki.engine.problem import Problem
from ozaki.engine.program import ProgramBuilder, Region
from ozaki.planning.rows import ROW, occupancies_start, occupancy_shift
from ozaki.planning.tiling import GRANULE

T = TypeVar("T")
Steps: TypeAlias = Generator[Step, None, T]  # It yields steps, and then `yield from` evaluates to a T.

TABLES = Region("tables", lasting=True)  # This holds the factors' tables, uploaded stacks and slots.
HOST_COPIES = Region("host copies", lasting=True, counted=False, on_host=True)
MOST_RESULT_SLOT_BYTES = 2**29  # Smaller blocks of the result start on their way to the host sooner.
STAGING_RESERVE = 2**28  # This much of the workspace is kept clear of slots larger than they must be.
# A slot takes the memory for staging divided by this: the first for a factor, the second for any other stack.
FACTOR_SLOT_DIVISOR, TARGET_SLOT_DIVISOR = 8, 32


def is_reachable(stack: Stack) -> bool:
    """Returns whether the kernels can take the stack as it lies: aligned, and with few enough axes."""
    return stack.layout.regular and max(map(len, stack.groups)) <= MOST_AXES


class Staging:
    """Makes the steps that stage a problem's stacks, and gives streamed stacks their slots.

    A stack is copied if it has the wrong type, alignment or axes, or is named in `overlapping` because it
    shares memory with the result. A host stack is uploaded or streamed if the product runs on a GPU.

    `steps` must run before the product, and `copy_back` after it. `job` and `target` are the problem's, with
    the staged stacks in place of the caller's.
    """

    def __init__(
        self,
        problem: Problem,
        builder: ProgramBuilder,
        overlapping: tuple[str, ...],
        captured: bool,
        native: bool,
    ) -> None:
        self.builder = builder
        self.overlapping = overlapping
        self.native = native
        self.out_at = problem.target.out.at
        # A captured call may use no memory but its workspace.
        self.device_copies = Region("copies", lasting=True, counted=captured)
        # Without a cap the workspace limit is a third of the card, and staging may count on the whole card.
        memory = builder.workspace_limit * (3 if problem.settings.workspace is None else 1)
        self.staging_limit = memory - STAGING_RESERVE
        self.steps: list[Step] = []
        self.copy_back: tuple[Step, ...] = ()
        self.job = self._stage_factors(problem.job, problem.types) if problem.multiplies else problem.job
        self.target = (
            self._stage_target(problem.target, problem.job) if problem.job.entries else problem.target
        )

    def _stage_factors(self, job: Job, types: tuple[DType, ...]) -> Job:
        """Stages both factors as these types, and returns the job that reads the staged ones."""
        left_type, right_type = types
        left = self._stage_factor("left", job.left, left_type)
        if job.gram and not left.stack.slots:
            right = Factor(left.stack._replace(conjugate=job.right.stack.conjugate))
        else:
            right = self._stage_factor("right", job.right, right_type)
        return job._replace(left=left, right=right)

    def _stage_factor(self, side: str, factor: Factor, dtype: DType) -> Factor:
        """Stages one factor, and returns it. One that has to move loses whatever was prepared for it."""
        _, rows, k = factor.stack.whole.shape
        # A slot must hold one block's rows, and also a whole column, since balancing reads by columns.
        least = max(min(rows, GRANULE) * k, rows)
        stack = self._copy_if_needed(side, factor.stack, dtype)
        stack = self._upload(side, stack, least, FACTOR_SLOT_DIVISOR)
        # The factor may be the result itself, and only the BLAS's trmm can work in place.
        if stack.at == self.out_at and (stack.slots or not self.native):
            stack = self._copy(side, factor.stack, dtype)
            stack = self._upload(side, stack, least, FACTOR_SLOT_DIVISOR)
        return factor if stack is factor.stack else Factor(stack)

    def _stage_target(self, target: Target, job: Job) -> Target:
        """Stages the result, the addend and the bias, and returns the target that has the staged ones."""
        out, addend = target.out, target.addend
        if out.dtype != job.dtype or out.batch_shape != job.shape.batch or not is_reachable(out):
            out = out._replace(batch_axes=tuple((size, 0) for size in job.shape.batch))
            at = self.builder.take(self._region_for(out), "result", out.layout.size * job.dtype.itemsize)
            out = out.packed(at, job.dtype, out.device)
            self.copy_back = (Copy(out, target.out),)
            if addend == target.out or job.written:  # The old entries are added to, or some must be kept.
                self.steps.append(Copy(target.out, out))
            if addend == target.out:
                addend = out

        least = GRANULE**2
        if job.left.stack.structure or job.right.stack.structure:
            # The BLAS takes a structured factor whole, so a block must hold a whole line of the result.
            least = max(least, job.shape.k)

        def stage_input(use: str, stack: Stack | None) -> Stack | None:
            if stack is None:
                return None
            return self._upload(use, self._copy_if_needed(use, stack, job.dtype), least, TARGET_SLOT_DIVISOR)

        addend = stage_input("addend", addend)
        bias = stage_input("bias", target.bias)
        if self.builder.card and out.device is None:
            capacity = self._slot_capacity(out, least, TARGET_SLOT_DIVISOR)
            capacity = min(capacity, MOST_RESULT_SLOT_BYTES // out.dtype.itemsize, out.layout.size)
            out = self._with_slots("result", out, capacity)
        return Target(out, addend, bias, target.epilogue)

    def _copy_if_needed(self, use: str, stack: Stack, dtype: DType) -> Stack:
        """Returns the stack itself if the stages can read it as this type where it lies, or else a copy."""
        if stack.dtype == dtype and is_reachable(stack) and stack.at.name not in self.overlapping:
            return stack
        return self._copy(use, stack, dtype)

    def _copy(self, use: str, stack: Stack, dtype: DType) -> Stack:
        """Adds the step that copies a stack to this type on its own device, and returns the copy."""
        copy = self._take_copy(self._region_for(stack), f"copy of the {use}", stack, dtype, stack.device)
        self.steps.append(Copy(stack, copy))
        return copy

    def _upload(self, use: str, stack: Stack, least: int, divisor: int) -> Stack:
        """Returns a stack as the program's device will see it.

        A host stack goes to the GPU whole if it is no larger than two slots, and is otherwise given slots.
        `_slot_capacity` explains `least` and `divisor`.
        """
        if self.builder.card is None or stack.device is not None:
            return stack
        capacity = self._slot_capacity(stack, least, divisor)
        size = len(stack.packed(stack.at, stack.dtype, None, alike=True).layout.byte_range)
        if size > 2 * capacity * stack.dtype.itemsize:
            return self._with_slots(use, stack, capacity)
        copy = self._take_copy(TABLES, f"the {use} on the GPU", stack, stack.dtype, self.builder.device)
        # `Send` writes in C order, so it is given one long row whose axes are in the order of the copy's.
        axes = tuple(stack.layout.axes[axis] for axis in copy.memory_order())
        source = stack._replace(batch_axes=(), row_axes=(), column_axes=axes, structure=None)
        self.steps.append(Send(View(source, source.whole), copy.at))
        return copy

    def _take_copy(self, region: Region, use: str, stack: Stack, dtype: DType, device: Device) -> Stack:
        """Sets aside memory for a packed copy, and returns its stack. It keeps the axes' order if it can."""
        copy = stack.packed(stack.at, dtype, device, alike=True)
        if not is_reachable(copy):
            copy = stack.packed(stack.at, dtype, device)
        return copy._replace(at=self.builder.take(region, use, len(copy.layout.byte_range)))

    def _region_for(self, stack: Stack) -> Region:
        """Returns the region for a copy that stays on the stack's own device."""
        return HOST_COPIES if stack.device is None else self.device_copies

    def _slot_capacity(self, stack: Stack, least: int, divisor: int) -> int:
        """Returns how many entries fit in 1/`divisor` of the memory for staging, but at least `least`."""
        return max(least, self.staging_limit // divisor // stack.dtype.itemsize)

    def _with_slots(self, use: str, stack: Stack, capacity: int) -> Stack:
        """Sets aside slots of `capacity` entries each, and returns the stack as one streamed through them.

        Unless one slot holds it all there are two, so that a window can be copied while the other is in use.
        """
        size = capacity * stack.dtype.itemsize
        count = 1 if capacity >= stack.layout.size else 2
        slots = tuple(
            self.builder.take(TABLES, f"slot {number} of the {use}", size) for number in range(count)
        )
        return stack._replace(slots=slots, capacity=capacity)


class _FilledSlot(NamedTuple):
    """A slot on the GPU, with the window of a host stack that it holds."""

    slot: Address
    view: View


class Streamer:
    """Gives the stages their views of windows, and makes the steps that stream those through their slots.

    A stack without slots is viewed where it lies, and needs no steps.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.latest: dict[Address, _FilledSlot] = {}  # The key of each streamed stack is its first slot.
        self.pending_fetches: list[Step] = []  # These must follow the steps of the last block.

    def view_to_read(self, stack: Stack, window: Window) -> Steps[View]:
        """Yields any steps that send a window to the GPU, and returns the view through which it is read."""
        if not stack.slots:
            return View(stack, window)
        latest = self.latest.get(stack.slots[0])
        if latest and latest.view == View(stack, window):
            return self._view_in_slot(stack, window, latest.slot)
        if latest:
            yield Release(latest.slot)
        slot = self._take_next_slot(stack, window)
        yield Send(View(stack, window), slot)
        return self._view_in_slot(stack, window, slot)

    def panel(self, factor: Factor, window: Window) -> Steps[Panel]:
        """Yields any steps that send a factor's window to the GPU, and returns it with its table and shifts.

        The rows are sent with all of k, however the product is cut.
        """
        whole_rows = window._replace(columns=range(factor.stack.columns))
        sent = yield from self.view_to_read(factor.stack, whole_rows)
        view = View(sent.stack, sent.window._replace(columns=window.columns))
        return Panel(view, table_of(factor, window), factor.shifts)

    def view_to_write(self, out: Stack, window: Window) -> View:
        """Returns the view through which a window of the result is written. `finish_block` must follow."""
        if not out.slots:
            return View(out, window)
        return self._view_in_slot(out, window, self._take_next_slot(out, window))

    def finish_block(self, out: Stack, triangle: Triangle | None) -> Iterator[Step]:
        """Yields the steps that follow each block of a streamed result.

        With two buffers (slots) they copy the previous block to the host, while the GPU computes this one.
        """
        if not out.slots:
            return
        latest = self.latest[out.slots[0]]
        yield Release(latest.slot)
        yield from self.pending_fetches
        self.pending_fetches = [Fetch(latest.slot, latest.view, triangle)]
        if len(out.slots) == 1:
            yield self.pending_fetches.pop()

    def _take_next_slot(self, stack: Stack, window: Window) -> Address:
        """Returns the slot whose turn it is, and notes that it now holds this window."""
        first = stack.slots[0]
        latest = self.latest.get(first)
        slot = stack.slots[-1] if latest and latest.slot == first else first
        self.latest[first] = _FilledSlot(slot, View(stack, window))
        return slot

    def _view_in_slot(self, stack: Stack, window: Window, slot: Address) -> View:
        """Returns the view of a window that lies packed in a slot."""
        resized = stack.resized(window.batch_shape, len(window.rows), len(window.columns))
        packed = resized.packed(slot, stack.dtype, self.device)
        # `Send` fills in the missing triangle of a structured matrix, so the copy is a general one.
        return View(packed._replace(structure=None), packed.whole)


def table_of(factor: Factor, window: Window) -> Table:
    """Returns where the measured records of a window's rows lie in the factor's table."""
    assert factor.rows
    matrices, rows, k = factor.stack.whole.shape
    first_row = window.rows.start
    records = factor.rows.plus((window.first * rows + first_row) * ROW.itemsize)
    occupancies = factor.rows.plus(occupancies_start(matrices, rows, window.first))
    return Table(records, occupancies, rows, first_row, occupancy_shift(k))
