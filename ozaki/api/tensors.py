"""The public functions `einsum`, `tensordot`, `dot` and `transpose`, which follow NumPy's."""

import operator
from collections.abc import Hashable, Sequence
from itertools import chain
from types import ModuleType
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike

from ozaki.api import call_plan, lowering, network, unemulated
from ozaki.api.arguments import as_number
from ozaki.api.contraction import Casting, Contraction, build_plan
from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.network import Labels
from ozaki.api.subscripts import from_interleaved, parse
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, outputs, own_library, pandas_labels
from ozaki.arrays.adapters import shape_of
from ozaki.arrays.frameworks import transforming_framework
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.arrays.unpatched import unpatched
from ozaki.core.cache import cached
from ozaki.core.layout import Array, DType, Sizes
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine.problem import Scalars

# The `axes` of `tensordot` are a count, or a pair that holds one axis or several for each operand.
TensordotAxes: TypeAlias = int | Sequence[int | Sequence[int]] | Array


@compilable
def einsum(
    subscripts: str | Array,
    *operands: Array,
    out: Array = None,
    alpha: complex = 1,
    beta: complex = 0,
    optimize: object = True,
    dtype: DTypeLike | None = None,
    order: Literal["C", "F", "A", "K"] | None = None,
    casting: Casting = "safe",
    **options: Unpack[Options],
) -> Array:
    """Return `alpha·numpy.einsum(subscripts, *operands) + beta·out`, written to `out` if that is given.

    Operands and `out` may be any strided views. Three or more operands are contracted in pairs, in the
    order that opt_einsum finds under `optimize`; the accuracy is promised for each pairwise product.
    """
    settings = resolve(options)
    alpha = as_number("alpha", alpha)
    beta = as_number("beta", beta)
    out = outputs.as_output(out)
    if out is None and beta != 0:
        raise ValueError("beta scales out, so a beta other than 0 needs an out")
    if order not in (None, "C", "F", "A", "K"):
        raise ValueError(f'order must be "C", "F", "A" or "K", not {order!r}')
    if not isinstance(subscripts, str):
        subscripts, operands = from_interleaved((subscripts, *operands))
    scalar_type = None if alpha in (0, 1) and beta in (0, 1) else type(alpha + beta)
    dtype = None if dtype is None else np.dtype(dtype)
    optimize = network.hashable(optimize)
    shapes = map(shape_of, operands)
    contraction = cached(
        _einsum_contraction, subscripts, optimize, scalar_type, dtype, order, casting, *shapes
    )
    result = _contract(contraction, operands, out, settings, alpha, beta)
    return numpy_arrays.as_numpy_would(result) if out is None else result


@compilable
def tensordot(a: Array, b: Array, axes: TensordotAxes = 2, **options: Unpack[Options]) -> Array:
    """Return the sum of products over `axes`, as `numpy.tensordot` does.

    `axes` is a count, or a pair that holds the axes of `a` and those of `b`.
    """
    settings = resolve(options)
    contraction = cached(tensordot_contraction, shape_of(a), shape_of(b), *paired_axes(axes))
    return _contract(contraction, (a, b), None, settings)


def paired_axes(axes: Any) -> tuple[Sizes, Sizes]:
    """Returns the axes of a and those of b that the `axes` argument of `tensordot` means."""
    try:
        count = operator.index(axes)
    except TypeError:
        if not hasattr(axes, "__len__") or len(axes) != 2:
            raise ValueError(f"axes must be a count or a pair of lists of axes, not {axes!r}") from None
        a_axes, b_axes = (tuple(map(operator.index, x if np.iterable(x) else [x])) for x in axes)
        return a_axes, b_axes
    if count < 0:
        raise ValueError(f"axes must not be a negative count, but is {count}")
    return tuple(range(-count, 0)), tuple(range(count))


@compilable
def dot(a: Array, b: Array, out: Array = None, **options: Unpack[Options]) -> Array:
    """Return the sum of products over the last axis of `a` and the last but one of `b`, like `numpy.dot`."""
    settings = resolve(options)
    a_shape, b_shape = shape_of(a), shape_of(b)
    out = outputs.as_output(out)
    if out is not None and not any(adapters.library_of(x).namespace for x in (a, b, out)):
        dtype = np.promote_types(adapters.dtype_of(a), adapters.dtype_of(b))
        if out.dtype != dtype:
            raise ValueError(f"out must have the result's type, {dtype}, not {out.dtype}")
    if not adapters.are_plain(type(a), type(b)) and own_library.required_by(settings, out, a, b) is np:
        return np.dot(*own_library.operands(a, b))
    a_axes: Sizes = ()  # Nothing is summed if an operand is a scalar.
    b_axes: Sizes = ()
    if a_shape and b_shape:
        a_axes = (-1,)
        b_axes = (max(len(b_shape) - 2, 0),)
    contraction = cached(tensordot_contraction, a_shape, b_shape, a_axes, b_axes)
    result = _contract(contraction, (a, b), out, settings)
    return numpy_arrays.as_numpy_would(result, a, b) if out is None else result


@compilable
def transpose(a: Array, axes: Sequence[int] | None = None, **options: Unpack[Options]) -> Array:
    """Return a view of `a` with its axes permuted, as `numpy.transpose` does.

    It is here because opt_einsum needs it from a backend.
    """
    resolve(options)  # The options have no effect, but bad ones are refused.
    if adapters.is_tensor(a):
        return a.permute(tuple(reversed(range(a.ndim)) if axes is None else axes))
    keeps_its_class = isinstance(a, np.ndarray) or NUMPY.has_own_arithmetic(a) or numpy_arrays.is_sparse(a)
    if not keeps_its_class and not adapters.library_of(a).namespace:
        a = adapters.array_of(a)
    return np.transpose(a, axes)


def _einsum_contraction(
    subscripts: str,
    optimize: Hashable,
    scalar_type: type | None,
    dtype: DType | None,
    order: str | None,
    casting: Casting,
    *shapes: Sizes,
) -> Contraction:
    """Returns the contraction that `einsum` makes of operands with these shapes."""
    labels, output = parse(subscripts, shapes)
    # NumPy and CuPy will not sum over an ellipsis, so they are given letters in its place.
    if "." not in subscripts.split("->")[-1]:
        subscripts = f"{','.join(map(''.join, labels))}->{''.join(output)}".replace(".", "")

    def by_library(xp: ModuleType, *operands: Array) -> Array:
        """Has the array library `xp` do the contraction itself."""
        ordering = {"optimize": bool(optimize)} if xp is np and len(operands) > 2 else {}
        if ordering and any(each.dtype.hasobject for each in operands):
            return _einsum_of_objects(labels, output, operands, bool(optimize))
        return unpatched(xp, "einsum")(subscripts, *operands, **ordering)

    planned = network.plan(labels, output, shapes, optimize)
    return Contraction(planned, by_library, scalar_type, dtype, order, casting)


def _einsum_of_objects(
    labels: Sequence[Labels], output: Labels, operands: Sequence[Array], optimize: bool
) -> Array:
    """Returns NumPy's einsum of arrays that hold Python objects.

    NumPy fails on an intermediate that is one bare object, so every array gets a further axis of size 1.
    """
    numbers = {label: number for number, label in enumerate(dict.fromkeys(chain(*labels)), start=1)}
    arguments = []
    for operand, own in zip(operands, labels, strict=True):
        arguments += [operand[None], [0, *map(numbers.get, own)]]
    return unpatched(np, "einsum")(*arguments, [0, *map(numbers.get, output)], optimize=optimize)[0]


def tensordot_contraction(a: Sizes, b: Sizes, a_axes: Sizes, b_axes: Sizes) -> Contraction:
    """Returns the contraction that sums operands of shapes `a` and `b` over these pairs of axes."""
    mismatch = f"cannot contract shapes {a} and {b} over axes {a_axes} and {b_axes}"
    try:
        a_axes = np.lib.array_utils.normalize_axis_tuple(a_axes, len(a))
        b_axes = np.lib.array_utils.normalize_axis_tuple(b_axes, len(b))
    except ValueError as error:
        raise type(error)(f"{mismatch}: {error}") from None
    if [a[axis] for axis in a_axes] != [b[axis] for axis in b_axes]:
        raise ValueError(f"{mismatch}: their sizes differ")
    partner_in_a = dict(zip(b_axes, a_axes, strict=True))
    left = tuple(f"a{axis}" for axis in range(len(a)))
    right = tuple(left[partner_in_a[axis]] if axis in b_axes else f"b{axis}" for axis in range(len(b)))
    output = tuple(label for label in left + right if (label in left) != (label in right))

    def by_library(xp: ModuleType, x: Array, y: Array) -> Array:
        """Has the array library `xp` do the contraction itself."""
        return unpatched(xp, "tensordot")(x, y, (a_axes, b_axes))

    return Contraction(network.plan((left, right), output, (a, b), optimize=False), by_library)


def _contract(
    contraction: Contraction,
    operands: Sequence[Array],
    out: Array,
    settings: Settings,
    alpha: complex = 1,
    beta: complex = 0,
) -> Array:
    """Returns alpha·contraction(operands) + beta·out, written to `out` unless that is None."""
    values = {str(number): operand for number, operand in enumerate(operands)}
    if out is not None:
        values["out"] = out
    if not adapters.are_plain(*map(type, values.values())):
        planned = contraction.network
        has_no_keywords = (
            out is None and alpha == 1 and contraction.dtype is None and contraction.order is None
        )
        if has_no_keywords and len(operands) == 2:
            a, b = operands
            result = delegation.attempt(planned, a, b, settings)
            if result is not None:
                return result

        library = own_library.required_by(settings, out, *operands)
        is_view = has_no_keywords and len(operands) == 1 and set(planned.labels[0]) == set(planned.output)
        if is_view and adapters.is_tensor(operands[0]):
            pytorch = adapters.adapter("torch_tensors")
            with pytorch.own_types():
                return contraction.by_library(pytorch.xp, *operands)
        if library and contraction.dtype is None:
            result = contraction.by_library(library, *own_library.operands(*operands))
            result = unemulated.scaled_sum(result, alpha, beta, out)
            return result if out is None else outputs.assign(out, result)

        pandas_labels.check_labels(operands, planned.labels)
        if out is None and (framework := transforming_framework(*operands)):
            return lowering.contract(framework, contraction, operands, settings, alpha)
        if stand_ins := meta_tensors.stand_ins(values):
            # There is nothing to compute, but building the plan raises whatever real values would.
            call_plan.prepare(
                build_plan, contraction, stand_ins, settings, Scalars.kinds(alpha, beta, settings)
            )
            return adapters.library_of(out).written(out)
    result = call_plan.execute(build_plan, contraction, values, settings, alpha, beta)
    return result if out is None else adapters.library_of(out).written(out)
