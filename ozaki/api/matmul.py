"""`matmul`, `grouped_matmul` and `explain`: NumPy's rules for `@`, turned into stacks."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple, Unpack

import numpy as np

from ozaki import grouped, product, report, shortcuts
from ozaki.api import arrays, foreign
from ozaki.api.arrays import EMULATED, DType, Gpu, Shape
from ozaki.api.prepared import Prepared, Side, as_stack
from ozaki.operand import PLAIN, Activation, Array, Epilogue, Stack, on_gpu
from ozaki.report import Report
from ozaki.settings import Options, Settings, resolve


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
    plain = out is None and bias is None and activation is None
    result = shortcuts.repeat_matmul(a, b, settings) if plain else None
    return _matmul(a, b, out, bias, activation, settings) if result is None else result


def explain(a: Any, b: Any, **options: Unpack[Options]) -> Report:
    """The `Report` that `matmul(a, b)` would give. It measures the operands but does not multiply them."""
    settings = resolve(options)
    a, b = _admitted(a, "left"), _admitted(b, "right")
    reports = []

    def measure(like_a: Array, like_b: Array, _: None) -> list[Array]:
        left, right = _operand(a, like_a), _operand(b, like_b)
        layout = _layout(left.shape, right.shape)
        dtype = np.promote_types(left.dtype, right.dtype)
        gpu = arrays.gpu_of(like_a, like_b)
        if dtype in EMULATED:
            reports.append(product.explain(*_stacks(left, right, layout, dtype, gpu), dtype, settings))
        else:
            reports.append(layout.unemulated_report(dtype, gpu, settings))
        return []

    foreign.call(measure, [x.detach() if foreign.is_tensor(x) else x for x in (_like(a), _like(b))])
    return reports[0]


def grouped_matmul(lefts: Iterable[Any], rights: Iterable[Any], **options: Unpack[Options]) -> list[Any]:
    """`[a @ b for a, b in zip(lefts, rights)]` in few launches. The shapes and types may all differ."""
    settings = resolve(options)
    lefts, rights = list(lefts), list(rights)
    if len(lefts) != len(rights):
        raise ValueError(f"there are {len(lefts)} left operands but {len(rights)} right ones")
    pairs = [(_admitted(a, "left"), _admitted(b, "right")) for a, b in zip(lefts, rights, strict=True)]
    groups: dict[object, list[int]] = {}
    for index, (a, b) in enumerate(pairs):
        try:
            _layout(tuple(a.shape), tuple(b.shape))
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
        groups.setdefault(_group_of(a, b), []).append(index)

    results = {index: _matmul(*pairs[index], None, None, None, settings) for index in groups.pop(None, [])}
    for indices in groups.values():
        operands = [operand for index in indices for operand in pairs[index]]
        products = foreign.call(functools.partial(_multiply_pairs, settings), operands)
        results.update(zip(indices, products, strict=True))
    return [results[index] for index in range(len(pairs))]


def _group_of(a: Any, b: Any) -> object:
    """A key shared by the pairs that can be launched together, or None for a pair that goes alone."""
    if any(isinstance(x, Prepared) or x.ndim != 2 or foreign.tracks_gradient(x) for x in (a, b)):
        return None
    if foreign.among(a, b):
        emulated = foreign.unemulated_library(a, b) is None and type(a) is type(b)
    else:
        emulated = np.promote_types(a.dtype, b.dtype) in EMULATED
    return (type(a), foreign.gpu_index(a), type(b), foreign.gpu_index(b)) if emulated else None


def _multiply_pairs(settings: Settings, *operands: Array) -> list[Array]:
    lefts, rights, outs = [], [], []
    for a, b in zip(operands[:-1:2], operands[1::2], strict=True):  # the last is `foreign.call`'s out
        dtype, gpu = np.promote_types(a.dtype, b.dtype), arrays.gpu_of(a, b)
        a, b = arrays.as_factors(a, b, dtype, gpu)
        lefts.append(Stack(a))
        rights.append(Stack(b.T))
        outs.append(Stack(arrays.empty((a.shape[0], b.shape[1]), dtype, gpu)))
    grouped.multiply_group(lefts, rights, outs, settings)
    return [out.array for out in outs]


class _Layout(NamedTuple):
    """The result's axes. A vector operand leaves `rows` or `columns` empty."""

    batch: Shape
    rows: Shape
    columns: Shape
    k: int

    @property
    def shape(self) -> Shape:
        return self.batch + self.rows + self.columns

    def fills(self, shape: Shape) -> bool:
        """Whether an `out` of `shape` will do: as in NumPy, it may broadcast the batch further."""
        split = max(len(shape) - len(self.rows + self.columns), 0)
        return shape[split:] == self.rows + self.columns and _broadcasts(self.batch, shape[:split])

    def unemulated_report(self, dtype: DType, gpu: Gpu, settings: Settings) -> Report:
        sizes = math.prod(self.rows), math.prod(self.columns), self.k
        return arrays.unemulated_report(sizes, math.prod(self.batch), dtype, gpu, settings)


@functools.lru_cache(maxsize=1024)
def _layout(a: Shape, b: Shape) -> _Layout:
    mismatch = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{mismatch}: matmul takes no scalars")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        raise ValueError(f"{mismatch}: the inner sizes {a[-1]} and {k} differ")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{mismatch}: their leading axes do not broadcast") from None
    return _Layout(batch, a[-2:-1], b[-1:] if len(b) > 1 else (), k)


def _broadcasts(shape: Shape, target: Shape) -> bool:
    aligned = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


def _admitted(operand: Any, side: Side) -> Any:
    """An array of any library, or a `Prepared` that holds an encoding for this side."""
    if type(operand) is np.ndarray or on_gpu(operand):
        return operand
    if not isinstance(operand, Prepared):
        return operand if foreign.among(operand) else arrays.as_array(operand)
    if operand.side != side:
        raise ValueError(f"the {side} operand was prepared for the {operand.side} side")
    return operand._snapshot() if operand._stack is None else operand


def _like(operand: Any) -> Any:
    """The array whose library and device the result follows."""
    return operand._specimen if isinstance(operand, Prepared) else operand


def _operand(operand: Any, lent: Array) -> Any:
    return operand if isinstance(operand, Prepared) else lent


def _values(operand: Any) -> Any:
    return operand._snapshot() if isinstance(operand, Prepared) else operand


def _matmul(a: Any, b: Any, out: Any, bias: Any, activation: Activation | None, settings: Settings) -> Any:
    a, b = _admitted(a, "left"), _admitted(b, "right")
    like_a, like_b = _like(a), _like(b)
    if not foreign.among(like_a, like_b, out, bias):
        return _multiply(a, b, out, bias, activation, arrays.gpu_of(like_a, like_b, out, bias), settings)

    foreign.check_output(out)
    _check_bias(_layout(tuple(a.shape), tuple(b.shape)).shape, bias)
    if library := foreign.unemulated_library(like_a, like_b):
        result = _epilogue_in(library, library.matmul(_values(a), _values(b)), bias, activation)
        return result if out is None else foreign.assign(out, result)
    if out is None and any(map(foreign.tracks_gradient, (a, b, bias))):
        return _differentiable(a, b, bias, activation, settings)

    def multiply(like_a: Array, like_b: Array, bias: Any, out: Array) -> Array:
        gpu = arrays.gpu_of(like_a, like_b, out, bias)
        return _multiply(_operand(a, like_a), _operand(b, like_b), out, bias, activation, gpu, settings)

    return foreign.call(multiply, [like_a, like_b, bias], out)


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
    return _epilogue_in(autograd.torch, result, bias, activation)


def _multiply(
    a: Any, b: Any, out: Any, bias: Any, activation: Activation | None, gpu: Gpu, settings: Settings
) -> Any:
    """`matmul` on NumPy arrays, CuPy arrays and prepared operands, with the result on `gpu`."""
    layout = _layout(a.shape, b.shape)
    dtype = product_type = np.promote_types(a.dtype, b.dtype)
    shape = layout.shape
    target = None if out is None else arrays.as_output(out, gpu)
    if target is not None and target.shape != shape and not layout.fills(target.shape):
        raise arrays.wrong_output_shape(target.shape, shape)
    if bias is not None:
        _check_bias(shape, bias)
        if not _is_python_number(bias):
            bias = arrays.moved(arrays.as_array(bias), gpu)
        dtype = np.result_type(dtype, getattr(bias, "dtype", bias))
    if activation is not None and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    if target is not None and target.dtype != dtype:
        _check_cast(dtype, target)

    if product_type not in EMULATED or dtype not in EMULATED:
        result = _unemulated(a, b, bias, activation, gpu)
        if report.wanted():
            report.publish(layout.unemulated_report(product_type, gpu, settings))
    else:
        result = target if arrays.can_receive(target, shape, dtype) else arrays.empty(shape, dtype, gpu)
        split = len(layout.batch), len(layout.rows)
        epilogue = PLAIN if activation is None else Epilogue(activation=activation)
        if bias is not None:
            xp = arrays.library(gpu)
            with arrays.using(gpu):
                bias = xp.broadcast_to(arrays.cast(xp.asarray(bias), dtype), shape)
            epilogue = Epilogue(bias=Stack(bias, *split), activation=activation)
        left, right = _stacks(a, b, layout, dtype, gpu)
        shortcut = product.multiply(left, right, Stack(result, *split), settings, epilogue)
        if shortcut and out is None and _is_view(left, a) and _is_view(right, b):
            shortcuts.remember_matmul(a, b, settings, shortcut)

    if target is None:
        return result if shape else arrays.scalar_if_0d(result)
    if result is not target:
        _check_cast(arrays.as_array(result).dtype, target)  # gelu turns integers into floats
        with arrays.using(gpu):
            target[...] = result
    return out


def _stacks(a: Any, b: Any, layout: _Layout, dtype: DType, gpu: Gpu) -> tuple[Stack, Stack]:
    batch_ndim = len(layout.batch)
    if not isinstance(a, Prepared) and not isinstance(b, Prepared):
        a, b = arrays.as_factors(a, b, dtype, gpu)
        return as_stack(a, "left", batch_ndim), as_stack(b, "right", batch_ndim)

    def completed(stack: Stack, partner: Stack) -> Stack:
        array = arrays.completing(arrays.as_factor(stack.array, dtype), partner.array, dtype, gpu)
        return stack if array is stack.array else stack.holding(array)

    # A conversion would lose an encoding, so it falls on the operand that has none.
    left, right = as_stack(a, "left", batch_ndim), as_stack(b, "right", batch_ndim)
    return (left, completed(right, left)) if isinstance(a, Prepared) else (completed(left, right), right)


def _is_view(stack: Stack, operand: Any) -> bool:
    return on_gpu(operand) and stack.array.data.ptr == operand.data.ptr


def _is_python_number(value: object) -> bool:
    """Such a bias takes the product's type instead of widening it."""
    return type(value) in (bool, int, float, complex)


def _check_bias(shape: Shape, bias: Any) -> None:
    bias_shape = tuple(bias.shape if hasattr(bias, "shape") else np.shape(bias))
    if not _broadcasts(bias_shape, shape):
        raise ValueError(f"a bias of shape {bias_shape} does not broadcast to the product's {shape}")


def _check_cast(dtype: DType, out: Array) -> None:
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast the {dtype} result to out's {out.dtype}")


def _unemulated(a: Any, b: Any, bias: Any, activation: Activation | None, gpu: Gpu) -> Any:
    xp = arrays.library(gpu)
    with arrays.using(gpu):
        a, b = (arrays.moved(arrays.as_array(_values(x)), gpu) for x in (a, b))
        return _epilogue_in(xp, arrays.unpatched(xp, "matmul")(a, b), bias, activation)


def _epilogue_in(library: ModuleType, result: Any, bias: Any, activation: Activation | None) -> Any:
    """activation(result + bias) by the array library itself: NumPy, CuPy, PyTorch or JAX."""
    if bias is not None:
        result = result + bias
    if activation is None:
        return result
    if library.__name__ == "torch":
        if result.is_complex():
            raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
        return getattr(library.nn.functional, activation)(result)
    if activation == "relu":
        return library.maximum(result, library.zeros_like(result))
    special = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}
    erf = importlib.import_module(special[library.__name__]).erf
    scaled = result * math.sqrt(0.5)
    return (0.5 * result * (1 + erf(scaled))).astype(scaled.dtype)
