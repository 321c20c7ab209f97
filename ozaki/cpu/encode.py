"""Encode: scale each row, round it to integers and write planes of bytes. Kernel: encode.cu."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import Frame
from ozaki.core.job import Planes
from ozaki.core.steps import Encode
from ozaki.cpu import panels
from ozaki.planning.proof import LEAST, TOP
from ozaki.planning.rows import scale_exponents
from ozaki.schemes.scheme import Encoding

Floats: TypeAlias = NDArray[np.float64]
LIMB_BITS = 32


def stored(planes: Planes, frame: Frame) -> NDArray[Any]:
    """plane × matrix × row × column. Magnitudes are the upper halves of floats."""
    if not planes.encoding.family:
        return frame.records(planes.at, np.uint16, (1, *planes.window.shape))
    return frame.records(planes.at, np.int8, (planes.encoding.planes, *planes.window.shape))


def encode(step: Encode, frame: Frame) -> None:
    for panel, planes in step.sides:
        out, records = stored(planes, frame), panels.records(panel.rows, planes.window, frame)
        for strip, (matrices, some_rows) in panels.strips(panel.view.window):
            rows = records[matrices, some_rows]
            parts, shifts = panels.parts(panel, strip, frame), panels.shifts(panel, frame)
            parts[:, rows["nonfinite"] != 0] = 0
            if planes.encoding.family:
                exponents = scale_exponents(rows, planes.scaling).astype(np.int32)[..., None] + shifts
                bits = planes.encoding.digit_bits or planes.scaling.integer_bits
                for plane, residues in enumerate(_residues(parts, exponents, planes.encoding, bits)):
                    out[plane, matrices, some_rows] = residues
            else:
                x = np.ldexp(parts, TOP - rows["top"][..., None] + shifts)
                sizes = _roots(x) if planes.encoding.rooted else _moduli(x.astype(np.float32))
                out[0, matrices, some_rows] = np.maximum(sizes, LEAST).view("u4") * parts.any(axis=0) >> 16


def _moduli(x: NDArray[np.float32]) -> NDArray[np.float32]:
    return abs(x[0]) if len(x) == 1 else np.sqrt(x[0] * x[0] + x[1] * x[1])


def _roots(x: Floats) -> NDArray[np.float32]:
    """About 2^TOP times the fourth root of the larger part over 2^TOP, as bits are about a logarithm."""
    logarithm = (abs(x).max(axis=0).view("i8") >> 32) - (1023 + TOP << 20)
    return np.maximum(2 * logarithm + (127 + TOP << 23), 0).astype("i4").view("f4")


def _residues(parts: Floats, exponents: NDArray[np.int32], encoding: Encoding, bits: int) -> Iterator[Floats]:
    # The digits below an entry's last bit are left out of its scale, which could otherwise overflow.
    zeros = np.maximum(np.frexp(parts)[1] - 53 + exponents, 0) // bits if encoding.digits > 1 else 0
    integers, count = np.rint(np.ldexp(parts, exponents - zeros * bits)), len(parts)
    for digit in _digits(integers, encoding.digits, encoding.digit_bits, zeros):
        limbs = np.array(list(_digits(digit, -(-bits // LIMB_BITS), LIMB_BITS)))
        flat = limbs.reshape(len(limbs) * count, -1)
        for modulus, *shares in encoding.family[: encoding.forms]:
            weights = [(x << LIMB_BITS * i) % modulus for i in range(len(limbs)) for x in shares[:count]]
            small = 127 - np.array(weights, float) @ flat  # below 2^44, so the quotient's floor is exact
            yield (127 - small + np.floor(small / modulus) * modulus).reshape(digit.shape[1:])


def _digits(integers: Floats, count: int, bits: int, zeros: Any = 0) -> Iterator[Floats]:
    """Balanced digits from the lowest up, after so many zeros. All but the last lie in [−base/2, base/2)."""
    base = 2.0**bits
    for number in range(count - 1):
        rest = np.rint(integers / base)
        digit = integers - rest * base
        carry = digit == base / 2
        yield np.where(number < zeros, 0, np.where(carry, -digit, digit))
        integers = np.where(number < zeros, integers, rest + carry)
    yield integers
