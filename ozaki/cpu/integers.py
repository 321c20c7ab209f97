"""Arrays of long integers, and their rounding to floating point. The kernels have the same in integer.cuh.

An integer is Σ limbs[w] · 2^(32w) along the first axis. The limbs are int64, and may have any sign and any
size that carries cannot make overflow. The top limb must have a bit to spare for the sign.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.layout import DType

Limbs: TypeAlias = NDArray[np.int64]
MASK = 2**32 - 1


def split(integer: int, count: int) -> list[int]:
    """Returns the lowest `count` 32-bit limbs of a Python integer, from the lowest up."""
    return [(integer >> (32 * w)) & MASK for w in range(count)]


def _propagate_carries(limbs: Limbs) -> Limbs:
    """Brings every limb but the top one into [0, 2^32) in place, and returns the same array."""
    for w in range(len(limbs) - 1):
        limbs[w + 1] += limbs[w] >> 32
        limbs[w] &= MASK
    return limbs


def rounded(limbs: Limbs, exponent: NDArray[np.int64], dtype: DType) -> NDArray[np.floating]:
    """Returns limbs · 2^exponent, rounded once to nearest even, also where it is subnormal or overflows."""
    info = np.finfo(dtype)
    sign = np.where(_propagate_carries(limbs)[-1] < 0, -1, 1)
    words = _propagate_carries(limbs * sign)

    # Each integer keeps its highest nonzero word, the two below that, the OR of all lower words, and the
    # index of the highest.
    kept = np.zeros((5, *sign.shape), np.int64)
    lower = np.zeros_like(sign)
    padded = [np.zeros_like(sign)] * 3 + list(words)
    for w, word in enumerate(words):
        lower |= padded[w]
        np.copyto(kept, [word, padded[w + 2], padded[w + 1], lower, np.full_like(word, w)], where=word != 0)
    high, middle, low, sticky, top_word = kept

    # The head holds the leading 61 bits. Its last bit is also set if any bit below it is.
    high_bits = np.maximum(np.frexp(high)[1], 1).astype(np.int64)
    tail = (middle << 29) | (low >> 3)
    head = (high << (61 - high_bits)) | (tail >> high_bits)
    head |= (sticky | (low & 7) | (tail & ((1 << high_bits) - 1))) != 0
    head_exponent = exponent + 32 * top_word + high_bits - 61

    # A subnormal result drops more bits than a normal one. Adding just under half a unit, and one more if the
    # last kept bit is odd, rounds to nearest even.
    dropped = np.clip(info.minexp - info.nmant - head_exponent, 60 - info.nmant, 62)
    is_odd = (head >> dropped) & 1
    mantissa = (head + (1 << (dropped - 1)) - 1 + is_odd) >> dropped
    return (np.ldexp(mantissa.astype(float), (head_exponent + dropped).astype(np.int32)) * sign).astype(dtype)


def rounded_sum(
    limbs: Limbs, exponent: NDArray[np.int64], y: NDArray[np.floating], y_exponent: int
) -> NDArray[np.floating]:
    """Returns limbs · 2^exponent + y · 2^y_exponent, rounded once to the type of y, which must be finite.

    The integer gets four more limbs below it and five above, and y is added into those. A y beyond either end
    is moved to that end. The smaller term can then still only break a tie, and does so in the same direction.
    """
    fractions, exponents = np.frexp(y.astype(float))
    mantissa = (np.abs(fractions) * 2.0**53).astype(np.int64)
    sign = np.sign(fractions).astype(np.int64)
    mantissa_exponent = exponents.astype(np.int64) + y_exponent - 53

    # From here on, `exponent` is that of the widened integer. y's last bit is at most `highest` above it.
    exponent = exponent - 128
    highest = 32 * (len(limbs) + 6)
    is_zero = ~_propagate_carries(limbs).any(axis=0)
    y_leads = (mantissa != 0) & (is_zero | (mantissa_exponent - exponent > highest))
    exponent = np.where(y_leads, mantissa_exponent - highest, exponent)
    word, bit = np.divmod(np.clip(mantissa_exponent - exponent, 0, highest), 32)

    total = np.pad(limbs, ((4, 5), (0, 0)))
    entries = np.arange(y.size)
    low = (mantissa & MASK) << bit
    high = (mantissa >> 32) << bit
    total[word, entries] += sign * (low & MASK)
    total[word + 1, entries] += sign * ((low >> 32) + high)
    return rounded(total, exponent, y.dtype)
