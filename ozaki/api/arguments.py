"""Checks and converts a call's flags, scalars and matrices, by the rules of SciPy's BLAS wrappers."""

import cmath
from collections.abc import Iterator

import numpy as np

from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.arrays import adapters
from ozaki.core.layout import Array, DType, Layout
from ozaki.core.settings import Settings
from ozaki.report import warn_caller

# The first letter of a BLAS routine's name gives its type.
TYPES = dict(zip("sdcz", map(np.dtype, "fdFD"), strict=True))


def as_matrix(signature: Signature, name: str, dtype: DType) -> Iterator[PlanStep]:
    """Yields the steps that make the named operand a matrix for a routine of this type.

    A real routine sees only the real part of a complex operand, and warns of that. An array of Python
    objects is cast. In both cases the operand's layout in the signature is changed to match.
    """
    layout = signature.layouts[name]
    if len(layout.shape) > 2:
        raise ValueError(f"{name} must be a matrix, but has shape {layout.shape}; matmul takes stacks")

    def cast_objects(call: CallData) -> None:
        """Replaces the call's array of objects with a copy of the routine's type."""
        objects = call.arrays[name]
        if not all(hasattr(entry, "__float__") or hasattr(entry, "__complex__") for entry in objects.flat):
            raise TypeError(f"{name} must hold numbers only")
        is_exact = signature.settings.accuracy == "exact"
        if is_exact and any(type(entry) is int and entry != float(entry) for entry in objects.flat):
            raise ValueError('accuracy="exact" cannot take integers that float64 would round')
        _key, call.addresses[name], call.arrays[name] = adapters.describe(objects.astype(dtype, order="C"))

    if layout.dtype.kind == "c" and dtype.kind != "c":
        signature.layouts[name] = layout._replace(dtype=np.empty(0, layout.dtype).real.dtype)
        yield PlanStep(lambda _call: warn_of_imaginary_part(name))
    elif layout.dtype.kind == "O":
        signature.layouts[name] = Layout.packed(layout.shape, dtype, None)
        yield PlanStep(cast_objects)


def flag(name: str, value: int | None, allowed: tuple[int, ...] = (0, 1, 2)) -> int:
    """Returns a flag as an integer, with None as 0. Raises if it is not one of the allowed values."""
    if value is not None and value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, not {value!r}")
    return int(value or 0)


def scalar(name: str, value: object, dtype: DType, settings: Settings) -> complex:
    """Returns alpha or beta as the Python number that a routine of this type uses.

    It is rounded to single precision for a routine of that precision, except that `accuracy="exact"` keeps
    a number outside that range as it is. A real routine drops an imaginary part, and warns of that.
    """
    number = as_number(name, value)
    if dtype.char in "fF" and (settings.accuracy != "exact" or 2.0**-126 <= abs(number) < 2.0**127):
        # Rounding comes first, because a scalar that rounds to zero must leave its arrays unread.
        with np.errstate(all="ignore"):
            number = complex(np.complex64(number))
    if number.imag and dtype.kind != "c":
        warn_of_imaginary_part(name)
    return number if number.imag and dtype.kind == "c" else float(number.real)


def as_number(name: str, value: object) -> complex:
    """Returns a number, or an array of one entry, as a Python number.

    An integer stays an integer, and the result is complex only if it has an imaginary part.
    """
    if type(value) is float or (type(value) is int and abs(value) < 2**53):
        return value
    try:
        entry = value if type(value) is complex else _only_entry(value)
        number = complex(entry)
        if number != entry and (number == 0 or cmath.isinf(number)):
            raise OverflowError("it is outside the range of float64")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} must be one number, not {value!r}: {error}") from None
    if isinstance(entry, int):
        return entry
    return number if number.imag else number.real


def _only_entry(value: Array) -> complex:
    """Returns the one entry of an array. Raises if it is text, or has a mask, a unit or a gradient."""
    if str(getattr(value, "dtype", "")).startswith("torch.bfloat"):
        value = value.float()  # NumPy has no such type, so the tensor could not be described.
    return adapters.array_of(value).item()


def warn_of_imaginary_part(name: str) -> None:
    """Warns that a real routine ignores the imaginary part of the named argument."""
    message = f"Casting complex values to real discards the imaginary part of {name}"
    warn_caller(message, np.exceptions.ComplexWarning)
