"""`matmul`, `grouped_matmul` and `explain`: NumPy's rules for `@`, turned into problems."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack

import numpy as np

from ozaki import report
from ozaki.api import exact, unemulated
from ozaki.api.prepared import Prepared, Side, as_stack
from ozaki.arrays import door, numpy_arrays
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import Activation, Epilogue, Factor, Target
from ozaki.core.layout import EMULATED, Device, DType, Layout, Sizes, broadcast
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Stack
from ozaki.engine import group, product
from ozaki.engine.prepared import Encoded
from ozaki.engine.problem import Problem
from ozaki.report import Report


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    bias: Any = None,
    activation: Activation | None = None,
    **options: Unpack[Options],
) -> Any:
    """`activation(a @ b + bias)`, with the broadcasting, vectors and type promotion of `numpy.matmul`.

    `bias` broadcasts to the product's shape. `activation` is "relu" or "gelu" (the erf form).
    Either operand may come from `prepare`. PyTorch gradients flow through, under this call's options.
    """
    settings = resolve(options)
    if activation is not None and activation not in ("relu", "gelu"):
        raise ValueError(f'activation must be None, "relu" or "gelu", not {activation!r}')
    return _matmul(a, b, out if out is None else door.as_output(out), bias, activation, settings)


def explain(a: Any, b: Any, **options: Unpack[Options]) -> Report:
    """The `Report` that `matmul(a, b)` would give. It measures the operands but does not multiply them."""
    settings = resolve(options)
    _check_labels(a, b, None)
    left, right = _operand(_detached(a), "left"), _operand(_detached(b), "right")
    with Call(left, right) as call:
        posed = _posed(call, left, right, None, None, None, settings)
        if posed.problem is None:
            return posed.unemulated_report(settings)
        addresses = _addresses(left, right, 0)
        made = product.multiply(posed.problem, call.site, addresses, settings.workspace, dry=True)
    assert made
    return made


def grouped_matmul(lefts: Iterable[Any], rights: Iterable[Any], **options: Unpack[Options]) -> list[Any]:
    """`[a @ b for a, b in zip(lefts, rights)]` in few launches. The shapes and types may all differ."""
    settings = resolve(options)
    lefts, rights = list(lefts), list(rights)
    if len(lefts) != len(rights):
        raise ValueError(f"there are {len(lefts)} left operands but {len(rights)} right ones")
    groups: dict[object, list[tuple[int, Operand, Operand]]] = {}
    for index, (a, b) in enumerate(zip(lefts, rights, strict=True)):
        try:
            cached(_dimensions, tuple(np.shape(a)), tuple(np.shape(b)))
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
        if _may_be_grouped(a, b, settings):
            left, right = door.describe(a), door.describe(b)
            if left.home is not None and np.promote_types(left.layout.dtype, right.layout.dtype) in EMULATED:
                groups.setdefault((left.library, left.home, right.library, right.home), []).append(
                    (index, left, right)
                )

    results = {}
    for pairs in groups.values():
        with Call(*pairs[0][1:]) as call:
            posed = [_posed(call, left, right, None, None, None, settings) for _, left, right in pairs]
            outs = [call.library.empty(each.result, "C") for each in posed]
            members = zip(posed, pairs, outs, strict=True)
            problems = [(each.problem, _addresses(*pair[1:], out.address)) for each, pair, out in members]
            group.multiply(problems, call.site, settings.workspace)  # type: ignore[arg-type]
        results.update(
            (index, call.library.deliver(out)) for (index, _, _), out in zip(pairs, outs, strict=True)
        )
    return [
        results[index] if index in results else _matmul(a, b, None, None, None, settings)
        for index, (a, b) in enumerate(zip(lefts, rights, strict=True))
    ]


def _may_be_grouped(a: Any, b: Any, settings: Settings) -> bool:
    if any(
        door.library_of(x) is numpy_arrays.NUMPY or np.ndim(x) != 2 or door.tracks_gradient(x) for x in (a, b)
    ):
        return False
    return door.own_library(settings, None, a, b) is None


def _matmul(a: Any, b: Any, out: Any, bias: Any, activation: Activation | None, settings: Settings) -> Any:
    if door.are_plain(a, b, out, bias):
        return _multiply(door.describe(a), door.describe(b), out, bias, activation, settings)

    a, b = _admitted(a, "left"), _admitted(b, "right")
    library = door.own_library(settings, out, a, b) or (
        bias is not None and _library_for_bias(bias, out, settings)
    )
    if library or (out is None and any(map(door.tracks_gradient, (a, b, bias)))):
        _check_bias(cached(_dimensions, tuple(np.shape(a)), tuple(np.shape(b))).shape, tuple(np.shape(bias)))
        if not library:
            return _differentiable(a, b, bias, activation, settings)
        result = unemulated.epilogue(library, library.matmul(_values(a), _values(b)), bias, activation)
        return result if out is None else door.assign(out, result)
    _check_labels(a, b, bias)
    result = _multiply(_operand(a, "left"), _operand(b, "right"), out, bias, activation, settings)
    return result if out is not None else numpy_arrays.like_subclass(result, a, b, bias)


def _library_for_bias(bias: Any, out: Any, settings: Settings) -> Any:
    """NumPy, if the bias has arithmetic of its own. Its type alone is no reason to leave the product."""
    return door.own_library(settings, out, bias) is np and np


def _admitted(operand: Any, side: Side) -> Any:
    """The operand; or for a `Prepared` of a type that is not emulated, its values."""
    if not isinstance(operand, Prepared):
        return operand
    if operand.side != side:
        raise ValueError(f"the {side} operand was prepared for the {operand.side} side")
    return operand if operand._operand else operand._snapshot()


def _operand(value: Any, side: Side) -> Operand:
    value = _admitted(value, side)
    return (isinstance(value, Prepared) and value._operand) or door.describe(value)


def _values(operand: Any) -> Any:
    return operand._snapshot() if isinstance(operand, Prepared) else operand


def _detached(value: Any) -> Any:
    return value.detach() if door.is_tensor(value) else value


def _check_labels(a: Any, b: Any, bias: Any) -> None:
    left, right, added = (getattr(x, "ndim", 2) for x in (a, b, bias))
    result = "i" * (left > 1) + "j" * (right > 1)
    numpy_arrays.check_labels((a, b, bias), ("ik"[-left:], "kj", result[-added:]), strict=True)


def _differentiable(a: Any, b: Any, bias: Any, activation: Activation | None, settings: Settings) -> Any:
    from ozaki.api import autograd

    def multiply(x: Any, y: Any) -> Any:
        return _matmul(x, y, None, None, None, settings)

    # The epilogue is left to PyTorch, whose backward pass needs the values before the activation.
    result = autograd.product(a, b, multiply)
    if bias is not None and not _is_python_number(bias):
        bias = autograd.as_tensor(bias)
        if bias.is_cuda:
            result = result.to(bias.device)
        bias = bias.to(result.device)
    return unemulated.epilogue(autograd.torch, result, bias, activation)


def _multiply(
    left: Operand, right: Operand, out: Any, bias: Any, activation: Activation | None, settings: Settings
) -> Any:
    target = None if out is None else door.describe(out)
    if bias is not None:
        weak = _is_python_number(bias)
        bias = door.describe(
            np.asarray(bias, np.result_type(left.layout.dtype, right.layout.dtype, bias)) if weak else bias
        )
    with Call(left, right, target, bias) as call:
        posed = _posed(call, left, right, target, bias, activation, settings)
        if posed.problem:
            result = target if target and posed.result is None else call.library.empty(posed.result, "C")
            addresses = _addresses(left, right, result.address)
            if bias:
                addresses["bias"] = bias.address
            product.multiply(posed.problem, call.site, addresses, settings.workspace)
        else:
            result = _unemulated(call, left, right, bias, activation, posed, settings)
        if target and result is not target:
            _check_cast(result.layout.dtype, target.layout)  # gelu turns integers into floats
            with call.site.operations():
                call.site.assign(call.view(target), call.view(result))
    if target:
        target.library.note_write(out)
        return out
    return call.deliver(result)


def _addresses(left: Operand, right: Operand, out: int) -> dict[str, int]:
    addresses = {"a": left.address, "b": right.address, "out": out}
    if left.parts or right.parts:
        addresses.update(
            (f"{name} {part}", at) for name, side in (("a", left), ("b", right)) for part, at in side.parts
        )
    return addresses


def _unemulated(
    call: Call,
    left: Operand,
    right: Operand,
    bias: Operand | None,
    activation: Activation | None,
    posed: _Posed,
    settings: Settings,
) -> Operand:
    xp, dimensions = call.site.xp, posed.dimensions
    with call.site.operations():
        arrays = call.array(left), call.array(right)
        if exact.needs_rationals(posed.rounding, settings) or exact.needs_rationals(
            posed.product_type, settings
        ):
            terms = math.prod(dimensions.shape) * dimensions.k
            values = exact.by_rationals(call, np.matmul, arrays, posed.rounding, terms)
        else:
            values = door.unpatched(xp, "matmul")(*arrays)
        result = call.adopt(
            xp.asarray(unemulated.epilogue(xp, values, bias and call.array(bias), activation))
        )
    if report.wanted():
        report.publish(posed.unemulated_report(settings))
    return result


class _Dimensions(NamedTuple):
    """The result's axes. A vector operand leaves `rows` or `columns` empty."""

    batch: Sizes
    rows: Sizes
    columns: Sizes
    k: int

    @property
    def shape(self) -> Sizes:
        return self.batch + self.rows + self.columns


def _dimensions(a: Sizes, b: Sizes) -> _Dimensions:
    mismatch = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{mismatch}: matmul takes no scalars")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        raise ValueError(f"{mismatch}: the inner sizes {a[-1]} and {k} differ")
    if (batch := broadcast(a[:-2], b[:-2])) is None:
        raise ValueError(f"{mismatch}: their leading axes do not broadcast")
    return _Dimensions(batch, a[-2:-1], b[-1:] if len(b) > 1 else (), k)


class _Posed(NamedTuple):
    problem: Problem | None  # None if the types are not emulated
    result: Any  # the layout of a new result; None if the problem writes to `out`
    dimensions: _Dimensions
    product_type: DType
    rounding: DType
    device: Device

    def unemulated_report(self, settings: Settings) -> Report:
        batch, rows, columns, k = self.dimensions
        sizes = math.prod(batch), math.prod(rows), math.prod(columns), k
        return unemulated.report_of(sizes, self.product_type, self.device, settings)


def _posed(
    call: Call,
    left: Operand,
    right: Operand,
    out: Operand | None,
    bias: Operand | None,
    activation: Activation | None,
    settings: Settings,
) -> _Posed:
    layouts = left.layout, right.layout, out and out.layout, bias and bias.layout
    posed = cached(
        _pose, *layouts, left.encoded, right.encoded, activation, call.device, settings.without_address()
    )
    if settings.accuracy == "exact" and (posed.problem or posed.product_type.kind == "O"):
        exact.check_operands(call, (left, right))
    return posed


def _pose(
    a: Layout,
    b: Layout,
    out: Layout | None,
    bias: Layout | None,
    encoded_a: Encoded | None,
    encoded_b: Encoded | None,
    activation: Activation | None,
    device: Device,
    settings: Settings,
) -> _Posed:
    dimensions = _dimensions(a.shape, b.shape)
    shape, matrix = dimensions.shape, dimensions.rows + dimensions.columns
    dtype = product_type = np.promote_types(a.dtype, b.dtype)
    if out:
        door.check_output(out, device)
        # As in NumPy, `out` may broadcast the batch further.
        if (
            out.shape[max(len(out.shape) - len(matrix), 0) :] != matrix
            or broadcast(shape, out.shape) != out.shape
        ):
            raise door.wrong_output_shape(out.shape, shape)
    if bias:
        _check_bias(shape, bias.shape)
        dtype = np.promote_types(dtype, bias.dtype)
    if activation is not None and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    if out:
        _check_cast(dtype, out)
    rounding = exact.rounding_type(dtype, None if bias or not out else out.dtype, settings)
    if not EMULATED.issuperset((product_type, dtype, rounding)):
        return _Posed(None, None, dimensions, product_type, rounding, device)

    result = None if out and out.dtype.kind in "fc" else Layout.packed(shape, rounding, device)
    written = result or out
    assert written
    split = len(written.shape) - len(matrix)
    batch = tuple(size != 1 for size in written.shape[:split])

    def like_result(name: str, layout: Layout, sizes: Sizes) -> Stack:
        own = ((1, 0),) * (len(written.shape) - len(layout.shape)) + layout.axes
        sizes = (1,) * (len(own) - len(sizes)) + sizes
        axes = tuple(
            (size, stride * (extent == size)) for size, (extent, stride) in zip(sizes, own, strict=True)
        )
        leading = tuple(axis for axis, kept in zip(axes, batch, strict=False) if kept)
        middle = split + len(dimensions.rows)
        return Stack.of(name, layout, leading, axes[split:middle], axes[middle:])

    left, right = as_stack("a", a, "left", batch), as_stack("b", b, "right", batch)
    target = Target(
        like_result("out", written, written.shape),
        None,
        bias and like_result("bias", bias, shape),
        Epilogue(activation=activation),
    )
    factors = (
        encoded.factor(stack) if encoded else Factor(stack)
        for encoded, stack in ((encoded_a, left), (encoded_b, right))
    )
    problem = Problem(next(factors), next(factors), target, rounding, settings, factor_type=dtype)
    return _Posed(problem, result, dimensions, product_type, rounding, device)


def _is_python_number(value: object) -> bool:
    """Such a bias takes the product's type instead of widening it."""
    return type(value) in (bool, int, float, complex)


def _check_bias(shape: Sizes, bias: Sizes) -> None:
    if broadcast(bias, shape) != shape:
        raise ValueError(f"a bias of shape {bias} does not broadcast to the product's {shape}")


def _check_cast(dtype: DType, out: Layout) -> None:
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the {dtype} result to out's {out.dtype}")
