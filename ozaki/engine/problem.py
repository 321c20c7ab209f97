"""A product without its data: layouts, types and options. Programs are built and cached for problems."""

import math
from typing import Any, NamedTuple

import numpy as np

from ozaki.core.job import Epilogue, Factor, Job, Target, precision
from ozaki.core.layout import EMULATED, DType, Overlap, broadcast, one_device, real_type
from ozaki.core.settings import Buffer, Settings
from ozaki.core.stack import OTHER, Shape, Triangle
from ozaki.planning import dispatch


class Scalars(NamedTuple):
    """All that a program knows of alpha and beta."""

    multiplies: bool = True  # alpha is not 0
    scaled: bool = False  # alpha is not 1
    adds: bool = False  # beta is not 0
    fused: bool = False  # they belong inside the exact product's one rounding

    @staticmethod
    def kinds(alpha: complex, beta: complex, settings: Settings) -> tuple[bool, ...]:
        """The fields, for a pair other than 1 and 0."""
        fused = settings.accuracy == "exact" and all(
            not x.imag and abs(math.frexp(x.real)[0]) in (0, 0.5) for x in (alpha, beta)
        )
        return alpha != 0, alpha != 1, beta != 0, fused

    def epilogue(self, hermitian: bool = False) -> Epilogue:
        return Epilogue(self.scaled, self.fused, None, hermitian)


class Problem:
    """out[b, i, j] = epilogue(Σₜ left[b, i, t] · right[b, j, t]), rounded to `dtype`.

    The factors are read as at most `widest`, by default `dtype`, and their batch axes broadcast. With a
    `triangle`, the rest of `out` is left alone; if it is `folded`, alpha times the product is added to it
    with its transpose. `column_major` is the order in which the calling function makes a result when it is
    given no `out`.
    """

    placement: Any = None  # once it is known, unless it follows the current GPU

    def __init__(
        self,
        left: Factor,
        right: Factor,
        target: Target,
        dtype: DType,
        settings: Settings,
        multiplies: bool = True,
        triangle: Triangle | None = None,
        column_major: bool = False,
        widest: DType | None = None,
        least_k: int | None = None,  # below k only in a group of products
        is_new: bool = False,  # whether `out` is, and so overlaps nothing
        folded: bool = False,
    ) -> None:
        self.sizes = left.stack.rows, right.stack.rows, left.stack.columns  # as the caller has them
        gram = triangle is not None and left.stack.at == right.stack.at
        self.types = _factor_types(left, right, dtype, widest or dtype, settings, gram)
        _, rows, columns = target.out.groups
        if 0 < abs(rows[-1][1]) < abs(columns[-1][1]):  # the stages write fastest along rows
            left, right, triangle, column_major = right, left, OTHER[triangle], not column_major
            out, addend, bias = target.out.transposed(), target.addend, target.bias
            target = Target(out, addend and addend.transposed(), bias and bias.transposed(), target.epilogue)
            self.types = self.types[::-1]
        left = _repeated_for(left, right, target)
        batches = left.stack.batch_shape, right.stack.batch_shape
        shape = Shape(left.stack.rows, right.stack.rows, self.sizes[2], broadcast(*batches) or (), batches)
        triangle, fold = (None, triangle) if folded else (triangle, None)
        self.job = Job(left, right, shape, dtype, triangle, gram, fold)
        self.target, self.settings = target, settings
        self.least_k = least_k or shape.k
        self.multiplies = multiplies and 0 not in (*shape[:3], *shape.batch)
        self.may_be_native = not settings.exceeds(bits := precision(dtype))
        if not self.may_be_native and (settings.method == "native" or settings.max_bits):
            other = 'method="native"' if settings.method == "native" else "max_bits"
            conflict = f"accuracy={settings.accuracy} cannot be combined with {other}"
            raise ValueError(f"{conflict}: {dtype} holds {bits} bits")

        kinds = self.types[0].kind == "c", self.types[1].kind == "c"
        prepared, share = (left.rows is not None, right.rows is not None), 0.5 if triangle else 1
        self.work = dispatch.Work(shape, kinds, bits, share, prepared, column_major)
        if self.job.triangular:
            self.work = self.work._replace(fill=0.5, triangular=True)
        self.must_emulate = not self.may_be_native or settings.method not in ("auto", "native")

        self.stacks = tuple(filter(None, (left.stack, right.stack, *target[:3])))
        buffers = [settings.workspace.device] if isinstance(settings.workspace, Buffer) else []
        self.device = one_device([stack.device for stack in self.stacks] + buffers)
        self.crosses = any(stack.device is None for stack in self.stacks)  # if it runs on a GPU
        out, self.is_group = target.out, target.out.ragged
        # For each input, the distances to `out` at which writing would change it before it is read.
        self.hazards = tuple(
            (stack.at.name, Overlap.of(stack.layout, out.layout))
            for stack in self.stacks
            if stack.at != out.at and stack.device == out.device and not is_new
        )


def _repeated_for(left: Factor, right: Factor, target: Target) -> Factor:
    """Returns the left factor, repeated along each batch axis on which only the addend or the bias varies.

    Otherwise a product that both factors broadcast over is made once, and copied to every member.
    """
    added = [each.batch_axes for each in (target.addend, target.bias) if each]
    axes = list(left.stack.batch_axes)
    for axis, (own, other) in enumerate(zip(left.stack.batch_shape, right.stack.batch_shape, strict=True)):
        if (
            own == other == 1
            and (size := max((each[axis][0] for each in added if each[axis][1]), default=1)) > 1
        ):
            axes[axis] = size, 0
    return left._replace(stack=left.stack._replace(batch_axes=tuple(axes)))


def _factor_types(
    left: Factor, right: Factor, dtype: DType, widest: DType, settings: Settings, gram: bool
) -> tuple[DType, ...]:
    """Real numbers stay real and single precision stays single, since encoding widens them for free."""

    def read_as(own: DType) -> DType:
        if own.kind in "iu" and settings.accuracy == "exact":
            return np.dtype(float)
        limit = real_type(widest) if own.kind in "biuf" else widest
        return own if own in EMULATED and own.itemsize <= limit.itemsize and limit.kind == own.kind else limit

    types = [read_as(left.stack.dtype), read_as(right.stack.dtype)]
    if dtype.kind == "c" and not any(each.kind == "c" for each in types):
        # A product is complex only if a factor is. The cast falls on one that is small and not prepared.
        costs = [(side.rows is not None, side.stack.layout.size) for side in (left, right)]
        for side in (0, 1) if gram else (costs.index(min(costs)),):
            types[side] = np.result_type(types[side], dtype)
    return tuple(types)
