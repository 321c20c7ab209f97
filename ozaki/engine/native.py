"""The steps of a native product. Only what the BLAS cannot read or write in place is copied."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ozaki.core.job import Job, Target
from ozaki.core.layout import DType, Sizes
from ozaki.core.stack import Stack, Window
from ozaki.core.steps import Blas, Copy, Finish, Step
from ozaki.cuda import cublas
from ozaki.engine.program import Draft, Region
from ozaki.engine.transit import Ferry, Steps
from ozaki.planning import tiling


class NativeProduct:
    """Without `multiplies` there is nothing to multiply, and only the epilogue is left."""

    def __init__(
        self, draft: Draft, job: Job, target: Target, multiplies: bool, capturing: bool = False
    ) -> None:
        self.draft, self.job, self.target, self.multiplies = draft, job, target, multiplies
        self.copies = Region("copies for the BLAS", lasting=False, counted=capturing)

    def steps(self) -> Iterator[Step]:
        job, (out, addend, bias, epilogue), ferry = self.job, self.target, Ferry(self.draft.device)
        if not job.entries:
            return

        def part(stack: Stack, window: Window) -> Steps[Stack]:
            stack, window = yield from ferry.incoming(stack, window)
            return stack.part(window)

        factors = []
        for use, factor in (("left", job.left), ("right", job.right))[: 2 * self.multiplies]:
            factors.append(
                factor.stack
                if _is_flat(factor.stack)
                else self._packed(f"flat {use}", factor.stack, job.dtype)
            )
            if factors[-1] is not factor.stack:
                yield Copy(factor.stack, factors[-1])
        result = out
        if not (_is_flat(out) and (out.slots or self.draft.card is None or cublas.can_write(out))):
            result = self._packed("flat result", out, job.dtype)
            if addend == out or job.triangle:
                yield Copy(out, result)
            addend = result if addend == out else addend

        for block in self._tiling(factors).blocks(job.triangle):
            triangle = job.triangle if block.lead == 0 else None
            view = ferry.outgoing(result, block.out)
            c = view.stack.part(view.window)
            if addend and (old := (yield from part(addend, block.out))) != c:
                yield Copy(old, c)
            if factors:
                left, right = (
                    (yield from part(factors[0], block.left)),
                    (yield from part(factors[1], block.right)),
                )
                hermitian = bool(epilogue.hermitian and triangle)
                if self.draft.card:
                    right = yield from self._readable("right", right, c.batch_shape, False, hermitian)
                    left = (
                        right if triangle else (yield from self._readable("left", left, c.batch_shape, True))
                    )
                yield Blas(left, right, c, triangle, hermitian)
            if bias or epilogue.activation or not factors:
                yield Finish(
                    c, bias and (yield from part(bias, block.out)), epilogue, triangle, bool(factors)
                )
            yield from ferry.deliver(result, job.triangle)
        yield from ferry.leaving
        if result is not out:
            yield Copy(result, out)

    def _tiling(self, factors: list[Stack]) -> tiling.Tiling:
        shape = self.job.shape if factors else self.job.shape._replace(k=1)
        left, right = [stack.capacity for stack in factors] or [math.inf] * 2
        limits = left, right, min(stack.capacity for stack in self.target[:3] if stack)
        if min(limits) == math.inf:
            return tiling.Tiling(shape, shape.batch, *shape[:3])
        return tiling.fitting(
            shape, tiling.Footprint(0, 0, 0, limits=limits), 0, self.job.triangle is not None
        )

    def _packed(self, use: str, stack: Stack, dtype: DType) -> Stack:
        """Complex, or not, and as wide as the result, which is how the BLAS takes it."""
        at = self.draft.take(self.copies, use, stack.layout.size * dtype.itemsize)
        return stack.packed(at, dtype, stack.device)

    def _readable(
        self, use: str, stack: Stack, batch: Sizes, natural: bool, hermitian: bool = False
    ) -> Steps[Stack]:
        found = stack.dtype == self.job.dtype and cublas.matrices(stack, batch, natural)
        if found and not (hermitian and found.operation == cublas.TRANSPOSED):
            return stack
        # A copy that cuBLAS reads untransposed, as that is the way every routine accepts.
        source = stack if natural else stack.transposed()
        spread = source._replace(batch_axes=tuple((size, 0) for size in batch)) if stack.count > 1 else source
        copy = self._packed(use, spread, self.job.dtype)._replace(conjugate=False)
        yield Copy(source, copy)
        return copy if natural else copy.transposed()


def _is_flat(stack: Stack) -> bool:
    """Whether its windows have one axis of rows and one of columns."""
    return bool(stack.slots) or len(stack.groups[1] + stack.groups[2]) == 2
