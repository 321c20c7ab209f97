"""Encode: scale each row, round it to integers and write planes of bytes. Kernel: encode.cu."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ozaki.cpu import panels
from ozaki.job import Factor, Planes
from ozaki.planning.rows import scale_exponents
from ozaki.schemes.scheme import Encoding
from ozaki.workspace import typed

LIMB_BITS = 32


def stored(planes: Planes) -> NDArray[np.int8]:
    """plane × matrix × row × column"""
    return typed(planes.buffer, np.int8, (planes.encoding.planes, *planes.window.shape))


def encode(factor: Factor, planes: Planes) -> None:
    out = stored(planes)
    for strip, (matrices, some_rows) in panels.strips(planes.window):
        rows = panels.records(factor.rows, factor.stack, strip)
        parts, shifts = panels.parts(factor, strip), panels.shifts(factor, strip)
        parts[:, rows["nonfinite"] != 0] = 0
        if planes.encoding.family:
            exponents = scale_exponents(rows, planes.scaling).astype(np.int32)
            integers = np.rint(np.ldexp(parts, exponents[..., None] + shifts))
            bits = planes.encoding.digit_bits or planes.scaling.integer_bits
            for plane, residues in enumerate(_residues(integers, planes.encoding, bits)):
                out[plane, matrices, some_rows] = residues
        else:
            sixteenths = panels.magnitudes(parts, 4 - rows["unit"][..., None] + shifts)
            out[0, matrices, some_rows] = np.minimum(sixteenths >> 4, 127)


def _residues(integers: NDArray[np.float64], encoding: Encoding, bits: int) -> Iterator[NDArray[np.float64]]:
    for digit in _digits(integers, encoding.digits, encoding.digit_bits):
        limbs = np.array(list(_digits(digit, -(-bits // LIMB_BITS), LIMB_BITS)))
        flat = limbs.reshape(len(limbs) * len(digit), -1)
        for modulus, *shares in encoding.family[: encoding.forms]:
            weights = [
                (share << LIMB_BITS * i) % modulus
                for i in range(len(limbs))
                for share in shares[: len(digit)]
            ]
            small = 127 - np.array(weights, float) @ flat  # below 2^44, so the quotient's floor is exact
            yield (127 - small + np.floor(small / modulus) * modulus).reshape(digit.shape[1:])


def _digits(integers: NDArray[np.float64], count: int, bits: int) -> Iterator[NDArray[np.float64]]:
    """Balanced digits from the lowest up; all but the last lie in [−base/2, base/2). Every step is exact."""
    base = 2.0**bits
    for _ in range(count - 1):
        rest = np.rint(integers / base)
        digit = integers - rest * base
        carry = digit == base / 2
        yield np.where(carry, -digit, digit)
        integers = rest + carry
    yield integers
