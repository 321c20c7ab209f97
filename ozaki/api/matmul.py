"""`matmul`, `grouped_matmul` and `explain`: NumPy's rules for `@`, turned into problems."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack, cast

import numpy as np

from ozaki.api import call_plan, exact, lowering, network, unemulated
from ozaki.api.call_plan import CallPlan, PlanStep, Signature
from ozaki.api.contraction import Contraction
from ozaki.api.frameworks import delegation
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.prepared import Prepared, Side, factor_stack, term_of, usable_now
from ozaki.arrays import adapters, meta_tensors, numpy_arrays, outputs, own_library, pandas_labels
from ozaki.arrays.frameworks import transforming_framework
from ozaki.arrays.unpatched import unpatched
from ozaki.core.cache import cached
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation, Epilogue, Factor, Target
from ozaki.core.layout import EMULATED, Layout, Sizes, broadcast
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine import group, product
from ozaki.engine.prepared import Encoded
from ozaki.engine.problem import Problem
from ozaki.report import Report

_PYTHON_NUMBERS = bool, int, float, complex  # such a bias takes the product's type instead of widening it


@compilable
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
    Either operand may come from `prepare`. PyTorch and JAX can differentiate, map and compile the call.
    """
    settings = resolve(options)
    if activation is not None and activation not in ("relu", "gelu"):
        raise ValueError(f'activation must be None, "relu" or "gelu", not {activation!r}')
    return _matmul(a, b, settings, out if out is None else outputs.as_output(out), bias, activation)


@compilable
def explain(a: Any, b: Any, **options: Unpack[Options]) -> Report:
    """The `Report` that `matmul(a, b)` would give. It measures the operands but does not multiply them."""
    settings = resolve(options)
    a, b = usable_now(*(x.detach() if adapters.is_tensor(x) else x for x in (a, b)))
    values, encoded = _operands(a, b, None)
    (signature, steps, _), addresses, _arrays = call_plan.prepare(
        _build_plan, (*encoded, None), values, settings
    )
    if isinstance(work := steps[-1].work, unemulated.Whole):
        return work.reports(signature)[0]
    with signature.context.entered():
        made = product.multiply(work, signature.context, addresses | {"out": 0}, settings.workspace, dry=True)
    return cast(Report, made)


@compilable
def grouped_matmul(lefts: Iterable[Any], rights: Iterable[Any], **options: Unpack[Options]) -> list[Any]:
    """`[a @ b for a, b in zip(lefts, rights)]` in few launches. The shapes and types may all differ."""
    settings, lefts, rights = resolve(options), list(lefts), list(rights)
    if len(lefts) != len(rights):
        raise ValueError(f"there are {len(lefts)} left operands but {len(rights)} right ones")
    pairs, results = dict(enumerate(zip(lefts, rights, strict=True))), {}
    groups: dict[object, dict[int, Any]] = defaultdict(dict)
    for index, (a, b) in pairs.items():
        try:
            cached(result_shape, *(shapes := (adapters.shape_of(a), adapters.shape_of(b))), ())
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
        alone = isinstance(a, Prepared) or isinstance(b, Prepared) or transforming_framework(a, b)
        if len(shapes[0]) == len(shapes[1]) == 2 and not (
            alone or own_library.required_by(settings, None, a, b)
        ):
            posed = call_plan.prepare(_build_plan, (None, None, None), _operands(a, b, None)[0], settings)
            signature, (step, *others), _ = posed[0]
            if signature.context.device is not None and isinstance(step.work, Problem) and not others:
                groups[type(a), type(b), signature.context.device][index] = posed
    for members in groups.values():
        _, library, context, _, _ = next(iter(members.values()))[0].signature
        with context.entered():
            for posed, addresses, arrays in members.values():
                addresses["out"], arrays["out"] = library.empty(posed.signature.layouts["out"], "C")
            group.multiply(
                [(x.steps[0].work, at) for x, at, _ in members.values()], context, settings.workspace
            )
        for index, (posed, _, arrays) in members.items():
            results[index] = library.deliver(arrays["out"], posed.signature.layouts["out"])
    return [results[index] if index in results else _matmul(*pair, settings) for index, pair in pairs.items()]


def _matmul(
    a: Any, b: Any, settings: Settings, out: Any = None, bias: Any = None, activation: Any = None
) -> Any:
    if plain := adapters.are_plain(type(a), type(b), type(out), type(bias)):
        values, details = {"a": a, "b": b}, (None, None, activation)
    else:
        is_bare = out is None and bias is None and activation is None
        if is_bare and (result := delegation.attempt(_unless_broadcast, (a, b), settings)) is not None:
            return result
        values, encoded = _operands(a, b, bias)
        if (usable := usable_now(a, b, out, bias))[0] is not a or usable[1] is not b:
            return _matmul(usable[0], usable[1], settings, out, bias, activation)
        if (result := _by_own_library(a, b, settings, out, bias, activation)) is not None:
            return result
        details = (*encoded, activation)
    if type(bias) in _PYTHON_NUMBERS:
        bias = np.asarray(
            bias, np.result_type(meta_tensors.type_of(values["a"]), meta_tensors.type_of(values["b"]), bias)
        )
    if bias is not None:
        values["bias"] = bias
    if out is not None:
        values["out"] = out
        if not plain and (stand_ins := meta_tensors.stand_ins(values)):
            call_plan.prepare(
                _build_plan, details, stand_ins, settings
            )  # which raises whatever real values would
        else:
            call_plan.execute(_build_plan, details, values, settings)
        return adapters.library_of(out).written(out)
    result = call_plan.execute(_build_plan, details, values, settings)
    return result if plain and result.shape else numpy_arrays.as_numpy_would(result, a, b, bias)


def _unless_broadcast(a: Sizes, b: Sizes) -> network.Network | None:
    """A contraction takes a broadcast batch for more rows, and so would plan and report otherwise."""
    return _as_contraction(a, b).network if a[:-2] == b[:-2] else None


def _as_contraction(a: Sizes, b: Sizes) -> Contraction:
    matrix = "m" * (len(a) > 1) + "n" * (len(b) > 1)
    output = term_of(len(result_shape(a, b, ())), matrix)
    terms = term_of(len(a), "mk"[-len(a) :]), term_of(len(b), "kn"[: len(b)]), output
    left, right, out = (tuple(map(str, term)) for term in terms)
    return Contraction(network.plan((left, right), out, (a, b), False), _by_library)


def _by_own_library(a: Any, b: Any, settings: Settings, out: Any, bias: Any, activation: Any) -> Any:
    """The result, if the operands' library must compute it, or is transforming it."""
    a, b = _admitted(a, "left"), _admitted(b, "right")
    library = own_library.required_by(settings, out, a, b) or (
        own_library.required_by(settings, out, bias) is np and np
    )
    framework = None if library or out is not None else transforming_framework(a, b, bias)
    if not (library or framework):
        return None
    shapes = adapters.shape_of(a), adapters.shape_of(b)
    cached(result_shape, *shapes, () if bias is None else adapters.shape_of(bias))
    if framework:
        planned, directly = cached(_as_contraction, *shapes), partial(_matmul, settings=settings)
        return lowering.matmul(framework, planned, (a, b, bias), activation, settings, directly)
    assert library
    *factors, bias = own_library.operands(a, b, bias)
    result = library.matmul(*(x._snapshot() if isinstance(x, Prepared) else x for x in factors))
    result = result if bias is None else result + bias
    if activation and "complex" in str(result.dtype):
        raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
    result = activated(library, result, activation)
    return result if out is None else outputs.assign(out, result)


def _admitted(operand: Any, side: Side) -> Any:
    """The operand; or for a `Prepared` of a type that is not emulated, its values."""
    if isinstance(operand, Prepared) and operand.side != side:
        raise ValueError(f"the {side} operand was prepared for the {operand.side} side")
    return operand._snapshot() if isinstance(operand, Prepared) and len(operand._parts) == 1 else operand


def _operands(a: Any, b: Any, bias: Any) -> tuple[dict[str, Any], tuple[Any, Any]]:
    """The factors' values by name, with the parts of prepared ones; and how those are encoded."""
    rows, columns, added = (len(getattr(x, "shape", (1, 1))) for x in (a, b, bias))
    terms = "mk"[-rows:], "kn", ("m" * (rows > 1) + "n" * (columns > 1))[-added:]
    pandas_labels.check_labels((a, b, bias), terms, strict=True)
    factors = {"a": _admitted(a, "left"), "b": _admitted(b, "right")}
    parts = {name: x._parts if isinstance(x, Prepared) else {"": x} for name, x in factors.items()}
    values = {name + end: part for name in parts for end, part in parts[name].items()}
    return values, (getattr(a, "_encoded", None), getattr(b, "_encoded", None))


def result_shape(a: Sizes, b: Sizes, bias: Sizes) -> Sizes:
    mismatch = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{mismatch}: matmul takes no scalars")
    if a[-1] != (k := b[-2:][0]):
        raise ValueError(f"{mismatch}: the inner sizes {a[-1]} and {k} differ")
    if (batch := broadcast(a[:-2], b[:-2])) is None:
        raise ValueError(f"{mismatch}: the batches differ, and their leading axes do not broadcast")
    shape = batch + a[-2:-1] + b[-2:][1:]
    if broadcast(bias, shape) != shape:
        raise ValueError(f"a bias of shape {bias} does not broadcast to the product's {shape}")
    return shape


def _build_plan(
    signature: Signature, details: tuple[Encoded | None, Encoded | None, Activation | None]
) -> CallPlan:
    layouts, device, encoded, activation = (
        signature.layouts,
        signature.context.device,
        details[:2],
        details[2],
    )
    a, b, bias, out = layouts["a"], layouts["b"], layouts.get("bias"), layouts.get("out")
    shape = result_shape(a.shape, b.shape, bias.shape if bias else ())
    matrix, dtype = "m" * (len(a.shape) > 1) + "n" * (len(b.shape) > 1), np.promote_types(a.dtype, b.dtype)
    factor_type, dtype = dtype, np.promote_types(dtype, bias.dtype) if bias else dtype
    if activation is not None and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    if out:
        # As in NumPy, `out` may broadcast the batch further.
        fits = broadcast(shape, out.shape) == out.shape
        fits = fits and all(out.shape[~axis] == shape[~axis] for axis in range(len(matrix)))
        outputs.check_output(out, device, out.shape if fits else shape)
        own = np.result_type(dtype, 0.5) if activation == "gelu" else dtype
        if not np.can_cast(own, out.dtype, "same_kind"):
            raise TypeError(f"cannot cast the {own} result to out's {out.dtype}")
    rounding = exact.rounding_type(dtype, None if bias else out, signature.settings)
    checks, sizes = (
        exact.checks(signature, rounding),
        dict(zip(term_of(len(shape), matrix), shape, strict=True)),
    )
    written = layouts["out"] = out or Layout.packed(shape, rounding, device)
    if not EMULATED.issuperset((factor_type, dtype, rounding)):
        m, n = sizes.pop("m", 1), sizes.pop("n", 1)
        made = math.prod(sizes.values()), m, n, a.shape[-1]
        names, terms = ["a", "b"] + ["bias"] * bool(bias), math.prod(made) * (factor_type.kind in "fc")
        whole = unemulated.Whole(_by_library, names, rounding, [made], terms, activation)
        return CallPlan(signature, (*checks, PlanStep(whole)))

    term = term_of(len(written.shape), matrix)
    batch = [x for x, size in zip(term, written.shape, strict=True) if size != 1 and type(x) is int]
    groups, epilogue = (batch, "m", "n"), Epilogue(activation=activation)
    added = bias and call_plan.stack_of("bias", bias, term[len(term) - len(bias.shape) :], groups, sizes)
    stacks = factor_stack("a", a, "left", batch), factor_stack("b", b, "right", batch)
    left, right = (how.factor(x) if how else Factor(x) for how, x in zip(encoded, stacks, strict=True))
    target = Target(call_plan.stack_of("out", written, term, groups), None, added, epilogue)
    problem = Problem(left, right, target, rounding, signature.settings, widest=dtype, is_new=not out)
    return CallPlan(signature, (*checks, PlanStep(problem, None if out else "out")))


def _by_library(xp: Any, a: Any, b: Any, *bias: Any) -> Any:
    return sum(bias, unpatched(xp, "matmul")(a, b))
