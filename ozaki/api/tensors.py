"""`einsum`, `tensordot`, `dot` and `transpose`, as NumPy has them."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, Unpack

import numpy as np

from ozaki.api import call_plan, contraction, lowering, network, unemulated
from ozaki.api.contraction import Contraction
from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.subscripts import from_interleaved, parse
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, outputs, own_library, pandas_labels
from ozaki.arrays.adapters import shape_of
from ozaki.arrays.frameworks import transforming_framework
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.arrays.unpatched import unpatched
from ozaki.core.cache import cached
from ozaki.core.layout import Sizes
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine.problem import Scalars


@compilable
def einsum(
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    optimize: Any = True,
    dtype: Any = None,
    order: Literal["C", "F", "A", "K"] | None = None,
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "safe",
    **options: Unpack[Options],
) -> Any:
    """`alpha·numpy.einsum(subscripts, *operands) + beta·out`, written to `out` if that is given.

    Operands and `out` may be any strided views. Three or more operands are contracted in pairs, in the
    order that opt_einsum finds under `optimize`; the accuracy is promised for each pairwise product.
    """
    settings, alpha, beta = (
        resolve(options),
        call_plan.as_number("alpha", alpha),
        call_plan.as_number("beta", beta),
    )
    if (out := outputs.as_output(out)) is None and beta != 0:
        raise ValueError("beta scales out, so a beta other than 0 needs an out")
    if order not in (None, "C", "F", "A", "K"):
        raise ValueError(f'order must be "C", "F", "A" or "K", not {order!r}')
    if not isinstance(subscripts, str):
        subscripts, operands = from_interleaved((subscripts, *operands))
    scaling = None if alpha in (0, 1) and beta in (0, 1) else type(alpha + beta)
    keywords = scaling, None if dtype is None else np.dtype(dtype), order, casting
    planned = cached(_einsum, subscripts, network.hashable(optimize), keywords, *map(shape_of, operands))
    result = _contract(planned, operands, out, settings, alpha, beta)
    return numpy_arrays.as_numpy_would(result) if out is None else result


@compilable
def tensordot(a: Any, b: Any, axes: Any = 2, **options: Unpack[Options]) -> Any:
    """The sum of products over `axes`, as `numpy.tensordot`: a count, or the axes of `a` and those of `b`."""
    settings, planned = resolve(options), cached(tensordot_plan, shape_of(a), shape_of(b), *paired_axes(axes))
    return _contract(planned, (a, b), None, settings)


def paired_axes(axes: Any) -> tuple[Sizes, ...]:
    try:
        count = operator.index(axes)
    except TypeError:
        if not hasattr(axes, "__len__") or len(axes) != 2:
            raise ValueError(f"axes must be a count or a pair of lists of axes, not {axes!r}") from None
        return tuple(tuple(map(operator.index, x if np.iterable(x) else [x])) for x in axes)
    if count < 0:
        raise ValueError(f"axes must not be a negative count, but is {count}")
    return tuple(range(-count, 0)), tuple(range(count))


@compilable
def dot(a: Any, b: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """The sum of products over the last axis of `a` and the last but one of `b`, as `numpy.dot`."""
    settings, shapes, out = resolve(options), (shape_of(a), shape_of(b)), outputs.as_output(out)
    if out is not None and not any(adapters.library_of(x).namespace for x in (a, b, out)):
        dtype = np.promote_types(adapters.describe(a)[0][3], adapters.describe(b)[0][3])
        if out.dtype != dtype:
            raise ValueError(f"out must have the result's type, {dtype}, not {out.dtype}")
    if not adapters.are_plain(type(a), type(b)) and own_library.required_by(settings, out, a, b) is np:
        return np.dot(*own_library.operands(a, b))
    axes = ((-1,), (max(len(shapes[1]) - 2, 0),)) if all(shapes) else ((), ())
    result = _contract(cached(tensordot_plan, *shapes, *axes), (a, b), out, settings)
    return numpy_arrays.as_numpy_would(result, a, b) if out is None else result


@compilable
def transpose(a: Any, axes: Sequence[int] | None = None, **options: Unpack[Options]) -> Any:
    """A view of `a` with its axes permuted, as `numpy.transpose`. An opt_einsum backend needs one."""
    resolve(options)
    if adapters.is_tensor(a):
        return a.permute(tuple(range(a.ndim)[::-1] if axes is None else axes))
    keeps_more = isinstance(a, np.ndarray) or NUMPY.has_own_arithmetic(a) or numpy_arrays.is_sparse(a)
    return np.transpose(
        a if keeps_more or adapters.library_of(a).namespace else adapters.describe(a)[2], axes
    )


def _einsum(subscripts: str, optimize: Any, keywords: Any, *shapes: Sizes) -> Contraction:
    terms, output = parse(subscripts, shapes)
    if "." not in subscripts.split("->")[-1]:  # NumPy and CuPy will not sum over an ellipsis
        subscripts = f"{','.join(map(''.join, terms))}->{''.join(output)}".replace(".", "")

    def by_library(library: Any, *operands: Any) -> Any:
        ordering = {"optimize": bool(optimize)} if library is np and len(operands) > 2 else {}
        return unpatched(library, "einsum")(subscripts, *operands, **ordering)

    return Contraction(network.plan(terms, output, shapes, optimize), by_library, *keywords)


def tensordot_plan(a: Sizes, b: Sizes, of_a: Sizes, of_b: Sizes) -> Contraction:
    mismatch = f"cannot contract shapes {a} and {b} over axes {of_a} and {of_b}"
    try:
        of_a = np.lib.array_utils.normalize_axis_tuple(of_a, len(a))
        of_b = np.lib.array_utils.normalize_axis_tuple(of_b, len(b))
    except ValueError as error:
        raise type(error)(f"{mismatch}: {error}") from None
    if [a[axis] for axis in of_a] != [b[axis] for axis in of_b]:
        raise ValueError(f"{mismatch}: their sizes differ")
    left = tuple(f"a{axis}" for axis in range(len(a)))
    right = tuple(left[of_a[of_b.index(axis)]] if axis in of_b else f"b{axis}" for axis in range(len(b)))
    output = tuple(label for label in left + right if (label in left) != (label in right))
    planned = network.plan((left, right), output, (a, b), False)
    return Contraction(planned, lambda xp, x, y: unpatched(xp, "tensordot")(x, y, (of_a, of_b)))


def _contract(
    planned: Contraction, values: Sequence[Any], out: Any, settings: Settings, alpha: Any = 1, beta: Any = 0
) -> Any:
    named = {str(number): value for number, value in enumerate(values)}
    if out is not None:
        named["out"] = out
    if not adapters.are_plain(*map(type, named.values())):
        is_bare = out is None and len(values) == 2 and alpha == 1 and planned.dtype is planned.order is None
        if is_bare and (result := delegation.attempt(planned.network, values, settings)) is not None:
            return result
        library = own_library.required_by(settings, out, *values)
        is_view = len(named) == alpha == 1 and {*planned.network.labels[0]} == {*planned.network.output}
        if is_view and adapters.is_tensor(values[0]) and planned.dtype is planned.order is None:
            pytorch = adapters.adapter("torch_tensors")
            with pytorch.own_types():
                return planned.by_library(pytorch.xp, values[0])
        if library and planned.dtype is None:
            result = planned.by_library(library, *own_library.operands(*values))
            result = unemulated.scaled_sum(result, alpha, beta, out)
            return result if out is None else outputs.assign(out, result)
        pandas_labels.check_labels(values, planned.network.labels)
        if out is None and (framework := transforming_framework(*values)):
            return lowering.contract(framework, planned, values, settings, alpha)
        if stand_ins := meta_tensors.stand_ins(named):
            scalars = Scalars.kinds(alpha, beta, settings)
            call_plan.prepare(
                contraction.build_plan, planned, stand_ins, settings, scalars
            )  # only for its errors
            return adapters.library_of(out).written(out)
    result = call_plan.execute(contraction.build_plan, planned, named, settings, alpha, beta)
    return result if out is None else adapters.library_of(out).written(out)
