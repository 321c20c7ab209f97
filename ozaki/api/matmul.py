"""`matmul`, `grouped_matmul` and `explain`: NumPy's rules for `@`, turned into problems."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np

from ozaki.api import exact, recipe
from ozaki.api.prepared import Prepared, Side, factor_stack, term_of
from ozaki.api.recipe import Given, Operation, Recipe
from ozaki.arrays import door, numpy_arrays
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import Activation, Epilogue, Factor, Target
from ozaki.core.layout import EMULATED, Layout, Sizes, broadcast
from ozaki.core.settings import Options, Settings, resolve
from ozaki.engine import group, product
from ozaki.engine.prepared import Encoded
from ozaki.engine.problem import Problem
from ozaki.report import Report

_PYTHON_NUMBERS = bool, int, float, complex  # such a bias takes the product's type instead of widening it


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
    return _matmul(a, b, settings, out if out is None else door.as_output(out), bias, activation)


def explain(a: Any, b: Any, **options: Unpack[Options]) -> Report:
    """The `Report` that `matmul(a, b)` would give. It measures the operands but does not multiply them."""
    settings = resolve(options)
    operands = _operands(*(x.detach() if door.is_tensor(x) else x for x in (a, b)), None)
    with Call(*operands.values()) as call:
        posed = recipe.recipe_for(call, _pose, _details(operands, None), operands, settings)
        if isinstance(step := posed.steps[0], Operation):
            return recipe.unemulated_report(step.products[0], posed.dtype, call.device, settings)
        addresses = recipe.addresses_of(operands) | {"out": 0}
        return product.multiply(step, call.site, addresses, settings.workspace, dry=True)  # type: ignore[return-value]


def grouped_matmul(lefts: Iterable[Any], rights: Iterable[Any], **options: Unpack[Options]) -> list[Any]:
    """`[a @ b for a, b in zip(lefts, rights)]` in few launches. The shapes and types may all differ."""
    settings, lefts, rights = resolve(options), list(lefts), list(rights)
    if len(lefts) != len(rights):
        raise ValueError(f"there are {len(lefts)} left operands but {len(rights)} right ones")
    pairs, results = dict(enumerate(zip(lefts, rights, strict=True))), {}
    groups: dict[object, dict[int, dict[str, Operand]]] = defaultdict(dict)
    for index, (a, b) in pairs.items():
        try:
            cached(_result_shape, tuple(np.shape(a)), tuple(np.shape(b)), ())
        except ValueError as error:
            raise ValueError(f"pair {index}: {error}") from None
        alone = any(isinstance(x, Prepared) or np.ndim(x) != 2 or door.tracks_gradient(x) for x in (a, b))
        if not (alone or door.own_library(settings, None, a, b)):
            left, right = (operands := _operands(a, b, None)).values()
            if left.home is not None and np.promote_types(left.layout.dtype, right.layout.dtype) in EMULATED:
                groups[left.library, left.home, right.library, right.home][index] = operands
    for members in groups.values():
        with Call(*next(iter(members.values())).values()) as call:
            problems: list[Any] = []
            for operands in members.values():
                posed = recipe.recipe_for(call, _pose, _details(operands, None), operands, settings)
                operands["out"] = call.library.empty(posed.made["out"], "C")
                problems.append((posed.steps[0], recipe.addresses_of(operands)))
            group.multiply(problems, call.site, settings.workspace)
        results |= {index: call.library.deliver(operands["out"]) for index, operands in members.items()}
    return [results[index] if index in results else _matmul(*pair, settings) for index, pair in pairs.items()]


def _matmul(
    a: Any, b: Any, settings: Settings, out: Any = None, bias: Any = None, activation: Any = None
) -> Any:
    if plain := door.are_plain(a, b, out, bias):
        operands = {"a": door.describe(a), "b": door.describe(b)}
    elif (result := _by_own_library(a, b, settings, out, bias, activation)) is not None:
        return result
    else:
        operands = _operands(a, b, bias)
    if type(bias) in _PYTHON_NUMBERS:
        bias = np.asarray(bias, np.result_type(operands["a"].layout.dtype, operands["b"].layout.dtype, bias))
    if bias is not None:
        operands["bias"] = door.describe(bias)
    if out is not None:
        operands["out"] = door.describe(out)
    result = recipe.follow(_pose, _details(operands, activation), operands, settings)
    if out is not None:
        return door.written(out)
    result = door.scalar_if_0d(result)
    return result if plain else numpy_arrays.like_subclass(result, a, b, bias)


def _by_own_library(a: Any, b: Any, settings: Settings, out: Any, bias: Any, activation: Any) -> Any:
    """The result, if the operands' library must compute it, or must follow the gradient through it."""
    a, b = _admitted(a, "left"), _admitted(b, "right")
    library = door.own_library(settings, out, a, b) or (door.own_library(settings, out, bias) is np and np)
    if not (library or (out is None and any(map(door.tracks_gradient, (a, b, bias))))):
        return None
    cached(_result_shape, *(tuple(np.shape(x)) for x in (a, b, bias)))
    if library:
        result = library.matmul(*(x._snapshot() if isinstance(x, Prepared) else x for x in (a, b)))
    else:  # the epilogue is left to PyTorch, whose backward pass needs the values before the activation
        from ozaki.api import autograd

        library, result = autograd.torch, autograd.product(a, b, lambda x, y: _matmul(x, y, settings))
        if bias is not None and type(bias) not in _PYTHON_NUMBERS:
            bias = autograd.as_tensor(bias)
            result, bias = (x.to((bias if bias.is_cuda else result).device) for x in (result, bias))
    result = recipe.activated(library, result if bias is None else result + bias, activation)
    return result if out is None else door.assign(out, result)


def _admitted(operand: Any, side: Side) -> Any:
    """The operand; or for a `Prepared` of a type that is not emulated, its values."""
    if isinstance(operand, Prepared) and operand.side != side:
        raise ValueError(f"the {side} operand was prepared for the {operand.side} side")
    return operand._snapshot() if isinstance(operand, Prepared) and not operand._operand else operand


def _operands(a: Any, b: Any, bias: Any) -> dict[str, Operand]:
    rows, columns, added = (getattr(x, "ndim", 2) for x in (a, b, bias))
    terms = "mk"[-rows:], "kn", ("m" * (rows > 1) + "n" * (columns > 1))[-added:]
    numpy_arrays.check_labels((a, b, bias), terms, strict=True)
    values = {"a": _admitted(a, "left"), "b": _admitted(b, "right")}
    return {name: (isinstance(x, Prepared) and x._operand) or door.describe(x) for name, x in values.items()}


def _details(operands: dict[str, Operand], activation: Activation | None) -> tuple[Any, ...]:
    return operands["a"].encoded, operands["b"].encoded, activation


def _result_shape(a: Sizes, b: Sizes, bias: Sizes) -> Sizes:
    mismatch = f"cannot multiply shapes {a} and {b}"
    if not a or not b:
        raise ValueError(f"{mismatch}: matmul takes no scalars")
    if a[-1] != (k := b[-2:][0]):
        raise ValueError(f"{mismatch}: the inner sizes {a[-1]} and {k} differ")
    if (batch := broadcast(a[:-2], b[:-2])) is None:
        raise ValueError(f"{mismatch}: their leading axes do not broadcast")
    shape = batch + a[-2:-1] + b[-2:][1:]
    if broadcast(bias, shape) != shape:
        raise ValueError(f"a bias of shape {bias} does not broadcast to the product's {shape}")
    return shape


def _pose(given: Given, details: tuple[Encoded | None, Encoded | None, Activation | None]) -> Recipe:
    (a, b, bias, out), (*encoded, activation) = (
        map(dict(given.layouts).get, ("a", "b", "bias", "out")),
        details,
    )
    assert a and b
    shape, dtype = (
        _result_shape(a.shape, b.shape, bias.shape if bias else ()),
        np.promote_types(a.dtype, b.dtype),
    )
    matrix = "m" * (len(a.shape) > 1) + "n" * (len(b.shape) > 1)
    emulated, dtype = dtype in EMULATED, np.promote_types(dtype, bias.dtype) if bias else dtype
    if activation is not None and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    if out:
        # As in NumPy, `out` may broadcast the batch further.
        fits = broadcast(shape, out.shape) == out.shape and all(
            out.shape[~i] == shape[~i] for i in range(len(matrix))
        )
        door.check_output(out, given.device, out.shape if fits else shape)
        if not np.can_cast(
            own := np.result_type(dtype, 0.5) if activation == "gelu" else dtype, out.dtype, "same_kind"
        ):
            raise TypeError(f"cannot cast the {own} result to out's {out.dtype}")
    rounding = exact.rounding_type(dtype, None if bias else out, given.settings)
    written = out or Layout.packed(shape, rounding, given.device)
    sizes = dict(zip(term_of(len(shape), matrix), shape, strict=True))

    if not (emulated and EMULATED.issuperset((dtype, rounding)) and written.dtype.kind in "fc"):
        m, n = sizes.pop("m", 1), sizes.pop("n", 1)
        sources = tuple((name, None) for name, _ in given.layouts if name != "out")
        whole = Operation(_unemulated, sources, "product" if activation else "out")
        whole = whole._replace(products=((math.prod(sizes.values()), m, n, a.shape[-1]),))
        last = Operation(lambda xp, x: recipe.activated(xp, x, activation), (("product", None),), "out")
        return Recipe((whole, last) if activation else (whole,), {}, rounding)

    term = term_of(len(written.shape), matrix)
    batch = [
        label for label, size in zip(term, written.shape, strict=True) if size != 1 and isinstance(label, int)
    ]
    added = bias and recipe.stack_of(
        "bias", bias, term[len(term) - len(bias.shape) :], (batch, "m", "n"), sizes
    )
    target = Target(
        recipe.stack_of("out", written, term, (batch, "m", "n")), None, added, Epilogue(activation=activation)
    )
    stacks = factor_stack("a", a, "left", batch), factor_stack("b", b, "right", batch)
    left, right = (
        kept.factor(stack) if kept else Factor(stack) for kept, stack in zip(encoded, stacks, strict=True)
    )  # type: ignore[union-attr]
    return Recipe(
        (Problem(left, right, target, rounding, given.settings, widest=dtype),), {"out": written}, rounding
    )


def _unemulated(xp: Any, a: Any, b: Any, *bias: Any) -> Any:
    return sum(bias, door.unpatched(xp, "matmul")(a, b))
