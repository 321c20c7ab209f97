"""The reference of the encode stage, whose kernel is in encode.cu.

Integers are held in float64 here. That is exact, since none has more than 53 significant bits.
"""

from collections.abc import Iterator
from typing import TypeAlias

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
# A wide digit is cut into limbs of this many bits before it is reduced by a modulus.
LIMB_BITS = 32


def stored(planes: Planes, frame: Frame) -> NDArray[np.integer]:
    """Returns the memory of the planes as an array of plane × matrix × row × column.

    The proof's magnitudes are one plane of BF16 numbers, each held as the upper 16 bits of a float32.
    """
    if not planes.encoding.family:
        return frame.records(planes.at, np.uint16, (1, *planes.window.shape))
    return frame.records(planes.at, np.int8, (planes.encoding.planes, *planes.window.shape))


def encode(step: Encode, frame: Frame) -> None:
    """Scales each row, rounds it to integers and writes its planes of bytes, or the proof's magnitudes."""
    for panel, planes in step.sides:
        out = stored(planes, frame)
        all_records = panels.records(panel.rows, planes.window, frame)
        shifts = panels.shifts(panel, frame)
        for strip, (matrices, rows) in panels.strips(panel.view.window):
            records = all_records[matrices, rows]
            parts = panels.parts(panel, strip, frame)
            parts[:, records["nonfinite"] != 0] = 0
            if planes.encoding.family:
                exponents = scale_exponents(records, planes.scaling).astype(np.int32)[..., None] + shifts
                bits = planes.encoding.digit_bits or planes.scaling.integer_bits
                for plane, residues in enumerate(_residues(parts, exponents, planes.encoding, bits)):
                    out[plane, matrices, rows] = residues
            else:
                scaled = np.ldexp(parts, TOP - records["top"][..., None] + shifts)
                sizes = _fourth_roots(scaled) if planes.encoding.rooted else _magnitudes(scaled)
                # Dropping the lower 16 bits cuts a float32 toward zero. Only a true zero stays zero.
                bfloat16 = np.maximum(sizes, LEAST).view(np.uint32) >> 16
                out[0, matrices, rows] = np.where(parts.any(axis=0), bfloat16, 0)


def _magnitudes(parts: Floats) -> NDArray[np.float32]:
    """Returns each entry's absolute value, computed in float32 from its one or two parts."""
    if len(parts) == 1:
        return abs(parts[0].astype(np.float32))
    real, imag = parts.astype(np.float32)
    return np.sqrt(real * real + imag * imag)


def _fourth_roots(parts: Floats) -> NDArray[np.float32]:
    """Returns about 2^TOP·(x / 2^TOP)^¼ for each entry, where x is the absolute value of its larger part.

    The bits of a float are roughly its logarithm, so quartering them takes the root.
    """
    # The upper word of a float64 counts 2^20 to an octave and a float32 counts 2^23, so doubling quarters it.
    logarithm = (abs(parts).max(axis=0).view(np.int64) >> 32) - ((1023 + TOP) << 20)
    return np.maximum(2 * logarithm + ((127 + TOP) << 23), 0).astype(np.int32).view(np.float32)


def _residues(parts: Floats, exponents: NDArray[np.int32], encoding: Encoding, bits: int) -> Iterator[Floats]:
    """Yields each plane of the integers nearest to parts · 2^exponents, whose digits have `bits` bits."""
    # The digits below an entry's last bit are zeros. They are left out of its scale, which could overflow.
    zeros = np.maximum(np.frexp(parts)[1] - 53 + exponents, 0) // bits if encoding.digits > 1 else 0
    integers = np.rint(np.ldexp(parts, exponents - zeros * bits))
    for digit in _balanced_digits(integers, encoding.digits, encoding.digit_bits, zeros):
        limbs = np.array(list(_balanced_digits(digit, -(-bits // LIMB_BITS), LIMB_BITS)))
        flat = limbs.reshape(len(limbs) * len(parts), -1)
        for form in encoding.family[: encoding.forms]:
            modulus = form.modulus
            coefficients = (form.real, form.imag)[: len(parts)]
            weights = [
                (x << (LIMB_BITS * limb)) % modulus for limb in range(len(limbs)) for x in coefficients
            ]
            # The residue is 127 − (gap mod modulus). The gap is below 2^44, so the quotient's floor is exact.
            gap = 127 - np.array(weights, float) @ flat
            yield (127 - gap + np.floor(gap / modulus) * modulus).reshape(digit.shape[1:])


def _balanced_digits(
    integers: Floats, count: int, bits: int, zeros: NDArray[np.int32] | int = 0
) -> Iterator[Floats]:
    """Yields `count` digits of integers · base^zeros, from the lowest up, where the base is 2^bits.

    Each digit lies in [−base/2, base/2), except that the last takes all that remains.
    """
    base = 2.0**bits
    for number in range(count - 1):
        rest = np.rint(integers / base)
        digit = integers - rest * base
        carry = digit == base / 2
        yield np.where(number < zeros, 0, np.where(carry, -digit, digit))
        integers = np.where(number < zeros, integers, rest + carry)
    yield integers
