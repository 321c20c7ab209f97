"""What `accuracy="exact"` asks of the fronts: no rounding on the way in, and only one on the way out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.layout import EMULATED, Array, DType, Layout, Sizes, on_gpu, real_type
from ozaki.core.settings import Settings

MOST_TERMS = 2**20  # of a product in rational arithmetic


def rounding_type(dtype: DType, out: Layout | None, settings: Settings) -> DType:
    """A product of type `dtype` is rounded straight to the precision of `out`."""
    if settings.accuracy != "exact" or out is None or dtype.kind not in "fc" or out.dtype.kind not in "fc":
        return dtype
    return np.result_type(real_type(out.dtype), np.complex64 if dtype.kind == "c" else np.float16)


def check(call: Call, operands: dict[str, Operand], dtype: DType, scalars: tuple[complex, ...]) -> None:
    """Refuse what a cast would round. The `scalars` are alpha and beta, if they are applied in `dtype`."""
    kinds = {
        name: operand.layout.dtype.kind for name, operand in operands.items() if name not in ("bias", "out")
    }
    if "O" in kinds.values() and {"f", "c"} & {*kinds.values()}:
        raise TypeError(
            'accuracy="exact" cannot mix floats with Python objects, such as integers past 64 bits'
        )
    for name in [name for name, kind in kinds.items() if kind in "iu"] * (dtype in EMULATED):
        with call.site.operations():
            cast = (integers := call.array(operands[name])).astype(real_type(dtype) if name == "c" else float)
            if not (
                (cast.astype(integers.dtype) == integers) & (cast < np.iinfo(integers.dtype).max + 1.0)
            ).all():
                raise ValueError(f'accuracy="exact" cannot take integers that {cast.dtype} would round')
    for name, value in zip(("alpha", "beta"), scalars, strict=False):
        if dtype.char in "fF" and 0 < abs(value) < math.inf and not 2.0**-126 <= abs(value) < 2.0**128:
            raise ValueError(
                f'with accuracy="exact", {name} must be a power of two or in the range of {dtype}'
            )


def by_rationals(
    function: Callable[..., Any], arrays: Sequence[Array], dtype: DType, products: Sequence[Sizes]
) -> Array:
    """`function(numpy, *arrays)` without error, then rounded once: for float16 and long double."""
    if sum(map(math.prod, products)) > MOST_TERMS:
        raise ValueError(
            f'accuracy="exact" takes float16 and long double only up to {MOST_TERMS} terms in all'
        )
    arrays = [array.get() if on_gpu(array) else array for array in arrays]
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
