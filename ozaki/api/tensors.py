"""`einsum`, `tensordot`, `dot` and `transpose`, as NumPy has them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, Unpack

import numpy as np

from ozaki import report
from ozaki.api import arrays, contraction, foreign, network
from ozaki.api.arrays import EMULATED, Shape
from ozaki.api.network import Network
from ozaki.api.subscripts import from_interleaved, parse
from ozaki.operand import Array
from ozaki.settings import Options, Settings, resolve

# The same contraction by an array library itself, given that library and the operands.
_Unemulated: TypeAlias = Callable[..., Any]
_Axes: TypeAlias = tuple[int, ...]


def einsum(
    subscripts: Any,
    *operands: Any,
    out: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    optimize: Any = True,
    **options: Unpack[Options],
) -> Any:
    """`alpha·numpy.einsum(subscripts, *operands) + beta·out`, written to `out` if that is given.

    Operands and `out` may be any strided views. Three or more operands are contracted in pairs, in the
    order that opt_einsum finds under `optimize`; the accuracy is promised for each pairwise product.
    """
    settings = resolve(options)
    alpha, beta = arrays.as_number("alpha", alpha), arrays.as_number("beta", beta)
    if beta != 0 and out is None:
        raise ValueError("beta scales out, so a beta other than 0 needs an out")
    given: Sequence[Any] = operands
    if not isinstance(subscripts, str):
        subscripts, given = from_interleaved((subscripts, *operands))
    given = list(map(_admitted, given))
    shapes = tuple([tuple(operand.shape) for operand in given])
    planned = _einsum_network(subscripts, shapes, network.hashable(optimize))

    def unemulated(library: ModuleType, *operands: Any) -> Any:
        ordering = {"optimize": bool(optimize)} if library is np and len(operands) > 2 else {}
        return arrays.unpatched(library, "einsum")(subscripts, *operands, **ordering)

    result = _contract(planned, given, out, alpha, beta, settings, unemulated)
    return arrays.scalar_if_0d(result) if out is None else out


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
    return _tensordot(_admitted(a), _admitted(b), of_a, of_b, None, settings)


def dot(a: Any, b: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """The sum of products over the last axis of `a` and the last but one of `b`, as `numpy.dot`."""
    settings = resolve(options)
    a, b = _admitted(a), _admitted(b)
    if hasattr(out, "dtype") and not foreign.among(a, b, out):
        dtype = np.promote_types(a.dtype, b.dtype)
        if out.dtype != dtype:
            raise ValueError(f"out must have the result's type, {dtype}, not {out.dtype}")
    of_a, of_b = ((-1,), (max(b.ndim - 2, 0),)) if a.ndim and b.ndim else ((), ())
    result = _tensordot(a, b, of_a, of_b, out, settings)
    return arrays.scalar_if_0d(result) if out is None else out


def transpose(a: Any, axes: Sequence[int] | None = None, **options: Unpack[Options]) -> Any:
    """A view of `a` with its axes permuted, as `numpy.transpose`. An opt_einsum backend needs one."""
    resolve(options)
    a = _admitted(a)
    axes = tuple(reversed(range(a.ndim))) if axes is None else tuple(axes)
    return a.permute(axes) if foreign.is_tensor(a) else a.transpose(axes)


def _admitted(operand: Any) -> Any:
    return operand if foreign.among(operand) else arrays.as_array(operand)


@functools.lru_cache(maxsize=1024)
def _einsum_network(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> Network:
    return network.plan(*parse(subscripts, shapes), shapes, optimize)


@functools.lru_cache(maxsize=1024)
def _tensordot_network(a: Shape, b: Shape, of_a: _Axes, of_b: _Axes) -> tuple[Network, tuple[_Axes, _Axes]]:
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
    planned, axes = _tensordot_network(tuple(a.shape), tuple(b.shape), of_a, of_b)

    def unemulated(library: ModuleType, a: Any, b: Any) -> Any:
        return arrays.unpatched(library, "tensordot")(a, b, axes)

    return _contract(planned, [a, b], out, 1, 0, settings, unemulated)


def _contract(
    planned: Network,
    operands: Sequence[Any],
    out: Any,
    alpha: complex,
    beta: complex,
    settings: Settings,
    unemulated: _Unemulated,
) -> Any:
    if not foreign.among(*operands, out):
        with arrays.using(arrays.gpu_of(*operands, out)):
            return _contract_arrays(planned, operands, out, alpha, beta, settings, unemulated)

    foreign.check_output(out)
    if library := foreign.unemulated_library(*operands):
        result = contraction.scaled_sum(unemulated(library, *operands), alpha, beta, out)
        return result if out is None else foreign.assign(out, result)

    def lent(*values: Array) -> Array:
        return _contract_arrays(planned, values[:-1], values[-1], alpha, beta, settings, unemulated)

    return foreign.call(lent, operands, out)


def _contract_arrays(
    planned: Network,
    operands: Sequence[Array],
    out: Any,
    alpha: complex,
    beta: complex,
    settings: Settings,
    unemulated: _Unemulated,
) -> Any:
    gpu = arrays.gpu_of(*operands, out)
    shape = planned.shape_of(planned.output)
    dtype = np.result_type(*[operand.dtype for operand in operands])
    if dtype in EMULATED and (alpha.imag or beta.imag):
        dtype = np.promote_types(dtype, np.complex64)
    target = None
    if out is not None:
        target = arrays.as_output(out, gpu)
        if target.shape != shape:
            raise arrays.wrong_output_shape(target.shape, shape)
        scaled = np.result_type(dtype, *(x for x in (alpha, beta) if x not in (0, 1)))
        if not np.can_cast(scaled, target.dtype):
            raise TypeError(f"cannot safely cast the {scaled} result to out's {target.dtype}")
        dtype = np.promote_types(dtype, target.dtype)  # as in NumPy, a wider out widens the arithmetic

    if dtype in EMULATED and (
        planned.steps or alpha == 0 or _must_round_once(planned, dtype, beta, settings)
    ):
        if arrays.can_receive(target, shape, dtype):
            result = target
        else:
            result = target.astype(dtype) if target is not None and beta else arrays.empty(shape, dtype, gpu)
        contraction.contract(planned, operands, result, alpha, beta, settings)
    else:
        operands = [arrays.moved(operand, gpu) for operand in operands]
        if target is not None:
            operands = [arrays.cast(operand, dtype) for operand in operands]
        result = contraction.scaled_sum(unemulated(arrays.library(gpu), *operands), alpha, beta, target)
        if report.wanted():
            for batch, m, n, k in planned.products():
                report.publish(arrays.unemulated_report((m, n, k), batch, dtype, gpu, settings))

    if target is None:
        return result
    if result is not target:
        target[...] = result
    return out


def _must_round_once(planned: Network, dtype: arrays.DType, beta: complex, settings: Settings) -> bool:
    """Whether a contraction of one operand adds anything up, at an accuracy that its library cannot give."""
    adds = beta != 0 or len(planned.operands[0].labels) > len(planned.output)
    return adds and contraction.beyond_native(settings, dtype)
