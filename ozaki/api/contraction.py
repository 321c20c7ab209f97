"""The recipe for a network of pairwise products, which reads and writes its tensors through their strides."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ozaki.api import exact, unemulated
from ozaki.api.call_plan import CallData, CallPlan, PlanStep, Signature, Term, axes_of, stack_of
from ozaki.api.network import Network, grouped
from ozaki.arrays import outputs
from ozaki.core.job import Factor, Target, precision
from ozaki.core.layout import EMULATED, DType, Layout, real_type
from ozaki.engine.problem import Problem, Scalars


class Contraction(NamedTuple):
    """Its operands are named by their numbers."""

    network: Network
    by_library: Callable[..., Any]  # the same contraction by an array library, given that and the operands
    scaling: type | None = None  # the Python type of alpha and beta, unless they are 0 or 1
    dtype: DType | None = None  # these three are NumPy's keywords
    order: str | None = None
    casting: Any = "safe"


class _Tensor(NamedTuple):
    name: str
    layout: Layout
    term: Term

    def spread(self, labels: Term) -> tuple[str, Layout]:
        """A view with the axes `labels`, those it lacks being of size 1."""
        axes = tuple(axes_of(self.layout, self.term).get(label, (1, 0)) for label in labels)
        return self.name, Layout.of(axes, *self.layout[2:])


def build_plan(signature: Signature, contraction: Contraction) -> CallPlan:
    network, (layouts, library, context, scalars, settings) = contraction.network, signature
    names, shape = [name for name in layouts if name != "out"], network.shape_of(network.output)
    if out := layouts.get("out"):
        outputs.check_output(out, context.device, shape)
    own = np.result_type(*[layouts[name].dtype for name in names])
    dtype = arithmetic_type(own, out, contraction, scalars.adds)
    rounding = exact.rounding_type(dtype, out, settings)
    if settings.accuracy == "exact" and dtype.kind in "fc" and own.kind in (dtype.kind, "f"):
        dtype = np.promote_types(dtype, own)  # a narrower `dtype` must not round the operands
    alike = contraction.order in ("A", "K") and all(layouts[name].is_packed("F") for name in names)
    order = "F" if (alike or contraction.order == "F") and not library.row_major else "C"
    steps = [*exact.checks(signature, rounding)]
    layouts["out"] = out or Layout.packed(shape, rounding, context.device, order)

    # One operand is left to its library, unless that would round where the accuracy forbids it.
    rounds = scalars.adds or scalars.scaled or len({*network.terms[0]} - {None}) > len(network.output)
    must_not_round = settings.exceeds(53 if dtype.char in "dD" else 24)
    as_product = network.steps or not scalars.multiplies or (rounds and must_not_round)
    if not (as_product and EMULATED.issuperset((dtype, rounding)) and not layouts["out"].dtype.hasobject):

        def function(xp: Any, *arrays: Any) -> Any:
            if 0 in shape:  # NumPy's einsum can write past an empty result
                return xp.empty(shape, dtype)
            casts = (out or dtype != own) and (own.hasobject or not arrays[0].dtype.hasobject)  # rationals
            return contraction.by_library(xp, *(x.astype(dtype, copy=False) if casts else x for x in arrays))

        sizes = list(network.products())
        terms = sum(map(math.prod, sizes)) or layouts["0"].size * (rounds or rounding != own)
        whole = unemulated.Whole(function, names, rounding, sizes, terms)
        steps.append(PlanStep(whole, "out" if contraction.order and not out else None))
        return CallPlan(signature, tuple(steps), order)

    def intermediate(labels: Term, *sources: _Tensor) -> _Tensor:
        kind = dtype if any(source.layout.dtype.kind == "c" for source in sources) else real_type(dtype)
        name = f"intermediate {len(layouts)}"
        layouts[name] = Layout.packed(network.shape_of(labels), kind, context.device)
        return _Tensor(name, layouts[name], labels)

    def add(work: Any, result: _Tensor, *sources: _Tensor) -> None:
        used = tuple(source.name for source in sources if source.name not in names)
        last = result.name == "out"
        steps.append(PlanStep(work, None if last and out else result.name, used, last))

    def summed(tensor: _Tensor, *others: _Tensor) -> _Tensor:
        """Summing first the labels that only one factor has is cheap, but rounds."""
        labels = list(axes_of(tensor.layout, tensor.term))
        kept = [label for label in labels if any(label in other.term for other in others)]
        if kept == labels or settings.exceeds(precision(dtype)):
            return tensor
        axes, total = tuple(i for i, x in enumerate(labels) if x not in kept), intermediate(kept, tensor)
        source, kind = tensor.spread(labels), total.layout.dtype
        add(lambda call: call.write(total.name, call.read(*source).sum(axes, kind)), total, tensor)
        return total

    tensors = [_Tensor(name, layouts[name], term) for name, term in zip(names, network.terms, strict=True)]
    if not network.steps:
        tensors.append(one := intermediate(()))
        add(lambda call: call.view(one.name).fill(1), one)
    pairs = network.steps or ((0, 1, network.output),)
    for number, (first, second, labels) in enumerate(pairs, 1):
        left, right, last = tensors[first], tensors[second], number == len(pairs)
        result = _Tensor("out", layouts["out"], labels) if last else intermediate(labels, left, right)
        tensors.append(result)
        left, right = summed(left, right, result), summed(right, left, result)
        own_call = (
            (rounding, signature) if last else (result.layout.dtype, signature._replace(scalars=Scalars()))
        )
        add(_pair(left, right, result, network, dtype, *own_call), result, left, right)
    return CallPlan(signature, tuple(steps), order)


def arithmetic_type(own: DType, out: Layout | None, contraction: Contraction, adds: bool) -> DType:
    _, _, scaling, asked, _, casting = contraction
    dtype = own if asked is None else asked
    if not np.can_cast(own, dtype, casting):
        raise TypeError(f"cannot cast the {own} operands to dtype={dtype} under casting={casting!r}")
    if dtype in EMULATED and scaling is complex:
        dtype = np.promote_types(dtype, np.complex64)
    scaled, safely = np.result_type(dtype, scaling(2)) if scaling else dtype, "safely " * (casting == "safe")
    if out and not np.can_cast(scaled, out.dtype, casting):
        raise TypeError(f"cannot {safely}cast the {scaled} result to out's {out.dtype}")
    # As in NumPy, a wider out widens the arithmetic. What beta keeps of it must not be narrowed either.
    widens = asked is None or (adds and dtype in EMULATED)
    return np.promote_types(dtype, out.dtype) if out and widens else dtype


def _pair(
    left: _Tensor,
    right: _Tensor,
    out: _Tensor,
    network: Network,
    widest: DType,
    dtype: DType,
    signature: Signature,
) -> Any:
    *_, scalars, settings = signature
    a, b = (tuple(axes_of(side.layout, side.term)) for side in (left, right))
    left_is_larger = math.prod(network.shape_of(a)) >= math.prod(network.shape_of(b))
    # A label that is still summed in one factor alone joins k, and the other is broadcast along it.
    a, b = ((*own, *(x for x in a + b if x not in own and x not in out.term)) for own in (a, b))
    batch, rows, columns, inner = grouped(a, b, tuple(out.term), left_is_larger)
    natively = settings.method in ("auto", "native") and not settings.exceeds(precision(dtype))
    if not inner and not (rows and columns) and scalars.multiplies and natively:
        sources = left.spread(out.term), right.spread(out.term)

        def elementwise(call: CallData) -> None:
            values = signature.context.xp.multiply(
                *(call.read(*x) for x in sources), dtype=dtype, casting="unsafe"
            )
            old = call.read(out.name) if call.beta else None
            call.write(out.name, unemulated.scaled_sum(values, call.alpha, call.beta, old))

        return elementwise
    batch = tuple(label for label in batch if network.sizes[label] != 1)
    x = Factor(stack_of(*left, (batch, rows, inner), network.sizes))
    y = Factor(stack_of(*right, (batch, columns, inner), network.sizes))
    z = stack_of(*out, (batch, rows, columns))
    target = Target(z, z if scalars.adds else None, None, scalars.epilogue())
    column_major = bool(rows) and out.term[-1] == rows[-1]
    return Problem(x, y, target, dtype, settings, scalars.multiplies, None, column_major, widest)
