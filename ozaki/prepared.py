"""A factor that is measured and encoded once, for many products."""

from __future__ import annotations

import copy
from types import ModuleType

from ozaki import decision, pipeline, placement
from ozaki.job import Factor, Job, Planes
from ozaki.operand import Shape, Stack, on_gpu
from ozaki.placement import Place
from ozaki.planning import budgets, tiling
from ozaki.planning.dispatch import Work
from ozaki.settings import Settings


class Prepared(Stack):
    """A snapshot with its rows and planes. Should a partner need other planes, they are made anew."""

    stages: ModuleType | None = None  # whose buffers `factor` holds
    factor: Factor
    memory: list[object]

    def with_batch_ndim(self, batch_ndim: int) -> Prepared:
        """The same factor with leading batch axes of size 1."""
        wider = copy.copy(self)
        array = self.array[(None,) * (batch_ndim - self.batch_ndim)]
        Stack.__init__(wider, array, batch_ndim, self.row_ndim, self.conjugate)
        return wider


def prepare(stack: Stack, settings: Settings) -> Prepared:
    may_be_native = (
        decision.native_allowed(settings, stack.dtype)
        if stack.dtype.char in "dD"
        else settings.accuracy != "exact"
    )
    batch, is_complex = stack.batch_shape, stack.dtype.kind == "c"
    shape = Shape(stack.rows, stack.rows, stack.columns, batch, (batch, batch))
    work = Work(shape, (is_complex, is_complex), decision.precision(stack.dtype))
    emulated = not may_be_native or settings.method not in ("auto", "native")
    where = placement.place((stack.array,), work, settings, emulated)

    with where.workspace(None) as workspace:
        prepared = Prepared(_snapshot(stack, where), stack.batch_ndim, stack.row_ndim, stack.conjugate)
        can_emulate = not where.card.obstacle if where.card else emulated
        if settings.method == "native" or not can_emulate or not stack.array.size:
            return prepared
        decision.check_size(shape)
        factor = Factor(Stack.holding(prepared, prepared.array))
        job = Job(factor, factor, shape, stack.dtype, None, where.stages, workspace, shape.k)
        pipeline.measure(job, [factor])
        assert factor.summary
        scheme = "ozaki2" if settings.method == "auto" else settings.method
        factor.budget = budgets.for_any_partner(decision.promise_of(job, scheme, settings), factor.summary)
        if factor.budget:
            encoding = factor.budget.scheme.left
            buffer = workspace.take(
                tiling.planes_bytes(stack.count * encoding.planes, stack.rows, stack.columns)
            )
            factor.planes = Planes(buffer, prepared.whole, encoding, factor.budget.left)
            where.stages.encode(factor, factor.planes)
        prepared.stages, prepared.factor, prepared.memory = where.stages, factor, workspace.owners()
    return prepared


def _snapshot(stack: Stack, where: Place) -> object:
    if where.card is None or on_gpu(stack.array):
        return stack.array.copy(order="K")
    import cupy

    return cupy.array(stack.array)
