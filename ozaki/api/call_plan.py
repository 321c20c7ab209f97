"""What all fronts share: a recipe is posed once for the operands' layouts, and followed by every call."""

import cmath
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ozaki.arrays import adapters
from ozaki.arrays.library import Library
from ozaki.arrays.numpy_arrays import check_unrounded
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context
from ozaki.core.layout import Array, Layout
from ozaki.core.observers import observed
from ozaki.core.settings import Settings
from ozaki.core.stack import Stack
from ozaki.engine import product
from ozaki.engine.problem import Problem, Scalars
from ozaki.report import publish, reports_wanted

Term: TypeAlias = Sequence[Any]  # a label for each axis; None for one of size 1 that is ignored


class Signature(NamedTuple):
    """A call without its data."""

    layouts: dict[str, Layout]
    library: Library  # of the result
    context: Context
    scalars: Scalars
    settings: Settings


class CallData(NamedTuple):
    """A call's data, for the steps that NumPy or CuPy computes. They run inside `context.operations()`."""

    signature: Signature
    addresses: dict[str, int]
    arrays: dict[str, Any]  # what keeps each operand, result and intermediate
    alpha: complex
    beta: complex

    def view(self, name: str, layout: Layout | None = None) -> Array:
        """The array where it lies, through its own layout or another."""
        if layout is None and type(self.arrays[name]).__module__ in ("numpy", "cupy"):
            return self.arrays[name]
        layout = layout or self.signature.layouts[name]
        return (HOST if layout.device is None else self.signature.context).array(layout, self.addresses[name])

    def read(self, name: str, layout: Layout | None = None) -> Array:
        return self.signature.context.readable(self.view(name, layout))

    def write(self, name: str, values: Any) -> None:
        """To the array of that name; or if there is none yet, as a new one."""
        (_, library, context, *_), values = self.signature, self.signature.context.xp.asarray(values)
        if name in self.arrays:
            context.assign(self.view(name), values)
        elif name != "out" or library.namespace is None:
            _, self.addresses[name], self.arrays[name] = adapters.describe(values)
        else:
            layout = Layout.packed(values.shape, values.dtype, context.device)
            address, array = library.empty(layout, "C")
            context.assign(context.array(layout, address), values)
            self.arrays["delivered"] = library.deliver(array, layout)


class PlanStep(NamedTuple):
    work: Any  # a Problem, or a function of the Call
    makes: str | None = None  # an array to allocate first, which has its layout in `Signature.layouts`
    frees: tuple[str, ...] = ()
    scaled: bool = True  # whether alpha and beta are its own


class CallPlan(NamedTuple):
    signature: Signature
    steps: tuple[PlanStep, ...]
    order: str = "C"


Built = TypeVar("Built")
PlanBuilder: TypeAlias = Callable[[Signature, Any], CallPlan]


def prepare(
    build_plan: Callable[[Signature, Any], Built],
    details: Hashable,
    values: dict[str, Any],
    settings: Settings,
    scalars: tuple[bool, ...] = (),
) -> tuple[Built, dict[str, int], dict[str, Any]]:
    """Describes each value once. Returns `pose(given, details)`, the values' addresses and their owners."""
    kinds: list[Any] = []
    addresses, arrays = {}, {}
    for name, value in values.items():
        if type(value) in (list, tuple) and settings.accuracy == "exact":
            check_unrounded(value)
        kind, addresses[name], arrays[name] = adapters.describer(type(value))(value)
        kinds += name, kind
    settings = settings if settings.workspace is None else settings.without_address()
    return cached(_built_plan, build_plan, details, settings, scalars, *kinds), addresses, arrays


def _built_plan(
    build_plan: PlanBuilder, details: Any, settings: Settings, scalars: Any, *named: Any
) -> CallPlan:
    kinds = {name: kind for name, kind in zip(named[::2], named[1::2], strict=True) if kind}
    layouts = {name: Layout(*kind[1:]) for name, kind in kinds.items()}
    # A prepared operand brings a specimen of the array that it was made from, which the result follows.
    library, context = adapters.result_library_and_context(
        (x[0], x[4]) for name, x in kinds.items() if f"{name} like" not in kinds
    )
    return build_plan(Signature(layouts, library, context, Scalars(*scalars), settings), details)


def execute(
    build_plan: PlanBuilder,
    details: Hashable,
    values: dict[str, Any],
    settings: Settings,
    alpha: Any = 1,
    beta: Any = 0,
) -> Any:
    """Returns the new result; None if it was written to one of the values."""
    scalars = () if alpha == 1 and beta == 0 else Scalars.kinds(alpha, beta, settings)
    (signature, steps, order), addresses, arrays = prepare(build_plan, details, values, settings, scalars)
    (layouts, library, context, _, _), workspace = signature, settings.workspace
    before = context.enter()
    try:
        for work, makes, frees, scaled in steps:
            if makes:
                make = library.empty if makes == "out" else context.empty
                addresses[makes], arrays[makes] = make(layouts[makes], order if makes == "out" else "C")
            factors = (alpha, beta) if scaled else (1, 0)
            if type(work) is not Problem:
                with context.operations():
                    work(CallData(signature, addresses, arrays, *factors))
            else:
                with observed(work, context, settings):
                    if made := product.multiply(
                        work, context, addresses, workspace, factors, reports_wanted()
                    ):
                        publish(made)
            for name in frees:
                del arrays[name]
    finally:
        if before is not None:
            context.leave(before)
    if "out" in values or "out" not in arrays:
        return arrays.get("delivered")
    return library.deliver(arrays["out"], layouts["out"]) if library.namespace else arrays["out"]


def axes_of(layout: Layout, term: Term) -> dict[Any, tuple[int, int]]:
    """The size and stride of each label. One that is repeated walks a diagonal."""
    axes: dict[Any, tuple[int, int]] = {}
    for label, (size, stride) in zip(term, layout.axes, strict=True):
        if label is not None:
            axes[label] = size, axes.get(label, (1, 0))[1] + stride
    return axes


def stack_of(
    name: str, layout: Layout, term: Term, groups: Sequence[Term], sizes: Mapping[Any, int] | None = None
) -> Stack:
    """An operand with these labels of batch, rows and columns, broadcast to any `sizes` that are given."""
    axes = axes_of(layout, term)
    axes |= {label: (size, 0) for label, size in (sizes or {}).items() if axes.get(label, (1, 0))[0] != size}
    batch, rows, columns = (tuple(axes.get(label, (1, 0)) for label in group) for group in groups)
    return Stack.of(name, layout, batch, rows, columns)


def as_number(name: str, value: Any) -> complex:
    """A Python number, complex only if it has an imaginary part."""
    if type(value) is float or (type(value) is int and abs(value) < 2**53):
        return value
    try:
        # Describing it refuses text, a mask, a unit or a gradient.
        wide = value.float() if str(getattr(value, "dtype", "")).startswith("torch.bfloat") else value
        held = value if type(value) is complex else adapters.describe(wide)[2].item()
        if (number := complex(held)) != held and (not number or cmath.isinf(number)):
            raise OverflowError("it is outside the range of float64")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} must be one number, not {value!r}: {error}") from None
    return held if isinstance(held, int) else number if number.imag else number.real
