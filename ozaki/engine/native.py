"""The steps of a native product. Only what the BLAS cannot read or write in place is copied."""

import math
from collections.abc import Iterator

from ozaki.core import column_major
from ozaki.core.job import Epilogue, Job, Target
from ozaki.core.layout import Sizes
from ozaki.core.stack import Block, Stack, Triangle, Window
from ozaki.core.steps import Blas, Copy, Finish, Step
from ozaki.engine.program import ProgramBuilder, Region
from ozaki.engine.staging import Ferry, Steps
from ozaki.planning import tiling

_BY_STRUCTURE = {"symmetric": "symm", "hermitian": "hemm", "triangular": "trmm", "unit": "trmm"}


def native_steps(
    builder: ProgramBuilder, job: Job, target: Target, multiplies: bool = True, captured: bool = False
) -> Iterator[Step]:
    """Without `multiplies`, only the epilogue is left."""
    (out, addend, bias, epilogue), ferry = target, Ferry(builder.device)
    copies = Region("copies for the BLAS", lasting=False, counted=captured)

    def packed(use: str, stack: Stack, entries: int = 0) -> Stack:
        at = builder.take(copies, use, max(stack.layout.size, entries) * job.dtype.itemsize)
        return stack.packed(at, job.dtype, stack.device)

    def part(stack: Stack, window: Window) -> Steps[Stack]:
        view = yield from ferry.incoming(stack, window)
        return view.stack.part(view.window)

    def readable(use: str, stack: Stack, batch: Sizes, operations: str) -> Steps[Stack]:
        if stack.dtype == job.dtype and column_major.matrices(stack, batch, use == "left", operations):
            return stack
        is_turned = (use == "left") != (operations[0] == "N")
        source = stack.transposed() if is_turned else stack
        spread = source._replace(batch_axes=tuple((size, 0) for size in batch)) if stack.count > 1 else source
        largest = chosen.rows * job.shape.k * bool(job.written)  # a triangle's small blocks may come first
        yield Copy(source, copy := packed(use, spread, largest)._replace(conjugate=operations[0] == "C"))
        return copy.transposed() if is_turned else copy

    def multiply(block: Block, c: Stack, triangle: Triangle | None, how: Epilogue) -> Iterator[Step]:
        left = yield from part(factors[0], block.left)
        right = yield from part(factors[1], block.right)
        if how.mirrored:
            left, right = (x._replace(conjugate=x.conjugate != how.hermitian) for x in (right, left))
        routine, batch = _routine(job, left, right, triangle, how.hermitian), c.batch_shape
        if builder.card or routine not in ("gemm", "syrkx"):  # NumPy takes any strides
            allowed = column_major.operations(routine, right)
            right = yield from readable("right", right, batch, allowed)
            if routine not in ("syrk", "herk"):
                found = column_major.matrices(right, batch, False, allowed)
                left = yield from readable("left", left, batch, column_major.operations(routine, left, found))
        if routine == "trmm" and not builder.card:  # the host's works only in place
            general = left if right.structure else right.transposed()
            yield from [Copy(general, c)] * (general.at != c.at)
            left, right = (c, right) if right.structure else (left, c.transposed())
        yield Blas(routine, left, right, c, triangle, how)

    if not job.entries:
        return
    factors, result = [job.left.stack, job.right.stack] * multiplies, out
    for side, stack in enumerate(factors):
        if not _is_flat(stack):
            factors[side] = packed(f"flat factor {side}", stack)
            yield Copy(stack, factors[side])
    by_numpy = not (builder.card or job.written or any(stack.structure for stack in factors))
    if not (_is_flat(out) and (out.slots or by_numpy or column_major.can_write(out))):
        result = packed("flat result", out)
        yield from [Copy(out, result)] * bool(addend == out or job.written)
        addend = result if addend == out else addend
    if addend and not _is_flat(addend):
        yield Copy(addend, addend := packed("flat addend", addend))

    chosen = _tiling(builder, job, target, multiplies)
    for block in chosen.blocks(job.written):
        triangle, view = job.written if block.lead == 0 else None, ferry.outgoing(result, block.out)
        c = view.stack.part(view.window)
        if addend and (old := (yield from part(addend, block.out))) != c:
            yield Copy(old, c)
        if factors:
            yield from multiply(block, c, triangle, epilogue)
        if factors and job.fold and not triangle:
            yield from multiply(block.mirrored(), c, None, epilogue._replace(mirrored=True))
        if bias or epilogue.activation or not factors:
            yield Finish(c, bias and (yield from part(bias, block.out)), epilogue, triangle, multiplies)
        yield from ferry.deliver(result, job.written)
    yield from ferry.leaving
    if result is not out:
        yield Copy(result, out)


def _routine(job: Job, left: Stack, right: Stack, triangle: Triangle | None, hermitian: bool) -> str:
    if structure := left.structure or right.structure:
        return _BY_STRUCTURE[structure.kind]
    if not triangle:
        return "gemm"
    if job.fold or job.gram:
        return ("her" if hermitian else "syr") + ("2k" if job.fold else "k")
    return "syrkx"


def _tiling(builder: ProgramBuilder, job: Job, target: Target, multiplies: bool) -> tiling.Tiling:
    """Only stacks that are streamed through slots need be cut."""
    shape, left, right = job.shape if multiplies else job.shape._replace(k=1), job.left.stack, job.right.stack
    limits = left.capacity, right.capacity, min(x.capacity for x in target[:3] if x)
    if job.triangle and not (job.gram or builder.card):  # NumPy multiplies whole squares, so make them small
        limits = *limits[:2], max(shape.m // 8, 512) ** 2
    if min(limits) == math.inf:
        return tiling.uncut(shape)
    if multiplies and any(stack.structure and not stack.slots for stack in (left, right)):
        lines = int(min(limits) // shape.k)  # of the other factor, since the BLAS takes this one whole
        rows, columns = (shape.m, lines) if left.structure else (lines, shape.n)
        return tiling.Tiling(shape, shape.batch, rows, columns, shape.k)
    return tiling.fitting(shape, tiling.Footprint(0, 0, 0, limits=limits), 0, job.written is not None)


def _is_flat(stack: Stack) -> bool:
    """Whether its windows have one axis of rows and one of columns."""
    return bool(stack.slots) or len(stack.groups[1] + stack.groups[2]) == 2
