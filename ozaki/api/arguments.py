"""The flags, scalars and matrices of a call, as SciPy's BLAS wrappers take them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ozaki.api import call_plan
from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.arrays import adapters
from ozaki.core.layout import DType, Layout
from ozaki.core.settings import Settings
from ozaki.report import warn_caller

TYPES = dict(zip("sdcz", map(np.dtype, "fdFD"), strict=True))


def as_matrix(signature: Signature, name: str, dtype: DType) -> Iterator[PlanStep]:
    """A real routine sees only the real part, and objects are cast. Their layouts change to match."""
    shape, _, own = (layout := signature.layouts[name])[:3]
    if len(shape) > 2:
        raise ValueError(f"{name} must be a matrix, but has shape {shape}; matmul takes stacks")
    if own.kind == "c" and dtype.kind != "c":
        signature.layouts[name] = layout._replace(dtype=np.empty(0, own).real.dtype)
        yield PlanStep(lambda _: warn_of_imaginary_part(name))

    def cast(call: CallData) -> None:
        objects = call.arrays[name]
        if not all(hasattr(entry, "__float__") or hasattr(entry, "__complex__") for entry in objects.flat):
            raise TypeError(f"{name} must hold numbers only")
        if signature.settings.accuracy == "exact" and any(
            type(x) is int and x != float(x) for x in objects.flat
        ):
            raise ValueError('accuracy="exact" cannot take integers that float64 would round')
        _, call.addresses[name], call.arrays[name] = adapters.describe(objects.astype(dtype, order="C"))

    if own.kind == "O":
        signature.layouts[name] = Layout.packed(shape, dtype, None)
        yield PlanStep(cast)


def flag(name: str, value: Any, allowed: tuple[int, ...] = (0, 1, 2)) -> int:
    if value is not None and value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, not {value!r}")
    return int(value or 0)


def scalar(name: str, value: Any, dtype: DType, settings: Settings) -> complex:
    number = call_plan.as_number(name, value)
    if dtype.char in "fF" and (settings.accuracy != "exact" or 2.0**-126 <= abs(number) < 2.0**127):
        with np.errstate(all="ignore"):
            number = complex(np.complex64(number))  # what rounds to zero must read nothing, as zero does
    if number.imag and dtype.kind != "c":
        warn_of_imaginary_part(name)
    return number if number.imag and dtype.kind == "c" else float(number.real)


def warn_of_imaginary_part(name: str) -> None:
    message = f"Casting complex values to real discards the imaginary part of {name}"
    warn_caller(message, np.exceptions.ComplexWarning)
