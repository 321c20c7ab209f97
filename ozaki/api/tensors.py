"""`einsum`, `tensordot`, `dot` and `transpose`, as NumPy has them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias, Unpack

import numpy as np

from ozaki import report
from ozaki.api import exact, network, unemulated
from ozaki.api.contraction import Contraction
from ozaki.api.network import Network
from ozaki.api.scalars import as_number
from ozaki.api.subscripts import from_interleaved, parse, spelled_out
from ozaki.arrays import door, numpy_arrays
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import precision
from ozaki.core.layout import EMULATED, Device, DType, Layout, Sizes
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine.problem import Scalars

# The same contraction by an array library itself, given that library and the operands.
_Unemulated: TypeAlias = Callable[..., Any]
_Axes: TypeAlias = tuple[int, ...]


class _Keywords(NamedTuple):
    """NumPy's, for `einsum`."""

    dtype: DType | None = None
    order: str | None = None
    casting: Any = "safe"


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
    settings = resolve(options)
    alpha, beta = as_number("alpha", alpha), as_number("beta", beta)
    if beta != 0 and out is None:
        raise ValueError("beta scales out, so a beta other than 0 needs an out")
    if order not in (None, "C", "F", "A", "K"):
        raise ValueError(f'order must be "C", "F", "A" or "K", not {order!r}')
    given: Sequence[Any] = operands
    if not isinstance(subscripts, str):
        subscripts, given = from_interleaved((subscripts, *operands))
    planned = cached(_einsum_network, subscripts, tuple(map(_shape, given)), network.hashable(optimize))

    def by_library(library: ModuleType, *operands: Any) -> Any:
        ordering = {"optimize": bool(optimize)} if library is np and len(operands) > 2 else {}
        text = (
            spelled_out(planned.labels, planned.output)
            if "->" in subscripts and "." in subscripts
            else subscripts
        )
        return door.unpatched(library, "einsum")(text, *operands, **ordering)

    keywords = _Keywords(None if dtype is None else np.dtype(dtype), order, casting)
    return _contract(planned, given, out, alpha, beta, settings, by_library, keywords)


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Unpack[Options]) -> Any:
    """The sum of products over `axes`, as `numpy.tensordot`: a count, or the axes of `a` and those of `b`."""
    settings = resolve(options)
    try:
        count = operator.index(axes)
    except TypeError:
        if not hasattr(axes, "__len__") or len(axes) != 2:
            raise ValueError(f"axes must be a count or a pair of lists of axes, not {axes!r}") from None
        of_a, of_b = (tuple(map(operator.index, x if np.iterable(x) else [x])) for x in axes)
    else:
        if count < 0:
            raise ValueError(f"axes must not be a negative count, but is {count}")
        of_a, of_b = tuple(range(-count, 0)), tuple(range(count))
    result = _tensordot(a, b, of_a, of_b, None, settings)
    return np.asarray(result) if isinstance(result, np.generic) else result


def dot(a: Any, b: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """The sum of products over the last axis of `a` and the last but one of `b`, as `numpy.dot`."""
    settings = resolve(options)
    if isinstance(out, np.ndarray) or (hasattr(out, "dtype") and door.are_plain(out)):
        dtype = np.promote_types(door.describe(a).layout.dtype, door.describe(b).layout.dtype)
        if out.dtype != dtype:
            raise ValueError(f"out must have the result's type, {dtype}, not {out.dtype}")
    if not (plain := door.are_plain(a, b)) and door.own_library(settings, out, a, b) is np:
        return np.dot(a, b)
    of_a, of_b = ((-1,), (max(len(_shape(b)) - 2, 0),)) if _shape(a) and _shape(b) else ((), ())
    result = _tensordot(a, b, of_a, of_b, out, settings)
    return result if plain or out is not None else numpy_arrays.like_subclass(result, a, b)


def transpose(a: Any, axes: Sequence[int] | None = None, **options: Unpack[Options]) -> Any:
    """A view of `a` with its axes permuted, as `numpy.transpose`. An opt_einsum backend needs one."""
    resolve(options)
    axes = tuple(reversed(range(len(_shape(a))))) if axes is None else tuple(axes)
    if door.is_tensor(a):
        return a.permute(axes)
    keeps_more = isinstance(a, np.ndarray) or numpy_arrays.has_own_arithmetic(a) or numpy_arrays.is_sparse(a)
    return np.transpose(a if keeps_more or door.library_of(a).namespace else door.describe(a).value, axes)


def _shape(value: Any) -> Sizes:
    return tuple(value.shape) if hasattr(value, "shape") else door.describe(value).layout.shape


def _einsum_network(subscripts: str, shapes: tuple[Sizes, ...], optimize: Any) -> Network:
    return network.plan(*parse(subscripts, shapes), shapes, optimize)


def _tensordot_network(a: Sizes, b: Sizes, of_a: _Axes, of_b: _Axes) -> tuple[Network, tuple[_Axes, _Axes]]:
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
    return network.plan((left, right), output, (a, b), False), (of_a, of_b)


def _tensordot(a: Any, b: Any, of_a: _Axes, of_b: _Axes, out: Any, settings: Settings) -> Any:
    planned, axes = cached(_tensordot_network, _shape(a), _shape(b), of_a, of_b)

    def by_library(library: ModuleType, a: Any, b: Any) -> Any:
        return door.unpatched(library, "tensordot")(a, b, axes)

    return _contract(planned, [a, b], out, 1, 0, settings, by_library, _Keywords())


def _contract(
    planned: Network,
    values: Sequence[Any],
    out: Any,
    alpha: complex,
    beta: complex,
    settings: Settings,
    by_library: _Unemulated,
    keywords: _Keywords,
) -> Any:
    out = door.as_output(out)
    if not door.are_plain(*values, out):
        if keywords.dtype is None and (library := door.own_library(settings, out, *values)):
            result = unemulated.scaled_sum(by_library(library, *values), alpha, beta, out)
            return result if out is None else door.assign(out, result)
        numpy_arrays.check_labels(values, planned.labels)
    operands, target = list(map(door.describe, values)), None if out is None else door.describe(out)
    with Call(*operands, target) as call:
        layouts, scalars = tuple([each.layout for each in operands]), Scalars.of(alpha, beta, settings)
        scaling = (
            complex
            if alpha.imag or beta.imag
            else type(alpha * beta)
            if scalars.scaled or beta not in (0, 1)
            else None
        )
        arguments = (
            layouts,
            target and target.layout,
            scalars,
            scaling,
            keywords,
            call.device,
            call.library.row_major,
        )
        posed = cached(_pose, planned, *arguments, settings.without_address())
        if settings.accuracy == "exact" and posed.dtype.kind in "fcO":
            exact.check_operands(call, operands * (posed.emulated or posed.dtype.kind == "O"))
            if posed.emulated and not scalars.fused:
                exact.check_scalars(posed.rounding, alpha=alpha, beta=beta)
        if posed.emulated:
            result = target or call.library.empty(posed.result, posed.order)
            Contraction(call, settings, posed.dtype, posed.rounding).run(
                planned, operands, result, alpha, beta
            )
        else:
            with call.site.operations():
                array = _unemulated(call, planned, operands, target, alpha, beta, settings, by_library, posed)
                if target:
                    call.site.assign(call.view(target), array)
                else:
                    result = call.adopt(
                        array if keywords.order is None else call.site.xp.asarray(array, order=posed.order),
                        posed.order,
                    )
    if target:
        target.library.note_write(out)
        return out
    return call.deliver(result)


class _Posed(NamedTuple):
    dtype: DType  # of the arithmetic
    rounding: DType
    emulated: bool
    casts: bool  # whether the array library must be given operands of `dtype`
    result: Layout
    order: str


def _pose(
    planned: Network,
    layouts: tuple[Layout, ...],
    out: Layout | None,
    scalars: Scalars,
    scaling: type | None,
    keywords: _Keywords,
    device: Device,
    row_major: bool,
    settings: Settings,
) -> _Posed:
    """`scaling` is the Python type of alpha and beta, unless they are 0 or 1."""
    shape, casting = planned.shape_of(planned.output), keywords.casting
    dtype = own = np.result_type(*[layout.dtype for layout in layouts])
    if keywords.dtype is not None:
        dtype = keywords.dtype
        if unsafe := [each.dtype for each in layouts if not np.can_cast(each.dtype, dtype, casting)]:
            raise TypeError(f"cannot cast a {unsafe[0]} operand to dtype={dtype} under casting={casting!r}")
    if dtype in EMULATED and scaling is complex:
        dtype = np.promote_types(dtype, np.complex64)
    if out:
        door.check_output(out, device)
        if out.shape != shape:
            raise door.wrong_output_shape(out.shape, shape)
        scaled = np.result_type(dtype, scaling(2)) if scaling else dtype
        if not np.can_cast(scaled, out.dtype, casting):
            raise TypeError(
                f"cannot {'safely ' * (casting == 'safe')}cast the {scaled} result to out's {out.dtype}"
            )
        if keywords.dtype is None:
            dtype = np.promote_types(dtype, out.dtype)  # as in NumPy, a wider out widens the arithmetic
    rounding = exact.rounding_type(dtype, out and out.dtype, settings)
    if settings.accuracy == "exact" and dtype.kind in "fc" and own.kind in (dtype.kind, "f"):
        dtype = np.promote_types(dtype, own)  # a narrower `dtype` must not round the operands
    # One operand is left to its library, unless that would round where the accuracy forbids it.
    rounds = scalars.adds or scalars.scaled or len(set(planned.terms[0]) - {None}) > len(planned.output)
    emulated = EMULATED.issuperset((dtype, rounding)) and bool(
        planned.steps or not scalars.multiplies or (rounds and settings.exceeds(precision(dtype)))
    )
    fortran = keywords.order == "F" or (
        keywords.order in ("A", "K") and all(each.is_packed("F") for each in layouts)
    )
    order = "F" if fortran and not row_major else "C"
    return _Posed(
        dtype,
        rounding,
        emulated,
        bool(out) or dtype != own or rounding != own,
        Layout.packed(shape, rounding, device, order),
        order,
    )


def _unemulated(
    call: Call,
    planned: Network,
    operands: Sequence[Operand],
    out: Operand | None,
    alpha: complex,
    beta: complex,
    settings: Settings,
    by_library: _Unemulated,
    posed: _Posed,
) -> Any:
    arrays = [call.array(each) for each in (*operands, *[out] * (beta != 0)) if each]

    def evaluate(library: ModuleType, *arrays: Any) -> Any:
        return unemulated.scaled_sum(by_library(library, *arrays[: len(operands)]), alpha, beta, arrays[-1])

    if exact.needs_rationals(posed.dtype, settings) or exact.needs_rationals(posed.rounding, settings):
        terms = sum(map(math.prod, planned.products())) or arrays[0].size
        result = exact.by_rationals(
            call, lambda *arrays: evaluate(np, *arrays), arrays, posed.rounding, terms
        )
    else:
        result = evaluate(
            call.site.xp,
            *(array.astype(posed.dtype, copy=False) if posed.casts else array for array in arrays),
        )
    if report.wanted():
        for sizes in planned.products():
            report.publish(unemulated.report_of(sizes, posed.dtype, call.device, settings))
    return call.site.xp.asarray(result, None if out or posed.rounding == posed.dtype else posed.rounding)
