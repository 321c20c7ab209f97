"""What `accuracy="exact"` asks of the fronts: no rounding on the way in, and only one on the way out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ozaki.api.call_plan import CallData, PlanStep, Signature
from ozaki.core.context import HOST
from ozaki.core.layout import EMULATED, Array, DType, Layout, real_type
from ozaki.core.settings import Settings

MOST_TERMS = 2**20  # of a product in rational arithmetic
_EXACT = 'accuracy="exact"'


def rounding_type(dtype: DType, out: Layout | None, settings: Settings) -> DType:
    """A product of type `dtype` is rounded straight to the precision of `out`."""
    if settings.accuracy != "exact" or out is None or dtype.kind not in "fc" or out.dtype.kind not in "fc":
        return dtype
    return np.result_type(real_type(out.dtype), np.complex64 if dtype.kind == "c" else np.float16)


def checks(signature: Signature, dtype: DType) -> tuple[PlanStep, ...]:
    """A step that refuses what a cast would round, if anything could be. `dtype` is the result's."""
    kinds = {
        name: layout.dtype.kind for name, layout in signature.layouts.items() if name not in ("bias", "out")
    }
    if signature.settings.accuracy != "exact" or dtype.kind not in "fcO":
        return ()
    integers = [name for name, kind in kinds.items() if kind in "iu"] * (dtype in EMULATED)
    narrow = dtype.char in "fF" and not signature.scalars.fused

    def check(call: CallData) -> None:
        objects = (entry for name in kinds if dtype.hasobject for entry in call.read(name).flat)
        if any(isinstance(entry, float | complex | np.inexact) for entry in objects):
            raise TypeError(f"{_EXACT} cannot mix floats with Python objects, such as integers past 64 bits")
        for name in integers:
            cast = (values := call.read(name)).astype(real_type(dtype) if name == "c" else float)
            if not ((cast.astype(values.dtype) == values) & (cast < np.iinfo(values.dtype).max + 1.0)).all():
                raise ValueError(f"{_EXACT} cannot take integers that {cast.dtype} would round")
        for name, value in ("alpha", call.alpha), ("beta", call.beta):
            if narrow and 0 < abs(value) < math.inf and not 2.0**-126 <= abs(value) < 2.0**128:
                raise ValueError(f"with {_EXACT}, {name} must be a power of two or in the range of {dtype}")

    return (PlanStep(check),) * bool(integers or narrow or dtype.hasobject)


def by_rationals(function: Callable[..., Any], arrays: Sequence[Array], dtype: DType, terms: int) -> Array:
    """`function(numpy, *arrays)` without error, then rounded once: for float16 and long double."""
    if terms > MOST_TERMS:
        raise ValueError(f"{_EXACT} takes float16 and long double only up to {MOST_TERMS} terms in all")
    arrays = list(map(HOST.readable, arrays))
    if not all(np.isfinite(array).all() for array in arrays):
        return np.asarray(function(np, *arrays), dtype)
    exact = np.asarray(function(np, *(np.asarray(np.frompyfunc(_Rational.of, 1, 1)(x)) for x in arrays)))
    parts = [[_nearest(x.real, dtype), _nearest(x.imag, dtype)] for x in map(_Rational.of, exact.flat)]
    result = np.array(parts, np.longdouble).view(np.clongdouble).reshape(exact.shape)
    return (result if dtype.kind == "c" else result.real).astype(dtype)


@dataclass(slots=True)
class _Rational:
    real: Fraction
    imag: Fraction

    @staticmethod
    def of(x: Any) -> "_Rational":
        x = x[()] if isinstance(x, np.ndarray) else x
        return _Rational(Fraction(*x.real.as_integer_ratio()), Fraction(*x.imag.as_integer_ratio()))

    def __add__(self, other: Any) -> "_Rational":
        return _Rational(self.real + (y := self.of(other)).real, self.imag + y.imag)

    def __mul__(self, other: Any) -> "_Rational":
        y = self.of(other)
        return _Rational(self.real * y.real - self.imag * y.imag, self.real * y.imag + self.imag * y.real)

    __radd__, __rmul__ = __add__, __mul__


def _nearest(value: Fraction, dtype: DType) -> Any:
    info, top = np.finfo(dtype), value.numerator.bit_length() - value.denominator.bit_length()
    last = max(top - (abs(value) < Fraction(2) ** top), info.minexp) - info.nmant
    return np.ldexp(np.longdouble(round(value / Fraction(2) ** last)), last)
