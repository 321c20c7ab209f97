"""The public functions `matmul`, `grouped_matmul` and `explain`. matmul_plan.py builds their plans."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple, Unpack, cast

import numpy as np

from ozaki.api import call_plan, lowering, matmul_plan, network, unemulated
from ozaki.api.call_plan import Signature
from ozaki.api.contraction import Contraction
from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.matmul_plan import MatmulDetails, build_plan, matrix_labels, result_shape
from ozaki.api.prepared import Prepared, Side, term_of, usable_now
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, outputs, own_library, pandas_labels
from ozaki.arrays.frameworks import transforming_framework
from ozaki.core.cache import cached
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import Array, Sizes
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine import group, product
from ozaki.engine.problem import Problem
from ozaki.report import Report

# A bias of one of these types takes the product's type instead of widening it.
_PYTHON_NUMBERS = bool, int, float, complex


@compilable
def matmul(
    a: Array,
    b: Array,
    out: Array = None,
    *,
    bias: Array = None,
    activation: Activation | None = None,
    **options: Unpack[Options],
) -> Array:
    """Return `activation(a @ b + bias)`, with the broadcasting, vectors and type promotion of `numpy.matmul`.

    `bias` broadcasts to the product's shape. `activation` is "relu" or "gelu" (the erf form).
    Either operand may come from `prepare`. PyTorch and JAX can differentiate, map and compile the call.
    """
    settings = resolve(options)
    if activation is not None and activation not in ("relu", "gelu"):
        raise ValueError(f'activation must be None, "relu" or "gelu", not {activation!r}')
    if out is not None:
        out = outputs.as_output(out)
    return _matmul(a, b, settings, out, bias, activation)


@compilable
def explain(a: Array, b: Array, **options: Unpack[Options]) -> Report:
    """Return the `Report` that `matmul(a, b)` would give. The operands are measured, but not multiplied."""
    settings = resolve(options)
    a, b = usable_now(*(x.detach() if adapters.is_tensor(x) else x for x in (a, b)))
    plan, addresses, _owners = call_plan.prepare(build_plan, _details(a, b), _factor_values(a, b), settings)
    work = plan.steps[-1].work
    if isinstance(work, unemulated.LibraryCall):
        (report,) = work.reports(plan.signature)
        return report
    assert isinstance(work, Problem)
    context = plan.signature.context
    with context.entered():
        return cast(
            Report, product.multiply(work, context, addresses | {"out": 0}, settings.workspace, dry=True)
        )


@compilable
def grouped_matmul(
    lefts: Iterable[Array], rights: Iterable[Array], **options: Unpack[Options]
) -> list[Array]:
    """Return `[a @ b for a, b in zip(lefts, rights)]`, in few launches. The shapes and types may differ."""
    settings = resolve(options)
    lefts, rights = list(lefts), list(rights)
    if len(lefts) != len(rights):
        raise ValueError(f"there are {len(lefts)} left operands but {len(rights)} right ones")
    pairs = list(zip(lefts, rights, strict=True))

    # Products form a group if their operands have the same classes and they run on the same GPU.
    groups: dict[object, dict[int, _GroupMember]] = defaultdict(dict)
    for index, (a, b) in enumerate(pairs):
        try:
            a_shape, b_shape = adapters.shape_of(a), adapters.shape_of(b)
            cached(result_shape, a_shape, b_shape, ())
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
        if len(a_shape) == len(b_shape) == 2 and (member := _group_member(a, b, settings)):
            groups[type(a), type(b), member.signature.context.device][index] = member

    results: dict[int, Array] = {}
    for members in groups.values():
        results.update(zip(members, _multiply_group(list(members.values()), settings), strict=True))
    return [results[i] if i in results else _matmul(a, b, settings) for i, (a, b) in enumerate(pairs)]


class _GroupMember(NamedTuple):
    """Holds a product of two matrices that is planned, and waits to be launched with others."""

    signature: Signature
    problem: Problem
    addresses: dict[str, int]
    arrays: dict[str, Array]


def _group_member(a: Array, b: Array, settings: Settings) -> _GroupMember | None:
    """Plans the product of two matrices for a group, or returns None if it must be made alone.

    Only a product on a GPU, whose plan is a single problem, can join a group.
    """
    if isinstance(a, Prepared) or isinstance(b, Prepared):
        return None
    if transforming_framework(a, b) or own_library.required_by(settings, None, a, b):
        return None
    plan, addresses, arrays = call_plan.prepare(
        build_plan, (None, None, None), _factor_values(a, b), settings
    )
    work = plan.steps[0].work
    if plan.signature.context.device is None or len(plan.steps) > 1 or not isinstance(work, Problem):
        return None
    return _GroupMember(plan.signature, work, addresses, arrays)


def _multiply_group(members: Sequence[_GroupMember], settings: Settings) -> list[Array]:
    """Makes the products of one group together, and returns their results."""
    library = members[0].signature.library
    context = members[0].signature.context
    with context.entered():
        for member in members:
            layout = member.signature.layouts["out"]
            member.addresses["out"], member.arrays["out"] = library.empty(layout, "C")
        group.multiply(
            [(member.problem, member.addresses) for member in members], context, settings.workspace
        )
    return [library.deliver(member.arrays["out"], member.signature.layouts["out"]) for member in members]


def _matmul(
    a: Array,
    b: Array,
    settings: Settings,
    out: Array = None,
    bias: Array = None,
    activation: Activation | None = None,
) -> Array:
    """Does the work of `matmul`, once its options, its `out` and its activation have been checked."""
    are_plain = adapters.are_plain(type(a), type(b), type(out), type(bias))
    if are_plain:
        values = {"a": a, "b": b}
        details: MatmulDetails = None, None, activation
    else:
        if out is None and bias is None and activation is None:
            result = delegation.attempt(_network_unless_broadcast, a, b, settings)
            if result is not None:
                return result
        values = _factor_values(a, b, bias)
        details = _details(a, b, activation)
        usable_a, usable_b, _out, _bias = usable_now(a, b, out, bias)
        if usable_a is not a or usable_b is not b:
            return _matmul(usable_a, usable_b, settings, out, bias, activation)
        result = _by_operands_library(a, b, settings, out, bias, activation)
        if result is not None:
            return result

    if type(bias) in _PYTHON_NUMBERS:
        factor_types = meta_tensors.type_of(values["a"]), meta_tensors.type_of(values["b"])
        bias = np.asarray(bias, np.result_type(*factor_types, bias))
    if bias is not None:
        values["bias"] = bias
    if out is None:
        result = call_plan.execute(build_plan, details, values, settings)
        return result if are_plain and result.shape else numpy_arrays.as_numpy_would(result, a, b, bias)

    values["out"] = out
    if not are_plain and (stand_ins := meta_tensors.stand_ins(values)):
        # There is nothing to compute, but building the plan raises whatever real values would.
        call_plan.prepare(build_plan, details, stand_ins, settings)
    else:
        call_plan.execute(build_plan, details, values, settings)
    return adapters.library_of(out).written(out)


def _network_unless_broadcast(a: Sizes, b: Sizes) -> network.Network | None:
    """Returns the network of `a @ b` for operands of these shapes, or None if their batches differ.

    A contraction treats a broadcast batch as more rows, so its plan and report would not be `matmul`'s.
    """
    return _as_contraction(a, b).network if a[:-2] == b[:-2] else None


def _as_contraction(a: Sizes, b: Sizes) -> Contraction:
    """Returns the contraction that equals `a @ b` for operands of these shapes."""

    def labels(ndim: int, last_labels: str) -> tuple[str, ...]:
        """Returns the labels of an array with so many axes, of which the leading ones are a batch."""
        return tuple(map(str, term_of(ndim, last_labels)))

    output = labels(len(result_shape(a, b, ())), matrix_labels(len(a), len(b)))
    left = labels(len(a), "mk" if len(a) > 1 else "k")
    right = labels(len(b), "kn" if len(b) > 1 else "k")
    return Contraction(network.plan((left, right), output, (a, b), optimize=False), matmul_plan.by_library)


def _by_operands_library(
    a: Array, b: Array, settings: Settings, out: Array, bias: Array, activation: Activation | None
) -> Array | None:
    """Returns the result if the operands' own library must compute it or is transforming it, or else None."""
    a, b = _as_factor(a, "left"), _as_factor(b, "right")
    library = own_library.required_by(settings, out, a, b)
    if library is None and own_library.required_by(settings, out, bias) is np:
        library = np
    framework = transforming_framework(a, b, bias) if library is None and out is None else None
    if library is None and framework is None:
        return None

    a_shape, b_shape = adapters.shape_of(a), adapters.shape_of(b)
    # This raises ozaki's own error if the shapes do not fit.
    cached(result_shape, a_shape, b_shape, () if bias is None else adapters.shape_of(bias))
    if framework:
        contraction = cached(_as_contraction, a_shape, b_shape)
        multiply_constants = partial(_matmul, settings=settings)
        return lowering.matmul(framework, contraction, a, b, bias, activation, settings, multiply_constants)

    assert library
    a, b, bias = own_library.operands(a, b, bias)
    result = library.matmul(*(x._snapshot() if isinstance(x, Prepared) else x for x in (a, b)))
    if bias is not None:
        result = result + bias
    if activation and "complex" in str(result.dtype):
        raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
    result = activated(library, result, activation)
    return result if out is None else outputs.assign(out, result)


def _as_factor(operand: Array, side: Side) -> Array:
    """Returns the operand, or its values if it was prepared from an array of a type that is not emulated.

    Raises if it was prepared for the other side.
    """
    if not isinstance(operand, Prepared):
        return operand
    if operand.side != side:
        raise ValueError(f"the {side} operand was prepared for the {operand.side} side")
    return operand._snapshot() if len(operand._parts) == 1 else operand


def _factor_values(a: Array, b: Array, bias: Array = None) -> dict[str, Array]:
    """Returns the two factors by name, with each part of a prepared one under a name of its own.

    Raises if the factors or the bias have pandas labels that are not aligned.
    """
    # A value without a shape, such as a list, has no labels either, so any number of axes will do for it.
    a_ndim, b_ndim, bias_ndim = (len(getattr(x, "shape", (1, 1))) for x in (a, b, bias))
    axis_names = "mk"[-a_ndim:], "kn", matrix_labels(a_ndim, b_ndim)[-bias_ndim:]
    pandas_labels.check_labels((a, b, bias), axis_names, strict=True)
    values = {}
    for name, factor in ("a", _as_factor(a, "left")), ("b", _as_factor(b, "right")):
        if isinstance(factor, Prepared):
            values.update({name + suffix: part for suffix, part in factor._parts.items()})
        else:
            values[name] = factor
    return values


def _details(a: Array, b: Array, activation: Activation | None = None) -> MatmulDetails:
    """Returns the details that a call's plan depends on, for factors that may have been prepared."""
    return getattr(a, "_encoded", None), getattr(b, "_encoded", None), activation
