"""Rewrites a call on operands that PyTorch or JAX is transforming, in operations that they can track.

Each pairwise product becomes ozaki's operator. The rest is done in the framework's own operations.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ozaki.api.contraction import Contraction, arithmetic_type
from ozaki.api.frameworks.pair import Pair, assign_letters, spelled
from ozaki.api.network import Network, Term
from ozaki.api.prepared import Prepared
from ozaki.api.subscripts import Labels
from ozaki.arrays import adapters, meta_tensors, numpy_arrays
from ozaki.arrays.library import Framework
from ozaki.core.job import Activation, precision
from ozaki.core.layout import Array, Device, DType, one_device, real_type
from ozaki.core.settings import Settings


def contract(
    framework: Framework,
    contraction: Contraction,
    values: Sequence[Array],
    settings: Settings,
    alpha: complex,
) -> Array:
    """Returns alpha times the contraction of the values, computed so that the framework can transform it."""
    network = contraction.network
    operands = _as_framework_arrays(framework, values, settings)
    operand_type = np.result_type(*map(framework.type_of, operands))
    dtype = arithmetic_type(operand_type, None, contraction, adds=False)
    if operand_type.kind == "c" and dtype.kind != "c":
        raise TypeError(f"under a transformation, {operand_type} operands cannot be cast to {dtype}")
    if dtype.kind in "fc":
        # A single operand is left to the framework, unless that would round where the accuracy forbids it.
        summed_labels = set(network.terms[0]) - {None, *network.output}
        framework_would_round = summed_labels or alpha != 1
        if network.steps or (framework_would_round and settings.exceeds(precision(dtype))):
            return _apply_operators(framework, network, operands, dtype, alpha, settings)
    with framework.own_types():
        result = contraction.by_library(framework.xp, *(framework.cast(x, dtype) for x in operands))
    return result if alpha == 1 else alpha * result


def matmul(
    framework: Framework,
    contraction: Contraction,
    a: Array,
    b: Array,
    bias: Array,
    activation: Activation | None,
    settings: Settings,
    multiply_constants: Callable[[Array, Array], Array],
) -> Array:
    """Returns `activation(a @ b + bias)`, computed so that the framework can transform it.

    The framework applies the bias and the activation itself, because the activation's derivative needs its
    input. `multiply_constants` is `matmul` for operands that nothing transforms.
    """
    bias_is_array = bias is not None and type(bias) not in (bool, int, float, complex)
    if bias_is_array:
        left, right, bias = _as_framework_arrays(framework, (a, b, bias), settings)
        if "bfloat" in str(bias.dtype):
            bias = framework.cast(bias, np.dtype(np.float32))
    else:
        left, right = _as_framework_arrays(framework, (a, b), settings)
    factor_type = np.result_type(framework.type_of(left), framework.type_of(right))
    dtype = factor_type
    if bias is not None:
        dtype = np.result_type(factor_type, framework.type_of(bias) if bias_is_array else bias)
    if activation and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")

    # If only derivatives are tracked, the product is made as it is without them, and can use prepared planes.
    constants = [x if isinstance(x, Prepared) else framework.constant_part(x) for x in (a, b)]
    has_values = all(x is not None for x in constants) and not meta_tensors.is_meta(left)
    known = None
    if dtype == factor_type and has_values and not framework.is_recording():
        known = framework.adopt(multiply_constants(*constants), framework.device_of(left), copy=False)

    # A product of real factors stays real, even if the bias is complex.
    product_type = real_type(dtype) if dtype.kind == "c" and factor_type.kind != "c" else dtype
    result = _apply_operators(framework, contraction.network, [left, right], product_type, 1, settings, known)
    if bias is not None:
        result = framework.cast(result, dtype) + (framework.cast(bias, dtype) if bias_is_array else bias)
    return framework.activated(result, activation) if activation else result


def _as_framework_arrays(framework: Framework, values: Sequence[Array], settings: Settings) -> list[Array]:
    """Converts a call's values, which may be prepared or of other libraries, to arrays on one device."""

    def device_of(value: Array) -> Device:
        """Returns the device of the caller's array, or raises if it cannot be converted without loss."""
        if isinstance(value, Prepared):
            value = value._parts.get(" like", value._parts[""])
        if settings.accuracy == "exact":
            numpy_arrays.check_unrounded(value)
        if adapters.library_of(value) is framework:
            return framework.device_of(value)
        # This refuses a mask, a unit, a sparse array, and another framework's transformation.
        return adapters.layout_of(value).device

    device = one_device(map(device_of, values))
    # Another library's array is copied, because the framework cannot see later writes to it. Nothing ever
    # writes to the snapshot in a prepared operand.
    arrays = [
        framework.adopt(value._parts[""], device, copy=False)
        if isinstance(value, Prepared)
        else framework.adopt(value, device)
        for value in values
    ]
    return framework.side_by_side(arrays)


def _apply_operators(
    framework: Framework,
    network: Network,
    operands: list[Array],
    dtype: DType,
    alpha: complex,
    settings: Settings,
    known: Array | None = None,
) -> Array:
    """Applies ozaki's operator once for each pairwise product of the network, and returns the last result.

    If the network has one product, `known` may be its value. The operator then only attaches derivatives.
    """
    operator = framework.operator()
    tensors = [
        _with_distinct_labels(framework, operand, term)
        for operand, term in zip(operands, network.terms, strict=True)
    ]
    if not network.steps:
        one = framework.adopt(np.ones((), np.float32), framework.device_of(operands[0]))
        _operand, one = framework.side_by_side([operands[0], one])
        tensors.append((one, ()))

    products = network.steps_or_product_with_one()
    for number, product in enumerate(products, 1):
        is_last = number == len(products)
        a, a_labels = tensors[product.left]
        b, b_labels = tensors[product.right]
        letters = assign_letters(a_labels + b_labels)
        is_complex = "c" in (framework.type_of(a).kind, framework.type_of(b).kind)
        pair = Pair(
            left=spelled(a_labels, letters),
            right=spelled(b_labels, letters),
            out=spelled(product.labels, letters),
            dtype=dtype if is_last or is_complex else real_type(dtype),
            alpha=alpha if is_last else 1,
            settings=settings,
        )
        result = operator(a, b, pair) if known is None else operator(a, b, pair, known)
        tensors.append((result, product.labels))
    return result


def _with_distinct_labels(framework: Framework, operand: Array, term: Term) -> tuple[Array, Labels]:
    """Drops an operand's ignored axes, and takes the diagonal of each repeated label.

    Returns the array that is left, and its labels.
    """
    if None in term:
        ignored_axes = tuple(axis for axis, label in enumerate(term) if label is None)
        operand = framework.xp.squeeze(operand, ignored_axes)
    labels = [label for label in term if label is not None]
    letters = assign_letters(labels)
    distinct = tuple(letters)
    if len(distinct) < len(labels):
        with framework.own_types():
            operand = framework.xp.einsum(
                f"{spelled(labels, letters)}->{spelled(distinct, letters)}", operand
            )
    return operand, distinct
