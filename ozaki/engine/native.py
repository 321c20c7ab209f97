"""The steps of a native product. Only what the BLAS cannot read or write in place is copied."""

import math
from collections.abc import Iterator

from ozaki.core.job import Job, Target
from ozaki.core.layout import Sizes
from ozaki.core.stack import Stack, Window
from ozaki.core.steps import Blas, Copy, Finish, Step
from ozaki.cuda import cublas
from ozaki.engine.program import Draft, Region
from ozaki.engine.transit import Ferry, Steps
from ozaki.planning import tiling


def native_steps(
    draft: Draft, job: Job, target: Target, multiplies: bool = True, captured: bool = False
) -> Iterator[Step]:
    """Without `multiplies`, only the epilogue is left."""
    (out, addend, bias, epilogue), ferry = target, Ferry(draft.device)
    copies = Region("copies for the BLAS", lasting=False, counted=captured)

    def packed(use: str, stack: Stack) -> Stack:
        at = draft.take(copies, use, stack.layout.size * job.dtype.itemsize)
        return stack.packed(at, job.dtype, stack.device)

    def part(stack: Stack, window: Window) -> Steps[Stack]:
        view = yield from ferry.incoming(stack, window)
        return view.stack.part(view.window)

    def readable(use: str, stack: Stack, batch: Sizes, hermitian: bool = False) -> Steps[Stack]:
        found = stack.dtype == job.dtype and cublas.matrices(stack, batch, natural=use == "left")
        if draft.card is None or (found and not (hermitian and found.operation == cublas.TRANSPOSED)):
            return stack
        # A copy that cuBLAS reads untransposed, as that is the way every routine accepts.
        source = stack if use == "left" else stack.transposed()
        spread = source._replace(batch_axes=tuple((size, 0) for size in batch)) if stack.count > 1 else source
        yield Copy(source, copy := packed(use, spread)._replace(conjugate=False))
        return copy if use == "left" else copy.transposed()

    if not job.entries:
        return
    factors, result = [job.left.stack, job.right.stack] * multiplies, out
    for side, stack in enumerate(factors):
        if not _is_flat(stack):
            factors[side] = packed(f"flat factor {side}", stack)
            yield Copy(stack, factors[side])
    if not (_is_flat(out) and (out.slots or draft.card is None or cublas.can_write(out))):
        result = packed("flat result", out)
        yield from [Copy(out, result)] * bool(addend == out or job.triangle)
        addend = result if addend == out else addend
    if addend and not _is_flat(addend):
        yield Copy(addend, addend := packed("flat addend", addend))

    shape, square = job.shape if multiplies else job.shape._replace(k=1), job.triangle is not None
    limits = job.left.stack.capacity, job.right.stack.capacity, min(x.capacity for x in target[:3] if x)
    cost = tiling.Footprint(0, 0, 0, limits=limits)
    chosen = tiling.uncut(shape) if min(limits) == math.inf else tiling.fitting(shape, cost, 0, square)
    for block in chosen.blocks(job.triangle):
        triangle, view = job.triangle if block.lead == 0 else None, ferry.outgoing(result, block.out)
        c, hermitian = view.stack.part(view.window), bool(epilogue.hermitian and triangle)
        if addend and (old := (yield from part(addend, block.out))) != c:
            yield Copy(old, c)
        if factors:
            left = yield from part(factors[0], block.left)
            right = yield from part(factors[1], block.right)
            right = yield from readable("right", right, c.batch_shape, hermitian)
            left = left if triangle else (yield from readable("left", left, c.batch_shape))
            yield Blas(left, right, c, triangle, hermitian)
        if bias or epilogue.activation or not factors:
            yield Finish(c, bias and (yield from part(bias, block.out)), epilogue, triangle, multiplies)
        yield from ferry.deliver(result, job.triangle)
    yield from ferry.leaving
    if result is not out:
        yield Copy(result, out)


def _is_flat(stack: Stack) -> bool:
    """Whether its windows have one axis of rows and one of columns."""
    return bool(stack.slots) or len(stack.groups[1] + stack.groups[2]) == 2
