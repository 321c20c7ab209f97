"""The steps of a native product. Only what the BLAS cannot read or write in place is copied."""

import math
from collections.abc import Iterator

from ozaki.core import column_major
from ozaki.core.job import Epilogue, Job, Target
from ozaki.core.layout import Sizes
from ozaki.core.stack import Block, Stack, Triangle, Window
from ozaki.core.steps import Blas, Copy, Finish, Step
from ozaki.engine.problem import target_stacks
from ozaki.engine.program import ProgramBuilder, Region
from ozaki.engine.staging import Steps, Streamer
from ozaki.planning import tiling

_ROUTINE_BY_STRUCTURE = {"symmetric": "symm", "hermitian": "hemm", "triangular": "trmm", "unit": "trmm"}


def native_steps(
    builder: ProgramBuilder, job: Job, target: Target, multiplies: bool = True, captured: bool = False
) -> Iterator[Step]:
    """Yields the steps that compute a product with the BLAS. Without `multiplies` only the epilogue runs."""
    if job.entries:
        yield from _NativeProduct(builder, job, target, multiplies, captured).unroll()


class _NativeProduct:
    """Makes the steps of a native product. It tracks what the slots hold, so it can be unrolled only once."""

    def __init__(
        self, builder: ProgramBuilder, job: Job, target: Target, multiplies: bool, captured: bool
    ) -> None:
        self.builder = builder
        self.job = job
        self.target = target
        self.multiplies = multiplies
        self.streamer = Streamer(builder.device)
        # A captured call may use no memory but its workspace.
        self.copies = Region("copies for the BLAS", lasting=False, counted=captured)
        self.tiling = _choose_tiling(builder, job, target, multiplies)

    def unroll(self) -> Iterator[Step]:
        """Yields the steps that flatten the stacks, compute each block, and copy a flattened result back."""
        job, streamer = self.job, self.streamer
        out, addend, bias, epilogue = self.target
        factors = []
        if self.multiplies:
            factors.append((yield from self._flattened("flat factor 0", job.left.stack)))
            factors.append((yield from self._flattened("flat factor 1", job.right.stack)))
        result = out
        by_numpy = not (self.builder.card or job.written or any(stack.structure for stack in factors))
        if not (_is_flat(out) and (out.slots or by_numpy or column_major.can_write(out))):
            result = self._take_copy("flat result", out)
            if addend == out or job.written:  # The old entries are added to, or some must be kept.
                yield Copy(out, result)
            if addend == out:
                addend = result
        if addend:
            addend = yield from self._flattened("flat addend", addend)

        for block in self.tiling.blocks(job.written):
            triangle = job.written if block.lead == 0 else None
            view = streamer.view_to_write(result, block.out)
            c = view.stack.part(view.window)
            if addend:
                old = yield from self._part(addend, block.out)
                if old != c:
                    yield Copy(old, c)
            if factors:
                yield from self._multiply(factors, block, c, triangle, epilogue)
            if factors and job.fold and not triangle:
                # Off the diagonal, a rank-2k update is two general products.
                yield from self._multiply(
                    factors, block.mirrored(), c, None, epilogue._replace(mirrored=True)
                )
            if bias or epilogue.activation or not factors:
                bias_part = (yield from self._part(bias, block.out)) if bias else None
                yield Finish(c, bias_part, epilogue, triangle, self.multiplies)
            yield from streamer.finish_block(result, job.written)
        yield from streamer.pending_fetches
        if result is not out:
            yield Copy(result, out)

    def _multiply(
        self, factors: list[Stack], block: Block, c: Stack, triangle: Triangle | None, epilogue: Epilogue
    ) -> Iterator[Step]:
        """Yields the `Blas` step that adds one block's product to `c`, after any copies that it needs."""
        whole_left, whole_right = factors
        left = yield from self._part(whole_left, block.left)
        right = yield from self._part(whole_right, block.right)
        if epilogue.mirrored:
            left, right = (x._replace(conjugate=x.conjugate != epilogue.hermitian) for x in (right, left))
        routine = _routine(self.job, left, right, triangle, epilogue.hermitian)
        batch = c.batch_shape
        on_host = not self.builder.card
        if not (on_host and routine in ("gemm", "syrkx")):  # NumPy computes these, and takes any strides.
            allowed = column_major.operations(routine, right)
            right = yield from self._readable("right", right, batch, allowed)
            if routine not in ("syrk", "herk"):  # These read only one factor.
                right_matrices = column_major.matrices(right, batch, False, allowed)
                allowed = column_major.operations(routine, left, right_matrices)
                left = yield from self._readable("left", left, batch, allowed)
        if on_host and routine == "trmm":  # The host's trmm works only in place.
            general = left if right.structure else right.transposed()
            if general.at != c.at:
                yield Copy(general, c)
            left, right = (c, right) if right.structure else (left, c.transposed())
        yield Blas(routine, left, right, c, triangle, epilogue)

    def _part(self, stack: Stack, window: Window) -> Steps[Stack]:
        """Yields any steps that send a window to the GPU, and returns it as a stack of its own."""
        view = yield from self.streamer.view_to_read(stack, window)
        return view.stack.part(view.window)

    def _flattened(self, use: str, stack: Stack) -> Steps[Stack]:
        """Returns a stack with one axis of rows and one of columns, after yielding a `Copy` if need be."""
        if _is_flat(stack):
            return stack
        copy = self._take_copy(use, stack)
        yield Copy(stack, copy)
        return copy

    def _readable(self, side: str, stack: Stack, batch: Sizes, operations: str) -> Steps[Stack]:
        """Returns a factor that the BLAS can read by one of `operations`, after yielding any `Copy` needed.

        `operations` has some of the BLAS's letters "N", "T" and "C". A copy is laid out for the first.
        """
        is_left = side == "left"
        if stack.dtype == self.job.dtype and column_major.matrices(stack, batch, is_left, operations):
            return stack
        operation = operations[0]
        transposes = is_left != (operation == "N")
        source = stack.transposed() if transposes else stack
        like = source
        if stack.count > 1:  # The BLAS has one stride for the batch, so the copy spans all of it.
            like = source._replace(batch_axes=tuple((size, 0) for size in batch))
        # Later blocks reuse the memory, and a triangle's small blocks may come first.
        least_entries = self.tiling.rows * self.job.shape.k if self.job.written else 0
        copy = self._take_copy(side, like, least_entries)._replace(conjugate=operation == "C")
        yield Copy(source, copy)
        return copy.transposed() if transposes else copy

    def _take_copy(self, use: str, stack: Stack, least_entries: int = 0) -> Stack:
        """Sets aside memory for a copy in C order and of the product's type, and returns its stack."""
        dtype = self.job.dtype
        at = self.builder.take(self.copies, use, max(stack.layout.size, least_entries) * dtype.itemsize)
        return stack.packed(at, dtype, stack.device)


def _routine(job: Job, left: Stack, right: Stack, triangle: Triangle | None, hermitian: bool) -> str:
    """Returns the name, without its type's letter, of the BLAS routine that computes one block."""
    if structure := left.structure or right.structure:
        return _ROUTINE_BY_STRUCTURE[structure.kind]
    if not triangle:
        return "gemm"
    if job.fold:
        return "her2k" if hermitian else "syr2k"
    if job.gram:
        return "herk" if hermitian else "syrk"
    return "syrkx"


def _choose_tiling(builder: ProgramBuilder, job: Job, target: Target, multiplies: bool) -> tiling.Tiling:
    """Returns the blocks of a native product. It is cut only to fit slots, or to spare NumPy work."""
    shape = job.shape if multiplies else job.shape._replace(k=1)
    left, right = job.left.stack, job.right.stack
    out_capacity = min(stack.capacity for stack in target_stacks(target))
    if job.triangle and not (job.gram or builder.card):
        # NumPy multiplies whole squares even on the diagonal, so small ones waste less.
        out_capacity = max(shape.m // 8, 512) ** 2
    limits = left.capacity, right.capacity, out_capacity
    if min(limits) == math.inf:
        return tiling.uncut(shape)
    if multiplies and any(stack.structure and not stack.slots for stack in (left, right)):
        # The BLAS takes a structured factor whole, so only the other factor is cut.
        lines = int(min(limits) // shape.k)
        rows, columns = (shape.m, lines) if left.structure else (lines, shape.n)
        return tiling.Tiling(shape, shape.batch, rows, columns, shape.k)
    return tiling.fitting(shape, tiling.Footprint(0, 0, 0, limits=limits), 0, job.written is not None)


def _is_flat(stack: Stack) -> bool:
    """Returns whether the stack's windows have one axis of rows and one of columns, as any in a slot has."""
    _, row_axes, column_axes = stack.groups
    return bool(stack.slots) or len(row_axes) == len(column_axes) == 1
