"""Arrays of long integers, and their rounding to floating point. Kernel: integer.cuh.

An integer is Σ limbs[w] · 2^(32w) along the first axis. Limbs are int64 and may be of any sign and size
that leaves room for carries; the top one must have room for the sign.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Limbs: TypeAlias = NDArray[np.int64]
MASK = 2**32 - 1


def split(integer: int, count: int) -> list[int]:
    return [integer >> 32 * w & MASK for w in range(count)]


def _carried(limbs: Limbs) -> Limbs:
    for w in range(len(limbs) - 1):
        limbs[w + 1] += limbs[w] >> 32
        limbs[w] &= MASK
    return limbs


def rounded(limbs: Limbs, exponent: NDArray[np.int64], dtype: np.dtype[Any]) -> NDArray[Any]:
    """limbs · 2^exponent, rounded once to nearest even. Subnormal results and overflow included."""
    info = np.finfo(dtype)
    sign = np.where(_carried(limbs)[-1] < 0, -1, 1)
    words = _carried(limbs * sign)

    kept, passed = np.zeros((5, *sign.shape), np.int64), np.zeros_like(sign)
    padded = [passed.copy()] * 3 + list(words)
    for w, word in enumerate(words):
        passed |= padded[w]
        np.copyto(kept, [word, padded[w + 2], padded[w + 1], passed, np.full_like(word, w)], where=word != 0)
    high, middle, low, sticky, top = kept

    # The leading 61 bits, the last of them sticky.
    length = np.maximum(np.frexp(high)[1], 1).astype(np.int64)
    tail = middle << 29 | low >> 3
    head = high << 61 - length | tail >> length
    head |= (sticky | low & 7 | tail & (1 << length) - 1) != 0
    last = exponent + 32 * top + length - 61

    lost = np.clip(info.minexp - info.nmant - last, 60 - info.nmant, 62)
    mantissa = head + (1 << lost - 1) - 1 + (head >> lost & 1) >> lost
    return (np.ldexp(mantissa.astype(float), (last + lost).astype(np.int32)) * sign).astype(dtype)


def rounded_sum(limbs: Limbs, exponent: NDArray[np.int64], y: NDArray[Any], y_exponent: int) -> NDArray[Any]:
    """limbs · 2^exponent + y · 2^y_exponent, rounded once to the type of y, which is finite.

    The integer gets four more limbs on each side. A y beyond either end is moved to that end: the
    smaller term can then still only break a tie, which it does in the same direction.
    """
    fractions, exponents = np.frexp(y.astype(float))
    mantissa, sign = (np.abs(fractions) * 2.0**53).astype(np.int64), np.sign(fractions).astype(np.int64)
    y_last, highest = exponents.astype(np.int64) + y_exponent - 53, 32 * (len(limbs) + 6)
    exponent = exponent - 128
    y_leads = (mantissa != 0) & (~_carried(limbs).any(axis=0) | (y_last - exponent > highest))
    exponent = np.where(y_leads, y_last - highest, exponent)
    word, bit = np.divmod(np.clip(y_last - exponent, 0, highest), 32)

    total = np.pad(limbs, ((4, 5), (0, 0)))
    entries = np.arange(y.size)
    low, high = (mantissa & MASK) << bit, mantissa >> 32 << bit
    total[word, entries] += sign * (low & MASK)
    total[word + 1, entries] += sign * ((low >> 32) + high)
    return rounded(total, exponent, y.dtype)
