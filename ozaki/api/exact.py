"""What `accuracy="exact"` asks of the public functions: no input is rounded, and the result only once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.core.context import HOST
from ozaki.core.layout import EMULATED, Array, DType, Layout, real_type
from ozaki.core.settings import Settings

MOST_TERMS = 2**20  # A product in rational arithmetic may have at most this many terms.
_EXACT = 'accuracy="exact"'


def rounding_type(dtype: DType, out: Layout | None, settings: Settings) -> DType:
    """Returns the type that a product of type `dtype` is rounded to.

    That is `dtype`, except that an exact product goes straight to the precision of `out`, so that it is
    rounded only once.
    """
    if settings.accuracy != "exact" or out is None or dtype.kind not in "fc" or out.dtype.kind not in "fc":
        return dtype
    return np.result_type(real_type(out.dtype), np.complex64 if dtype.kind == "c" else np.float16)


def checks(signature: Signature, dtype: DType) -> tuple[PlanStep, ...]:
    """Returns a step that raises if an input of an exact call would be rounded, or none if no input could be.

    `dtype` is the type of the result.
    """
    if signature.settings.accuracy != "exact" or dtype.kind not in "fcO":
        return ()
    inputs = {name: layout for name, layout in signature.layouts.items() if name not in ("bias", "out")}
    integer_inputs = [name for name in inputs if inputs[name].dtype.kind in "iu" and dtype in EMULATED]
    has_single_scalars = dtype.char in "fF" and not signature.scalars.fused

    def check_inputs(call: CallData) -> None:
        """Raises if one of the call's arrays or scalars would be rounded."""
        if dtype.hasobject:
            for name in inputs:
                _refuse_floats(call.read(name))
        for name in integer_inputs:
            # The factors are read in double precision, but the addend c in the result's precision.
            _refuse_rounded_integers(call.read(name), real_type(dtype) if name == "c" else np.dtype(float))
        if has_single_scalars:
            _refuse_outside_single_range("alpha", call.alpha, dtype)
            _refuse_outside_single_range("beta", call.beta, dtype)

    return (PlanStep(check_inputs),) if integer_inputs or has_single_scalars or dtype.hasobject else ()


def _refuse_floats(array: Array) -> None:
    """Raises if an operand of a product of Python objects holds a floating-point number."""
    if any(isinstance(entry, float | complex | np.inexact) for entry in array.flat):
        raise TypeError(f"{_EXACT} cannot mix floats with Python objects, such as integers past 64 bits")


def _refuse_rounded_integers(integers: Array, dtype: DType) -> None:
    """Raises unless every integer of the array survives a cast to this floating-point type."""
    floats = integers.astype(dtype)
    comes_back = floats.astype(integers.dtype) == integers
    is_in_range = floats < np.iinfo(integers.dtype).max + 1.0
    if not (comes_back & is_in_range).all():
        raise ValueError(f"{_EXACT} cannot take integers that {floats.dtype} would round")


def _refuse_outside_single_range(name: str, value: complex, dtype: DType) -> None:
    """Raises if a finite scalar other than zero is too large or too small for single precision."""
    if 0 < abs(value) < math.inf and not 2.0**-126 <= abs(value) < 2.0**128:
        raise ValueError(f"with {_EXACT}, {name} must be a power of two or in the range of {dtype}")


def by_rationals(
    function: Callable[..., Array], arrays: Sequence[Array], dtype: DType, term_count: int
) -> Array:
    """Returns `function(numpy, *arrays)`, computed in rational arithmetic and then rounded once to `dtype`.

    This serves float16 and long double, which are not emulated. Arrays with an Inf or a NaN are computed in
    floating point.
    """
    if term_count > MOST_TERMS:
        raise ValueError(f"{_EXACT} takes float16 and long double only up to {MOST_TERMS} terms in all")
    arrays = [HOST.readable(array) for array in arrays]
    if not all(np.isfinite(array).all() for array in arrays):
        return np.asarray(function(np, *arrays), dtype)
    to_rationals = np.frompyfunc(_Rational.of, 1, 1)
    exact = np.asarray(function(np, *(np.asarray(to_rationals(array)) for array in arrays)))
    parts = [[_nearest(x.real, dtype), _nearest(x.imag, dtype)] for x in map(_Rational.of, exact.flat)]
    result = np.array(parts, np.longdouble).view(np.clongdouble).reshape(exact.shape)
    return (result if dtype.kind == "c" else result.real).astype(dtype)


@dataclass(slots=True)
class _Rational:
    """Represents a complex number with rational parts, whose sums and products are exact."""

    real: Fraction
    imag: Fraction

    @staticmethod
    def of(number: "_Rational | complex | Array") -> "_Rational":
        """Converts a number, or an array without axes, with no error."""
        x = number.flat[0] if isinstance(number, np.ndarray) else number
        return _Rational(Fraction(*x.real.as_integer_ratio()), Fraction(*x.imag.as_integer_ratio()))

    def __add__(self, other: "_Rational | complex") -> "_Rational":
        y = self.of(other)
        return _Rational(self.real + y.real, self.imag + y.imag)

    def __mul__(self, other: "_Rational | complex") -> "_Rational":
        y = self.of(other)
        return _Rational(self.real * y.real - self.imag * y.imag, self.real * y.imag + self.imag * y.real)

    __radd__ = __add__
    __rmul__ = __mul__


def _nearest(value: Fraction, dtype: DType) -> np.longdouble:
    """Rounds a fraction to the precision of `dtype`, with ties to even, and returns it as a long double."""
    info = np.finfo(dtype)
    # This finds the exponent of the leading bit, floor(log2(|value|)).
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    if abs(value) < Fraction(2) ** exponent:
        exponent -= 1
    last_bit = max(exponent, info.minexp) - info.nmant
    return np.ldexp(np.longdouble(round(value / Fraction(2) ** last_bit)), last_bit)
