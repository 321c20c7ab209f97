"""What every front shares. It poses a recipe for its operands' layouts once, and then follows it at each call."""

import importlib
import math
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from ozaki import report
from ozaki.api import exact
from ozaki.arrays import door
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import Activation
from ozaki.core.layout import Device, DType, Layout, Sizes
from ozaki.core.settings import Settings
from ozaki.core.stack import Stack
from ozaki.engine import product
from ozaki.engine.problem import Problem, Scalars
from ozaki.report import Report

Term: TypeAlias = Sequence[Hashable]  # a label for each axis; None for one of size 1 that is ignored
_SPECIAL = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}


class Given(NamedTuple):
    """A call without its data. An operand that was not given has no layout."""

    layouts: tuple[tuple[str, Layout], ...]
    device: Device
    row_major: bool  # whether the result can have no other order
    scalars: Scalars
    settings: Settings


class Operation(NamedTuple):
    """A part that NumPy or CuPy computes: target = function(xp, *sources), scaled if it is the last."""

    function: Callable[..., Any]
    sources: tuple[tuple[str, Layout | None], ...]  # each through its own layout, or another
    target: str
    scaled: bool = False
    products: tuple[Sizes, ...] = ()  # the batch, m, n and k of those to report


class Recipe(NamedTuple):
    steps: tuple[Problem | Operation, ...]
    made: Mapping[str, Layout]  # the arrays to allocate, "out" among them if it is new
    dtype: DType  # of the result, as it is rounded
    order: str = "C"


def follow(
    pose: Callable[..., Recipe],
    details: Hashable,
    operands: dict[str, Operand],
    settings: Settings,
    alpha: complex = 1,
    beta: complex = 0,
) -> Any:
    """The new result of `pose(given, details)`; or None, if it was written to the operand "out" or "c"."""
    with Call(*operands.values()) as call:
        recipe = recipe_for(call, pose, details, operands, settings, alpha, beta)
        addresses, is_new = addresses_of(operands), "out" not in operands
        for step in recipe.steps:
            name = step.target if isinstance(step, Operation) else step.target.out.at.name
            if name not in operands and (layout := recipe.made.get(name)):
                operands[name] = (
                    call.library.empty(layout, recipe.order) if name == "out" else call.scratch(layout, "C")
                )
                addresses[name] = operands[name].address
            scalars = (alpha, beta) if step is recipe.steps[-1] else (1, 0)
            if isinstance(step, Operation):
                _operate(call, step, recipe, operands, settings, *scalars)
            elif made := product.multiply(
                step, call.site, addresses, settings.workspace, *scalars, report.wanted()
            ):
                report.publish(made)
            if len(recipe.steps) > 1:  # each intermediate is used once
                for used, _ in step.sources if isinstance(step, Operation) else step.hazards:
                    operands.pop(used if used in recipe.made and used != "out" else "", None)
    return call.library.deliver(operands["out"]) if is_new and "out" in operands else None


def recipe_for(
    call: Call,
    pose: Callable[..., Recipe],
    details: Hashable,
    operands: dict[str, Operand],
    settings: Settings,
    alpha: complex = 1,
    beta: complex = 0,
) -> Recipe:
    layouts = tuple([(name, operand.layout) for name, operand in operands.items()])
    scalars = Scalars.of(alpha, beta, settings)
    recipe = cached(
        pose,
        Given(layouts, call.device, call.library.row_major, scalars, settings.without_address()),
        details,
    )
    if settings.accuracy == "exact" and recipe.dtype.kind in "fcO":
        exact.check(call, operands, recipe.dtype, () if scalars.fused else (alpha, beta))
    return recipe


def addresses_of(operands: dict[str, Operand]) -> dict[str, int]:
    addresses = {}
    for name, operand in operands.items():
        addresses[name] = operand.address
        for part, address in operand.parts:
            addresses[f"{name} {part}"] = address
    return addresses


def _operate(
    call: Call,
    step: Operation,
    recipe: Recipe,
    operands: dict[str, Operand],
    settings: Settings,
    alpha: complex,
    beta: complex,
) -> None:
    def evaluate(xp: ModuleType, old: Any, *arrays: Any) -> Any:
        result = step.function(xp, *arrays)
        return scaled_sum(result, alpha, beta, old) if step.scaled else result

    with call.site.operations():
        xp, target = call.site.xp, operands.get(step.target)
        old = call.array(target) if target and beta and step.scaled else xp.zeros((), "b")
        arrays = [call.array(operands[name], layout) for name, layout in step.sources]
        if settings.accuracy == "exact" and recipe.dtype.kind in "fc" and step.products:
            result = xp.asarray(exact.by_rationals(evaluate, [old, *arrays], recipe.dtype, step.products))
        else:
            result = xp.asarray(evaluate(xp, old, *arrays))
        if target:
            call.site.assign(call.view(target), result)
        else:
            operands[step.target] = call.adopt(result, recipe.order)
    for sizes in step.products if report.wanted() else ():
        if len(sizes) == 4:
            report.publish(unemulated_report(sizes, recipe.dtype, call.device, settings))


def axes_of(layout: Layout, term: Term) -> dict[Hashable, tuple[int, int]]:
    """The size and stride of each label. One that is repeated walks a diagonal."""
    axes: dict[Hashable, tuple[int, int]] = {}
    for label, (size, stride) in zip(term, layout.axes, strict=True):
        if label is not None:
            axes[label] = size, axes.get(label, (1, 0))[1] + stride
    return axes


def stack_of(
    name: str, layout: Layout, term: Term, groups: Sequence[Term], sizes: Mapping[Any, int] | None = None
) -> Stack:
    """An operand with these labels of batch, rows and columns. It is broadcast to any `sizes` that are given."""
    axes = axes_of(layout, term)
    axes |= {label: (size, 0) for label, size in (sizes or {}).items() if axes.get(label, (1, 0))[0] != size}
    batch, rows, columns = (tuple(axes.get(label, (1, 0)) for label in group) for group in groups)
    return Stack.of(name, layout, batch, rows, columns)


def as_number(name: str, value: Any) -> complex:
    """A Python number, complex only if it has an imaginary part."""
    if type(value) is not float and type(value) is not int:
        try:
            held = door.describe(value).value.item()  # which refuses text, a mask, a unit or a gradient
            value = held if isinstance(held, int) else complex(held)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be one number, not {value!r}: {error}") from None
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float64")
    return value if value.imag else value.real


def scaled_sum(result: Any, alpha: complex, beta: complex, out: Any) -> Any:
    """alpha·result + beta·out in any library's own arithmetic. A factor of 1 multiplies nothing."""
    result = result if alpha == 1 else alpha * result
    return result if beta == 0 else result + (out if beta == 1 else beta * out)


def activated(library: ModuleType, result: Any, activation: Activation | None) -> Any:
    """By the array library itself: NumPy, CuPy, PyTorch or JAX."""
    if activation is None:
        return result
    if library.__name__ == "torch":
        if result.is_complex():
            raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
        return getattr(library.nn.functional, activation)(result)
    if activation == "relu":
        return library.maximum(result, library.zeros_like(result))
    erf, scaled = importlib.import_module(_SPECIAL[library.__name__]).erf, result * math.sqrt(0.5)
    return (0.5 * result * (1 + erf(scaled))).astype(scaled.dtype)


def unemulated_report(sizes: Sizes, dtype: DType, device: Device, settings: Settings) -> Report:
    (batch, m, n, k), where = sizes, "cpu" if device is None else "cuda"
    reason = f"{dtype} is not emulated"
    return Report(
        "native", where, (m, n, k), batch, dtype, settings.accuracy, 0, None, None, batch * m * n, 0, reason
    )
