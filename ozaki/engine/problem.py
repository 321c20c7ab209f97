"""A product without its data: layouts, types and options. Programs are built and cached for problems."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ozaki.core.job import Epilogue, Factor, Job, Target, precision
from ozaki.core.layout import EMULATED, DType, Overlap, broadcast, one_device, real_type
from ozaki.core.settings import Buffer, Settings
from ozaki.core.stack import OTHER, Shape, Stack, Triangle
from ozaki.planning import dispatch

if TYPE_CHECKING:
    from ozaki.engine.placement import Placement


class Scalars(NamedTuple):
    """All that a program knows of alpha and beta. Their values are arguments of each run."""

    multiplies: bool = True  # Alpha is not 0.
    scaled: bool = False  # Alpha is not 1.
    adds: bool = False  # Beta is not 0.
    fused: bool = False  # Both are applied before the one rounding of an exact product.

    @staticmethod
    def kinds(alpha: complex, beta: complex, settings: Settings) -> tuple[bool, ...]:
        """Returns the fields of `Scalars` for this alpha and beta, as a plain tuple for a cache key.

        Callers use the defaults when alpha is 1 and beta is 0, since there is then nothing to fuse.
        """
        # A scalar can be fused if it is zero or ± a power of two, and so only shifts exponents.
        fused = settings.accuracy == "exact" and all(
            not x.imag and abs(math.frexp(x.real)[0]) in (0, 0.5) for x in (alpha, beta)
        )
        return alpha != 0, alpha != 1, beta != 0, fused

    def epilogue(self, hermitian: bool = False) -> Epilogue:
        """Returns the epilogue that applies such scalars, with no activation."""
        return Epilogue(self.scaled, self.fused, None, hermitian)


class Problem:
    """Describes out[b, i, j] = epilogue(Σₜ left[b, i, t] · right[b, j, t]), rounded to `dtype`.

    The factors' batch axes broadcast. The optional arguments mean the following:

    - `multiplies` is false if alpha is 0, so that the factors are not read.
    - With a `triangle`, the rest of `out` is left alone.
    - `column_major` is true if the calling function makes its result in that order when given no `out`.
    - `widest` is the widest type that the factors are read as. By default it is `dtype`.
    - `least_k` is the smallest inner size in a group of products, whose largest is k.
    - `is_new` says that `out` has just been allocated, and so overlaps nothing.
    - If the triangle is `folded`, it gains both alpha times the product and the transpose of that.
    """

    # `place` keeps its answer here, unless that depends on which GPU is current.
    placement: "Placement | None" = None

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
        least_k: int | None = None,
        is_new: bool = False,
        folded: bool = False,
    ) -> None:
        k = left.stack.columns
        self.sizes = left.stack.rows, right.stack.rows, k  # These are m, n and k as the caller has them.
        gram = triangle is not None and left.stack.at == right.stack.at
        self.types = _factor_types(left, right, dtype, widest or dtype, settings, gram)

        # The stages write fastest along rows, so a column-major result is computed as its transpose.
        if _is_column_major(target.out):
            left, right = right, left
            self.types = self.types[::-1]
            target = _transposed(target)
            triangle = OTHER[triangle]
            column_major = not column_major

        left = _repeat_left_over_batch(left, right, target)
        batches = left.stack.batch_shape, right.stack.batch_shape
        shape = Shape(left.stack.rows, right.stack.rows, k, broadcast(*batches) or (), batches)
        if folded:
            self.job = Job(left, right, shape, dtype, gram=gram, fold=triangle)
        else:
            self.job = Job(left, right, shape, dtype, triangle, gram)
        self.target = target
        self.settings = settings
        self.least_k = least_k or k
        self.multiplies = multiplies and 0 not in (shape.m, shape.n, k, *shape.batch)

        bits = precision(dtype)
        self.may_be_native = not settings.exceeds(bits)
        self.must_emulate = not self.may_be_native or settings.method not in ("auto", "native")
        if not self.may_be_native and (settings.method == "native" or settings.max_bits):
            other = 'method="native"' if settings.method == "native" else "max_bits"
            conflict = f"accuracy={settings.accuracy} cannot be combined with {other}"
            raise ValueError(f"{conflict}: {dtype} holds {bits} bits")

        left_type, right_type = self.types
        kinds = left_type.kind == "c", right_type.kind == "c"
        share = 0.5 if self.job.triangle else 1
        prepared = left.rows is not None, right.rows is not None
        self.work = dispatch.Work(shape, kinds, bits, share, prepared, column_major)
        if self.job.triangular:
            self.work = self.work._replace(fill=0.5, triangular=True)

        out = target.out
        self.is_group = out.ragged
        self.stacks = left.stack, right.stack, *target_stacks(target)
        buffers = [settings.workspace.device] if isinstance(settings.workspace, Buffer) else []
        self.device = one_device([stack.device for stack in self.stacks] + buffers)
        self.has_host_stacks = any(stack.device is None for stack in self.stacks)
        # A hazard names an input, and the distances from it at which writing `out` would change it too soon.
        self.hazards = tuple(
            (stack.at.name, Overlap.of(stack.layout, out.layout))
            for stack in self.stacks
            if stack.at != out.at and stack.device == out.device and not is_new
        )


def target_stacks(target: Target) -> list[Stack]:
    """Returns the result's stack, and those of the addend and the bias if there are any."""
    return [stack for stack in (target.out, target.addend, target.bias) if stack is not None]


def _is_column_major(stack: Stack) -> bool:
    """Returns whether neighbours in a column lie closer together in memory than neighbours in a row."""
    _, row_axes, column_axes = stack.groups
    _, row_stride = row_axes[-1]
    _, column_stride = column_axes[-1]
    return 0 < abs(row_stride) < abs(column_stride)


def _transposed(target: Target) -> Target:
    addend = target.addend and target.addend.transposed()
    bias = target.bias and target.bias.transposed()
    return Target(target.out.transposed(), addend, bias, target.epilogue)


def _repeat_left_over_batch(left: Factor, right: Factor, target: Target) -> Factor:
    """Returns the left factor, repeated along each batch axis on which only the addend or the bias varies.

    Otherwise a product that both factors broadcast over is made once, and copied to every member.
    """
    added = [stack for stack in (target.addend, target.bias) if stack]
    axes = list(left.stack.batch_axes)
    for axis, factor_sizes in enumerate(zip(left.stack.batch_shape, right.stack.batch_shape, strict=True)):
        if factor_sizes == (1, 1):
            added_axes = (stack.batch_axes[axis] for stack in added)
            repeats = max((size for size, stride in added_axes if stride), default=1)
            if repeats > 1:
                axes[axis] = repeats, 0
    return left._replace(stack=left.stack._replace(batch_axes=tuple(axes)))


def _factor_types(
    left: Factor, right: Factor, dtype: DType, widest: DType, settings: Settings, gram: bool
) -> tuple[DType, ...]:
    """Returns the types that the two factors are read as. A factor of any other type is copied first.

    Real numbers stay real and single precision stays single, since encoding widens them for free.
    """

    def read_as(own: DType) -> DType:
        if own.kind in "iu" and settings.accuracy == "exact":
            return np.dtype(float)
        limit = real_type(widest) if own.kind in "biuf" else widest
        return own if own in EMULATED and own.itemsize <= limit.itemsize and limit.kind == own.kind else limit

    types = [read_as(left.stack.dtype), read_as(right.stack.dtype)]
    if dtype.kind == "c" and not any(each.kind == "c" for each in types):
        # A product is complex only if a factor is. The cast falls on one that is small and not prepared.
        costs = [(side.rows is not None, side.stack.layout.size) for side in (left, right)]
        cheaper = costs.index(min(costs))
        for side in (0, 1) if gram else (cheaper,):
            types[side] = np.result_type(types[side], dtype)
    return tuple(types)
