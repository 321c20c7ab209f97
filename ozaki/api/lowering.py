"""A call on transformed operands, as products of pairs and the framework's own operations between them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ozaki.api.contraction import Contraction, arithmetic_type
from ozaki.api.frameworks.pair import Pair, letters
from ozaki.api.network import Term
from ozaki.api.prepared import Prepared
from ozaki.arrays import adapters, meta_tensors, numpy_arrays
from ozaki.arrays.library import Framework
from ozaki.core.job import Activation, precision
from ozaki.core.layout import Device, DType, one_device, real_type
from ozaki.core.settings import Settings


def contract(
    framework: Framework, planned: Contraction, values: Sequence[Any], settings: Settings, alpha: complex
) -> Any:
    operands = _adopted(framework, values, settings)
    own = np.result_type(*map(framework.type_of, operands))
    dtype = arithmetic_type(own, None, planned, False)
    if own.kind == "c" and dtype.kind != "c":
        raise TypeError(f"under a transformation, {own} operands cannot be cast to {dtype}")
    sums = {*planned.network.terms[0]} - {None, *planned.network.output}
    must_not_round = dtype.kind in "fc" and (sums or alpha != 1) and settings.exceeds(precision(dtype))
    if dtype.kind not in "fc" or not (planned.network.steps or must_not_round):
        with framework.own_types():
            result = planned.by_library(framework.xp, *(framework.cast(x, dtype) for x in operands))
        return result if alpha == 1 else alpha * result
    return _in_pairs(framework, planned, operands, dtype, alpha, settings)


def matmul(
    framework: Framework,
    planned: Contraction,
    values: tuple[Any, Any, Any],
    activation: Activation | None,
    settings: Settings,
    directly: Callable[[Any, Any], Any],
) -> Any:
    """`values` are a, b and the bias. The epilogue is the framework's, whose derivatives need its input."""
    *factors, bias = values
    is_array = bias is not None and type(bias) not in (bool, int, float, complex)
    a, b, *added = _adopted(framework, values[: 2 + is_array], settings)
    added = [framework.cast(x, np.dtype("f")) if "bfloat" in str(x.dtype) else x for x in added]
    own = np.result_type(framework.type_of(a), framework.type_of(b))
    dtype = own if bias is None else np.result_type(own, framework.type_of(added[0]) if added else bias)
    if activation and dtype.kind == "c":
        raise ValueError(f"{activation} needs a real result, but this one is {dtype}")
    # Where only derivatives are wanted, the product is made as without them: from prepared planes, say.
    constants = [x if isinstance(x, Prepared) else framework.constant_part(x) for x in factors]
    has_values = all(x is not None for x in constants) and not meta_tensors.is_meta(a)
    is_known = dtype == own and has_values and not framework.is_recording()
    known = framework.adopt(directly(*constants), framework.device_of(a), False) if is_known else None
    kind = dtype if own.kind == "c" or dtype.kind != "c" else real_type(dtype)
    result = _in_pairs(framework, planned, [a, b], kind, 1, settings, known)
    if bias is not None:
        result = framework.cast(result, dtype) + (framework.cast(added[0], dtype) if added else bias)
    return framework.activated(result, activation) if activation else result


def _adopted(framework: Framework, values: Sequence[Any], settings: Settings) -> list[Any]:
    """As arrays of the framework, on one device."""

    def device_of(value: Any) -> Device:
        value = value._parts.get(" like", value._parts[""]) if isinstance(value, Prepared) else value
        if settings.accuracy == "exact":
            numpy_arrays.check_unrounded(value)
        # Describing refuses a mask, a unit, a sparse array, and another framework's transformation.
        is_own = adapters.library_of(value) is framework
        return framework.device_of(value) if is_own else adapters.describe(value)[0][4]

    device = one_device(map(device_of, values))
    # The framework cannot see later writes to another library's array. A snapshot has none.
    arrays = [x._parts[""] if isinstance(x, Prepared) else x for x in values]
    adopted = [framework.adopt(x, device, copy=x is value) for x, value in zip(arrays, values, strict=True)]
    return framework.side_by_side(adopted)


def _in_pairs(
    framework: Framework,
    planned: Contraction,
    operands: list[Any],
    dtype: DType,
    alpha: complex,
    settings: Settings,
    known: Any = None,
) -> Any:
    """`known` is the result of the only product, if that has been made."""
    product, network = framework.operator(), planned.network
    tensors = [_simplified(framework, *each) for each in zip(operands, network.terms, strict=True)]
    if not network.steps:
        one = framework.adopt(np.ones((), "f"), framework.device_of(operands[0]))
        tensors.append((framework.side_by_side([operands[0], one])[1], ()))
    steps = network.steps or ((0, 1, network.output),)
    for number, (first, second, labels) in enumerate(steps, 1):
        (a, of_a), (b, of_b), last = tensors[first], tensors[second], number == len(steps)
        letter = letters(of_a + of_b)
        left, right, out = ("".join(map(letter.__getitem__, term)) for term in (of_a, of_b, labels))
        is_complex = "c" in (framework.type_of(a).kind, framework.type_of(b).kind)
        kind = dtype if last or is_complex else real_type(dtype)
        pair = Pair(left, right, out, kind, alpha if last else 1, settings)
        tensors.append((product(a, b, pair) if known is None else product(a, b, pair, known), labels))
    return tensors[-1][0]


def _simplified(framework: Framework, operand: Any, term: Term) -> tuple[Any, tuple[Any, ...]]:
    """Without the axes that broadcast, and along the diagonal of each repeated label."""
    if None in term:
        operand = framework.xp.squeeze(operand, tuple(axis for axis, x in enumerate(term) if x is None))
    letter = letters(labels := [label for label in term if label is not None])
    if len(letter) < len(labels):
        subscripts = "".join(map(letter.__getitem__, labels)), "".join(letter.values())
        with framework.own_types():
            operand = framework.xp.einsum("->".join(subscripts), operand)
    return operand, tuple(letter)
