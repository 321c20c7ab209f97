"""What `accuracy="exact"` asks of the fronts: no rounding on the way in, and only one on the way out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.layout import EMULATED, Array, DType, on_gpu, real_type
from ozaki.core.settings import Settings

MOST_TERMS = 2**20  # of a product in rational arithmetic


def rounding_type(dtype: DType, out: DType | None, settings: Settings) -> DType:
    """A product of type `dtype` is rounded straight to the precision of `out`."""
    if settings.accuracy != "exact" or out is None or dtype.kind not in "fc" or out.kind not in "fc":
        return dtype
    return np.result_type(real_type(out), np.complex64) if dtype.kind == "c" else real_type(out)


def needs_rationals(dtype: DType, settings: Settings) -> bool:
    """For float16 and long double, which decode cannot round to."""
    return settings.accuracy == "exact" and dtype.kind in "fc" and dtype not in EMULATED


def check_operands(call: Call, operands: Iterable[Operand], dtype: Any = float) -> None:
    """Refuse integers that would be rounded as they are cast."""
    operands = list(operands)
    kinds = {each.layout.dtype.kind for each in operands}
    if "O" in kinds and kinds & {"f", "c"}:
        raise TypeError(
            'accuracy="exact" cannot mix floats with Python objects, such as integers past 64 bits'
        )
    for operand in operands:
        own = operand.layout.dtype
        if own.kind in "iu" and 8 * own.itemsize > np.finfo(dtype).nmant:
            with call.site.operations():
                cast = (integers := call.array(operand)).astype(dtype)
                if not ((cast.astype(own) == integers) & (cast < float(np.iinfo(own).max + 1))).all():
                    raise ValueError(
                        f'accuracy="exact" cannot take integers that {np.dtype(dtype)} would round'
                    )


def check_scalars(dtype: DType, **scalars: complex) -> None:
    """For an alpha and beta that are applied after the rounding, in the result's type."""
    info = np.finfo(dtype)
    for name, value in scalars.items():
        if (
            info.bits < 64
            and 0 < abs(value) < np.inf
            and not float(info.tiny) <= abs(value) <= float(info.max)
        ):
            raise ValueError(
                f'with accuracy="exact", {name} must be a power of two or within the range of {dtype}'
            )


def by_rationals(
    call: Call, function: Callable[..., Any], arrays: Sequence[Array], dtype: DType, terms: int
) -> Array:
    """NumPy's `function` of the arrays, without error, and then rounded once."""
    if terms > MOST_TERMS:
        raise ValueError(
            f'accuracy="exact" rounds to {dtype} only in products of up to {MOST_TERMS} terms: use float32 or float64'
        )
    arrays = [array.get() if on_gpu(array) else array for array in arrays]
    if all(np.isfinite(array).all() for array in arrays):
        exact = function(*(np.asarray(np.frompyfunc(_Rational.of, 1, 1)(array)) for array in arrays))
        result = np.empty(np.shape(exact), dtype)
        for index, value in np.ndenumerate(exact):
            result.real[index] = _nearest(_Rational.of(value).real, dtype)
            if dtype.kind == "c":
                result.imag[index] = _nearest(_Rational.of(value).imag, dtype)
    else:
        result = np.asarray(function(*arrays), dtype)
    return call.site.xp.asarray(result)


@dataclass(slots=True)
class _Rational:
    """A complex one."""

    real: Fraction
    imag: Fraction

    @staticmethod
    def of(x: Any) -> _Rational:
        if isinstance(x, _Rational):
            return x
        return _Rational(Fraction(*x.real.as_integer_ratio()), Fraction(*x.imag.as_integer_ratio()))

    def __add__(self, other: Any) -> _Rational:
        return _Rational(self.real + (y := self.of(other)).real, self.imag + y.imag)

    def __mul__(self, other: Any) -> _Rational:
        y = self.of(other)
        return _Rational(self.real * y.real - self.imag * y.imag, self.real * y.imag + self.imag * y.real)

    __radd__, __rmul__ = __add__, __mul__


def _nearest(value: Fraction, dtype: DType) -> Any:
    info, top = np.finfo(dtype), value.numerator.bit_length() - value.denominator.bit_length()
    last = max(top - (abs(value) < Fraction(2) ** top), info.minexp) - info.nmant
    return np.ldexp(np.longdouble(round(value / Fraction(2) ** last)), last)
