"""Runs a network of pairwise products on described operands, through their strides alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ozaki.api import unemulated
from ozaki.api.network import Network, Term, grouped
from ozaki.api.subscripts import Labels
from ozaki.arrays import door
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import Factor, Target, precision
from ozaki.core.layout import DType, Layout, real_type
from ozaki.core.settings import Settings
from ozaki.core.stack import Stack
from ozaki.engine import product
from ozaki.engine.problem import Problem, Scalars


class _Tensor(NamedTuple):
    operand: Operand
    term: Term


class Contraction(NamedTuple):
    call: Call
    settings: Settings
    dtype: DType  # of the arithmetic
    rounding: DType  # of the last product

    def run(
        self, network: Network, operands: Sequence[Operand], out: Operand, alpha: complex, beta: complex
    ) -> None:
        """out = alpha·contraction + beta·out. Only the last product writes to `out`."""
        tensors = dict(enumerate(map(_Tensor, operands, network.terms)))
        result = _Tensor(out, network.output)
        if not network.steps:
            with self.call.site.operations():
                one = door.describe(self.call.site.xp.ones((), real_type(self.dtype)))
            self._multiply(tensors[0], _Tensor(one, ()), result, self.rounding, alpha, beta)
            return
        *early, last = network.steps
        for number, step in enumerate(early, len(operands)):
            left, right = tensors.pop(step.left), tensors.pop(step.right)  # which frees each once it is used
            is_complex = "c" in (left.operand.layout.dtype.kind, right.operand.layout.dtype.kind)
            dtype = self.dtype if is_complex else real_type(self.dtype)
            layout = cached(Layout.packed, network.shape_of(step.labels), dtype, self.call.device)
            tensors[number] = _Tensor(self.call.scratch(layout), step.labels)
            self._multiply(left, right, tensors[number], dtype, 1, 0)
        self._multiply(tensors[last.left], tensors[last.right], result, self.rounding, alpha, beta)

    def _multiply(
        self, left: _Tensor, right: _Tensor, out: _Tensor, dtype: DType, alpha: complex, beta: complex
    ) -> None:
        call, settings = self.call, self.settings
        layouts = left.operand.layout, right.operand.layout, out.operand.layout
        kinds = dtype, self.dtype, Scalars.of(alpha, beta, settings), settings.without_address()
        problem, lone = cached(_pose, layouts, (left.term, right.term, out.term), *kinds)
        if problem:
            addresses = {"a": left.operand.address, "b": right.operand.address, "out": out.operand.address}
            product.multiply(problem, call.site, addresses, settings.workspace, alpha, beta)
        elif any(lone):
            self._multiply(self._summed(left, lone[0]), self._summed(right, lone[1]), out, dtype, alpha, beta)
        else:
            with call.site.operations():
                a, b = (
                    call.array(x.operand, _spread(x.operand.layout, x.term, out.term)) for x in (left, right)
                )
                values = call.site.xp.multiply(a, b, dtype=dtype, casting="unsafe")
                values = unemulated.scaled_sum(values, alpha, beta, beta and call.array(out.operand))
                call.site.assign(call.view(out.operand), call.site.xp.asarray(values))

    def _summed(self, tensor: _Tensor, labels: Labels) -> _Tensor:
        """Summing the labels that only one operand has is cheap, but rounds."""
        if not labels:
            return tensor
        kept = tuple(label for label in _axes(tensor.operand.layout, tensor.term) if label not in labels)
        with self.call.site.operations():
            array = self.call.array(
                tensor.operand, _spread(tensor.operand.layout, tensor.term, labels + kept)
            )
            dtype = self.dtype if array.dtype.kind == "c" else real_type(self.dtype)
            return _Tensor(door.describe(array.sum(tuple(range(len(labels))), dtype)), kept)


def _axes(layout: Layout, term: Term) -> dict[str, tuple[int, int]]:
    """The size and stride of each label. One that is repeated walks a diagonal."""
    axes: dict[str, tuple[int, int]] = {}
    for label, (size, stride) in zip(term, layout.axes, strict=True):
        if label:
            axes[label] = size, axes.get(label, (1, 0))[1] + stride
    return axes


def _spread(layout: Layout, term: Term, labels: Term) -> Layout:
    """A view with the axes `labels`, those it lacks being of size 1."""
    axes = [_axes(layout, term).get(label or "", (1, 0)) for label in labels]
    return layout._replace(shape=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))


def _pose(
    layouts: tuple[Layout, ...],
    terms: tuple[Term, ...],
    dtype: DType,
    factor_type: DType,
    scalars: Scalars,
    settings: Settings,
) -> tuple[Problem | None, tuple[Labels, ...]]:
    """The product; or the labels to sum first in each factor; or neither, for an elementwise one."""
    left, right, out = map(_axes, layouts, terms)
    left_is_larger = math.prod(size for size, _ in left.values()) >= math.prod(
        size for size, _ in right.values()
    )
    strict = settings.exceeds(precision(dtype))
    lone = tuple(
        tuple(x for x in own if x not in other and x not in out)
        for own, other in ((left, right), (right, left))
    )
    if any(lone) and not strict:
        return None, lone
    # For the whole sum to be rounded once, the partner is broadcast along those labels and they join k.
    left, right = {x: (right[x][0], 0) for x in lone[1]} | left, {x: (left[x][0], 0) for x in lone[0]} | right
    batch, rows, columns, inner = grouped(tuple(left), tuple(right), tuple(out), left_is_larger)
    if (
        not inner
        and not (rows and columns)
        and scalars.multiplies
        and settings.method in ("auto", "native")
        and not strict
    ):
        return None, ()

    batch = tuple(label for label in batch if out[label][0] != 1)
    a, b, c = (
        Stack.of(name, layout, *(tuple(axes[label] for label in group) for group in groups))  # type: ignore[arg-type]
        for name, layout, axes, groups in zip(
            ("a", "b", "out"),
            layouts,
            (left, right, out),
            ((batch, rows, inner), (batch, columns, inner), (batch, rows, columns)),
            strict=True,
        )
    )
    target = Target(c, c if scalars.adds else None, None, scalars.epilogue())
    column_major = bool(rows) and terms[2][-1] == rows[-1]
    return Problem(
        Factor(a),
        Factor(b),
        target,
        dtype,
        settings,
        multiplies=scalars.multiplies,
        column_major=column_major,
        factor_type=factor_type,
    ), ()
