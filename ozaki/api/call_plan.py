"""The plan of a call, which every public function builds once for its operands' layouts and then reuses.

A public function supplies a `build_plan(signature, details)`, where `details` holds its own flags. `prepare`
describes the operands and finds their plan in the cache, and `execute` also runs the plan's steps.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias, TypeVar

from ozaki.arrays import adapters
from ozaki.arrays.numpy_arrays import check_unrounded
from ozaki.core.cache import cached
from ozaki.core.context import HOST, Context
from ozaki.core.layout import Array, Layout
from ozaki.core.library import ArrayKey, Library, split_key
from ozaki.core.observers import observed
from ozaki.core.settings import Settings
from ozaki.engine import product
from ozaki.engine.problem import Problem, Scalars
from ozaki.report import publish, reports_wanted


class Signature(NamedTuple):
    """Holds all that is known of a call without reading its data."""

    # These are the operands' layouts, by name. Building a plan adds those of the arrays that it allocates.
    layouts: dict[str, Layout]
    library: Library  # This library makes the result.
    context: Context
    scalars: Scalars
    settings: Settings


class CallData(NamedTuple):
    """Holds one call's arrays and scalars, for a step that NumPy or CuPy computes.

    Such a step runs inside `context.operations()`.
    """

    signature: Signature
    addresses: dict[str, int]
    arrays: dict[str, Array]  # These keep the memory of the operands, intermediates and result alive.
    alpha: complex
    beta: complex

    def view(self, name: str, layout: Layout | None = None) -> Array:
        """Returns a NumPy or CuPy view of the named array, through its own layout or the one given."""
        if layout is None and type(self.arrays[name]).__module__ in ("numpy", "cupy"):
            return self.arrays[name]
        layout = layout or self.signature.layouts[name]
        context = HOST if layout.device is None else self.signature.context
        return context.array(layout, self.addresses[name])

    def read(self, name: str, layout: Layout | None = None) -> Array:
        """Returns what `view` does, or a copy of it if the call's device cannot read it where it lies."""
        return self.signature.context.readable(self.view(name, layout))

    def write(self, name: str, values: Array) -> None:
        """Writes values to the named array. If the call has no such array yet, they become it."""
        library = self.signature.library
        context = self.signature.context
        values = context.xp.asarray(values)
        if name in self.arrays:
            context.assign(self.view(name), values)
        elif name != "out" or library.namespace is None:
            _key, self.addresses[name], self.arrays[name] = adapters.describe(values)
        else:  # The result must be an array of PyTorch or JAX, so the values are copied into one.
            layout = Layout.packed(values.shape, values.dtype, context.device)
            address, array = library.empty(layout, "C")
            context.assign(context.array(layout, address), values)
            self.arrays["delivered"] = library.deliver(array, layout)


# A step's work is a product for the engine, or a function that computes with NumPy or CuPy.
Work: TypeAlias = Problem | Callable[[CallData], None]


class PlanStep(NamedTuple):
    """Holds one step of a plan: its work, and the arrays to allocate before it and to free after it."""

    work: Work
    allocates: str | None = None  # The layout of this array must be in `Signature.layouts`.
    frees: tuple[str, ...] = ()
    takes_scalars: bool = True  # If it is False, the step gets 1 and 0 for the call's alpha and beta.


class CallPlan(NamedTuple):
    """Lists the steps that carry out every call with this signature."""

    signature: Signature
    steps: tuple[PlanStep, ...]
    order: str = "C"  # A new result is allocated in this order, "C" or "F".


Built = TypeVar("Built")
Details = TypeVar("Details", bound=Hashable)
PlanBuilder: TypeAlias = Callable[[Signature, Details], CallPlan]


def prepare(
    build_plan: Callable[[Signature, Details], Built],
    details: Details,
    values: dict[str, Array],
    settings: Settings,
    scalars: tuple[bool, ...] = (),
) -> tuple[Built, dict[str, int], dict[str, Array]]:
    """Describes each value. Returns `build_plan(signature, details)`, and the values' addresses and owners.

    The plan is cached, so `build_plan` runs only for a new signature or new details. `scalars` holds the
    fields of a `Scalars`, and may be empty if alpha is 1 and beta is 0. The addresses are valid for as long
    as the owners are kept.
    """
    named_keys = []
    addresses = {}
    owners = {}
    for name, value in values.items():
        if settings.accuracy == "exact" and type(value) in (list, tuple):
            check_unrounded(value)
        key, addresses[name], owners[name] = adapters.describer(type(value))(value)
        named_keys.append((name, key))
    if settings.workspace is not None:
        settings = settings.without_address()
    return cached(_build_from_keys, build_plan, details, settings, scalars, *named_keys), addresses, owners


def _build_from_keys(
    build_plan: Callable[[Signature, Details], Built],
    details: Details,
    settings: Settings,
    scalars: tuple[bool, ...],
    *named_keys: tuple[str, ArrayKey | tuple[()]],
) -> Built:
    """Makes a call's signature from the names and keys of its values, and builds the plan for it."""
    arrays = {name: split_key(key) for name, key in named_keys if key}  # A `Memory` has an empty key.
    layouts = {name: layout for name, (_library, layout) in arrays.items()}
    # A prepared operand "a" brings "a like", a specimen of the array that it was made from. That specimen
    # decides the result's library and device in its place.
    library, context = adapters.result_library_and_context(
        (library, layout.device) for name, (library, layout) in arrays.items() if f"{name} like" not in arrays
    )
    return build_plan(Signature(layouts, library, context, Scalars(*scalars), settings), details)


def execute(
    build_plan: PlanBuilder[Details],
    details: Details,
    values: dict[str, Array],
    settings: Settings,
    alpha: complex = 1,
    beta: complex = 0,
) -> Array:
    """Runs the steps of a call's plan on its values, after finding or building the plan as `prepare` does.

    Returns the result if it is a new array, and None if it was written to one of the values.
    """
    scalars = () if alpha == 1 and beta == 0 else Scalars.kinds(alpha, beta, settings)
    plan, addresses, arrays = prepare(build_plan, details, values, settings, scalars)
    signature = plan.signature
    library = signature.library
    context = signature.context
    before = context.enter()  # `with context.entered()` would do the same, but more slowly.
    try:
        for work, allocates, frees, takes_scalars in plan.steps:
            if allocates == "out":
                addresses["out"], arrays["out"] = library.empty(signature.layouts["out"], plan.order)
            elif allocates:
                addresses[allocates], arrays[allocates] = context.empty(signature.layouts[allocates], "C")
            alpha_and_beta = (alpha, beta) if takes_scalars else (1, 0)
            if isinstance(work, Problem):
                with observed(work, context, settings):
                    report = product.multiply(
                        work, context, addresses, settings.workspace, alpha_and_beta, reports_wanted()
                    )
                    if report:
                        publish(report)
            else:
                with context.operations():
                    work(CallData(signature, addresses, arrays, *alpha_and_beta))
            for name in frees:
                del arrays[name]
    finally:
        if before is not None:
            context.leave(before)
    if "out" in values or "out" not in arrays:
        return arrays.get("delivered")  # It is there only if `CallData.write` made a framework's array.
    return library.deliver(arrays["out"], signature.layouts["out"]) if library.namespace else arrays["out"]
