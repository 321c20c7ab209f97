"""The plan of a contraction: a network of pairwise products that read and write tensors through strides."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ozaki.api import exact, unemulated
from ozaki.api.call_plan import CallData, CallPlan, PlanStep, Signature, Work
from ozaki.api.labelled_axes import MISSING_AXIS, axes_of, stack_of
from ozaki.api.network import LabelGroups, Network, Term, group_labels
from ozaki.api.subscripts import Labels
from ozaki.arrays import outputs
from ozaki.core.job import Factor, Target, precision
from ozaki.core.layout import EMULATED, Array, DType, Layout, real_type
from ozaki.core.stack import Stack
from ozaki.engine.problem import Problem, Scalars

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


class Contraction(NamedTuple):
    """Describes a call of `einsum`, `tensordot` or `dot`. Its plan names each operand by its number."""

    network: Network
    by_library: Callable[..., Array]  # `by_library(xp, *operands)` has the library `xp` do the contraction.
    scalar_type: type | None = None  # This is the Python type of alpha + beta, or None if each is 0 or 1.
    # The last three are the keywords of `numpy.einsum`.
    dtype: DType | None = None
    order: str | None = None
    casting: Casting = "safe"


def build_plan(signature: Signature, contraction: Contraction) -> CallPlan:
    """Checks the types and the `out` of a contraction, and returns its plan."""
    network = contraction.network
    layouts = signature.layouts
    scalars = signature.scalars
    settings = signature.settings
    names = [name for name in layouts if name != "out"]
    shape = network.shape_of(network.output)
    out = layouts.get("out")
    if out:
        outputs.check_output(out, signature.context.device, shape)

    operand_type = np.result_type(*[layouts[name].dtype for name in names])
    dtype = arithmetic_type(operand_type, out, contraction, scalars.adds)
    rounding_type = exact.rounding_type(dtype, out, settings)
    if settings.accuracy == "exact" and dtype.kind in "fc" and operand_type.kind in (dtype.kind, "f"):
        dtype = np.promote_types(dtype, operand_type)  # A narrower `dtype` must not round the operands.
    checks = exact.checks(signature, rounding_type)
    order = _result_order(signature, names, contraction.order)
    result = layouts["out"] = out or Layout.packed(shape, rounding_type, signature.context.device, order)

    # A single operand is left to its library, unless that would round where the accuracy forbids it.
    sums_first_operand = len(set(network.terms[0]) - {None}) > len(network.output)
    library_would_round = scalars.adds or scalars.scaled or sums_first_operand
    must_not_round = settings.exceeds(53 if dtype.char in "dD" else 24)
    needs_products = network.steps or not scalars.multiplies or (library_would_round and must_not_round)
    if needs_products and EMULATED.issuperset((dtype, rounding_type)) and not result.dtype.hasobject:
        builder = _StepBuilder(signature, network, names, dtype, rounding_type, has_out=bool(out))
        return CallPlan(signature, (*checks, *builder.build()), order)

    def contract(xp: ModuleType, *arrays: Array) -> Array:
        """Has the library `xp` contract the operands, in the type of the arithmetic."""
        if 0 in shape:  # NumPy's einsum can write past an empty result.
            return xp.empty(shape, dtype)
        are_rationals = arrays[0].dtype.hasobject and not operand_type.hasobject  # See `exact.by_rationals`.
        if (out or dtype != operand_type) and not are_rationals:
            arrays = tuple(array.astype(dtype, copy=False) for array in arrays)
        return contraction.by_library(xp, *arrays)

    product_sizes = list(network.product_sizes())
    term_count = sum(map(math.prod, product_sizes))
    if not term_count and (library_would_round or rounding_type != operand_type):
        term_count = layouts["0"].size
    library_call = unemulated.LibraryCall(contract, names, rounding_type, product_sizes, term_count)
    # Unless the caller asked for an order, the library's own result is returned as it is.
    step = PlanStep(library_call, allocates="out" if contraction.order and not out else None)
    return CallPlan(signature, (*checks, step), order)


def _result_order(signature: Signature, operand_names: list[str], requested: str | None) -> str:
    """Returns the order of a new result, "C" or "F", given `einsum`'s keyword `order`."""
    if signature.library.row_major:
        return "C"
    if requested in ("A", "K") and all(signature.layouts[name].is_packed("F") for name in operand_names):
        return "F"
    return "F" if requested == "F" else "C"


def arithmetic_type(operand_type: DType, out: Layout | None, contraction: Contraction, adds: bool) -> DType:
    """Returns the type that a contraction is computed in, or raises if its `casting` forbids a cast.

    `operand_type` is the promoted type of the operands, and `adds` says that beta is not 0.
    """
    casting = contraction.casting
    dtype = operand_type if contraction.dtype is None else contraction.dtype
    if not np.can_cast(operand_type, dtype, casting):
        raise TypeError(f"cannot cast the {operand_type} operands to dtype={dtype} under casting={casting!r}")
    if dtype in EMULATED and contraction.scalar_type is complex:
        dtype = np.promote_types(dtype, np.complex64)
    scaled_type = np.result_type(dtype, contraction.scalar_type(2)) if contraction.scalar_type else dtype
    if out and not np.can_cast(scaled_type, out.dtype, casting):
        safely = "safely " if casting == "safe" else ""
        raise TypeError(f"cannot {safely}cast the {scaled_type} result to out's {out.dtype}")
    # As in NumPy, a wider out widens the arithmetic. What beta keeps of it must not be narrowed either.
    widens = contraction.dtype is None or (adds and dtype in EMULATED)
    return np.promote_types(dtype, out.dtype) if out and widens else dtype


class _Tensor(NamedTuple):
    """Stands for an operand, an intermediate or the result while a plan is built."""

    name: str
    layout: Layout
    term: Term

    @property
    def labels(self) -> Labels:
        """Returns the tensor's labels in order, without repeats and without None."""
        return tuple(axes_of(self.layout, self.term))

    def layout_along(self, labels: Labels) -> Layout:
        """Returns the layout of a view with one axis for each label, of size 1 where the tensor has none."""
        own_axes = axes_of(self.layout, self.term)
        axes = tuple(own_axes.get(label, MISSING_AXIS) for label in labels)
        return Layout.of(axes, self.layout.dtype, self.layout.device, self.layout.aligned)

    def as_stack(self, groups: tuple[Labels, Labels, Labels], sizes: dict[str, int] | None = None) -> Stack:
        """Returns the tensor as a stack with these batch, row and column labels, broadcast to `sizes`."""
        return stack_of(self.name, self.layout, self.term, groups, sizes)


class _StepBuilder:
    """Turns a network's pairwise products into steps, and adds their intermediates to the signature.

    The products are computed in `dtype`, and the last one is rounded to `rounding_type`.
    """

    def __init__(
        self,
        signature: Signature,
        network: Network,
        operand_names: list[str],
        dtype: DType,
        rounding_type: DType,
        has_out: bool,
    ) -> None:
        self.signature = signature
        self.network = network
        self.operand_names = operand_names
        self.dtype = dtype
        self.rounding_type = rounding_type
        self.has_out = has_out
        self.steps: list[PlanStep] = []

    def build(self) -> list[PlanStep]:
        """Returns the steps that contract the operands into "out"."""
        layouts = self.signature.layouts
        operands = zip(self.operand_names, self.network.terms, strict=True)
        tensors = [_Tensor(name, layouts[name], term) for name, term in operands]
        if not self.network.steps:
            one = self._new_intermediate(labels=())
            self._add_step(lambda call: call.view(one.name).fill(1), one)
            tensors.append(one)

        products = self.network.steps_or_product_with_one()
        for number, product in enumerate(products, 1):
            left, right = tensors[product.left], tensors[product.right]
            if number == len(products):
                result = _Tensor("out", layouts["out"], product.labels)
            else:
                result = self._new_intermediate(product.labels, left, right)
            tensors.append(result)
            factors = self._sum_lone_labels(left, right, result), self._sum_lone_labels(right, left, result)
            self._add_step(self._product(*factors, result), result, *factors)
        return self.steps

    def _new_intermediate(self, labels: Labels, *sources: _Tensor) -> _Tensor:
        """Declares a packed intermediate with these labels, which is complex only if a source of it is."""
        layouts = self.signature.layouts
        is_complex = any(source.layout.dtype.kind == "c" for source in sources)
        dtype = self.dtype if is_complex else real_type(self.dtype)
        name = f"intermediate {len(layouts)}"
        layouts[name] = Layout.packed(self.network.shape_of(labels), dtype, self.signature.context.device)
        return _Tensor(name, layouts[name], labels)

    def _add_step(self, work: Work, result: _Tensor, *sources: _Tensor) -> None:
        """Adds a step that allocates its result, does the work, and frees the intermediates that it read."""
        is_last = result.name == "out"
        allocates = None if is_last and self.has_out else result.name
        frees = tuple(source.name for source in sources if source.name not in self.operand_names)
        self.steps.append(PlanStep(work, allocates, frees, takes_scalars=is_last))

    def _sum_lone_labels(self, factor: _Tensor, other: _Tensor, result: _Tensor) -> _Tensor:
        """Adds a step that sums a factor over the labels that only it has, and returns the sum.

        That makes the product cheaper, but it rounds. So the factor itself is returned if the accuracy
        forbids rounding, as it is if it has no such labels.
        """
        labels = factor.labels
        kept = tuple(label for label in labels if label in other.term or label in result.term)
        if kept == labels or self.signature.settings.exceeds(precision(self.dtype)):
            return factor
        total = self._new_intermediate(kept, factor)
        layout = factor.layout_along(labels)
        summed_axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)

        def sum_axes(call: CallData) -> None:
            """Writes the sum of the factor over its lone labels to the intermediate."""
            call.write(total.name, call.read(factor.name, layout).sum(summed_axes, total.layout.dtype))

        self._add_step(sum_axes, total, factor)
        return total

    def _product(self, left: _Tensor, right: _Tensor, result: _Tensor) -> Work:
        """Returns the work that multiplies two tensors: a problem, or a native elementwise product."""
        settings = self.signature.settings
        sizes = self.network.sizes
        is_last = result.name == "out"
        scalars = self.signature.scalars if is_last else Scalars()
        dtype = self.rounding_type if is_last else result.layout.dtype
        batch, rows, columns, inner = self._label_groups(left, right, result)

        may_be_native = settings.method in ("auto", "native") and not settings.exceeds(precision(dtype))
        if not inner and not (rows and columns) and scalars.multiplies and may_be_native:
            return _elementwise_product(left, right, result, dtype)

        batch = tuple(label for label in batch if sizes[label] != 1)
        out = result.as_stack((batch, rows, columns))
        return Problem(
            Factor(left.as_stack((batch, rows, inner), sizes)),
            Factor(right.as_stack((batch, columns, inner), sizes)),
            Target(out, out if scalars.adds else None, None, scalars.epilogue()),
            dtype,
            settings,
            multiplies=scalars.multiplies,
            column_major=bool(rows) and result.term[-1] == rows[-1],
            widest=self.dtype,
        )

    def _label_groups(self, left: _Tensor, right: _Tensor, result: _Tensor) -> LabelGroups:
        """Returns the labels of a product's batch, rows, columns and inner dimension k.

        A label that is still summed in one factor alone joins k, and the other factor is broadcast along it.
        """
        a, b = left.labels, right.labels
        left_is_larger = math.prod(self.network.shape_of(a)) >= math.prod(self.network.shape_of(b))
        summed_in_a_alone = tuple(label for label in a if label not in b and label not in result.term)
        summed_in_b_alone = tuple(label for label in b if label not in a and label not in result.term)
        return group_labels(a + summed_in_b_alone, b + summed_in_a_alone, result.labels, left_is_larger)


def _elementwise_product(left: _Tensor, right: _Tensor, result: _Tensor, dtype: DType) -> Work:
    """Returns the work that has NumPy or CuPy multiply two tensors entry by entry, with broadcasting."""
    left_layout = left.layout_along(result.labels)
    right_layout = right.layout_along(result.labels)

    def multiply(call: CallData) -> None:
        """Writes alpha·left·right + beta·result to the result."""
        values = call.signature.context.xp.multiply(
            call.read(left.name, left_layout),
            call.read(right.name, right_layout),
            dtype=dtype,
            casting="unsafe",
        )
        old = call.read(result.name) if call.beta else None
        call.write(result.name, unemulated.scaled_sum(values, call.alpha, call.beta, old))

    return multiply
