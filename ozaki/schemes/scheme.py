"""One description for every way of multiplying integer matrices through bytes.

Each integer is cut into balanced digits, and each digit gives one plane of bytes for every *form*.
Products of digits with equal weight lie on one *diagonal*. A diagonal has a few *sums*, each a sum of
products of planes, and its value is a weighted total of these.

Ozaki-II has one wide digit and many forms; Ozaki-I has many 8-bit digits and one form for each part.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Kinds: TypeAlias = tuple[bool, bool]  # whether the left and the right factor are complex

INT32_TERMS = (2**31 - 1) // 128**2  # products of signed bytes that one accumulator holds
CHUNK = 128  # planes are stored, and k is split, in runs of this many columns


class Form(NamedTuple):
    """A plane holding real·Re + imag·Im, reduced by `modulus` into [128 − modulus, 128).

    Any range of signed bytes would do, but tensor cores draw less power on positive ones.
    """

    modulus: int
    real: int
    imag: int

    @property
    def conjugate(self) -> "Form":
        """The form that gives this one's plane from the conjugate number."""
        return Form(self.modulus, self.real, -self.imag % self.modulus)


class Encoding(NamedTuple):
    """The planes of one factor: the first `forms` of `family`, for each digit from the lowest up."""

    family: tuple[Form, ...]
    forms: int
    digits: int = 1
    digit_bits: int = 0
    rooted: bool = False  # for the proof's magnitudes: whether their fourth roots are taken

    @property
    def planes(self) -> int:
        return self.forms * self.digits

    def covers(self, other: "Encoding") -> bool:
        """Whether these planes include all of `other`'s."""
        return self.forms >= other.forms and self.family == other.family and self[2:] == other[2:]


class Sum(NamedTuple):
    """Σ left[a]·right[b]ᵀ over `pairs` of forms, and what it adds to each part of the result."""

    modulus: int  # 0 if the sum is kept whole
    pairs: tuple[tuple[int, int], ...]
    real: int
    imag: int = 0


class Scaling(NamedTuple):
    """Each row is scaled by the largest power of two that keeps its size within `room` · 2^`octaves`.

    The size is the 2-norm, or else the largest power of two not above any part of an entry.
    """

    row_range: float
    by_norm: bool
    octaves: int = 0  # for rooms past the range of a float

    @property
    def integer_bits(self) -> int:
        """Bits, sign included, that hold any scaled and rounded part."""
        return math.frexp(self.row_range * (1.001 if self.by_norm else 2))[1] + self.octaves + 1


@dataclass(frozen=True, eq=False)  # schemes are built once, so identity is equality
class Scheme:
    method: str
    left: Encoding
    right: Encoding
    sums: tuple[Sum, ...]
    lowest_diagonal: int = 0  # those below are dropped

    def __repr__(self) -> str:
        return f"{self.method}[{self.gemms} INT8 GEMMs]"

    @functools.cached_property
    def diagonals(self) -> range:
        return range(self.lowest_diagonal, self.left.digits + self.right.digits - 1)

    @functools.cached_property
    def planes(self) -> int:
        return len(self.diagonals) * len(self.sums)

    @functools.cached_property
    def wide(self) -> bool:
        return not self.sums[0].modulus

    @property
    def floating(self) -> bool:
        """Whether it is the proof's, whose one product of BF16 numbers costs as much as two of bytes."""
        return not self.left.family

    @property
    def sum_bytes(self) -> int:
        return 4 if self.floating else 8 if self.wide else 1

    @functools.cached_property
    def digit_bits(self) -> int:
        return max(self.left.digit_bits, self.right.digit_bits)

    @property
    def result_bits(self) -> int:
        """Bits, sign included, that hold the total of all diagonals."""
        above = (len(self.diagonals) - 1) * self.digit_bits
        return (56 if self.wide else self.product.bit_length()) + above + (above > 0)

    def digit_pairs(self, diagonal: int) -> list[tuple[int, int]]:
        return [(p, diagonal - p) for p in range(self.left.digits) if 0 <= diagonal - p < self.right.digits]

    @functools.cached_property
    def gemms(self) -> int:
        digit_pairs = sum(len(self.digit_pairs(diagonal)) for diagonal in self.diagonals)
        return digit_pairs * sum(len(each.pairs) for each in self.sums) * (1 + self.floating)

    @functools.cached_property
    def longest_k(self) -> int:
        """The most columns that can be multiplied at once without overflowing an accumulator."""
        terms = min(self.left.digits, self.right.digits) * max(len(each.pairs) for each in self.sums)
        return INT32_TERMS // terms // CHUNK * CHUNK

    @functools.cached_property
    def product(self) -> int:
        """P, the product of the moduli; 0 if the sums are wide."""
        return math.prod({each.modulus for each in self.sums})

    @functools.cached_property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """For the real and the imaginary part, the multiple of each sum that makes a diagonal (mod P)."""

        def weight(modulus: int, coefficient: int) -> int:
            if self.wide:
                return coefficient
            others = self.product // modulus
            return others * (coefficient * pow(others, -1, modulus) % modulus)

        real = tuple(weight(each.modulus, each.real) for each in self.sums)
        return real, tuple(weight(each.modulus, each.imag) for each in self.sums)

    @functools.cached_property
    def fractions(self) -> tuple[tuple[int, ...], ...]:
        """weights / P to 16 bits, from which decoding finds the multiple of P to take away."""
        return tuple(
            tuple(min(((weight << 17) // self.product + 1) // 2, 0xFFFF) for weight in part)
            for part in self.weights
        )

    @functools.cached_property
    def capacity(self) -> float:
        """The largest value of a diagonal that decodes rightly: P/2, less what `fractions` can be off by."""
        slips = [
            sum(
                max(sign * (f / 65536 - w / self.product), 0) for f, w in zip(fractions, weights, strict=True)
            )
            for fractions, weights in zip(self.fractions, self.weights, strict=True)
            for sign in (1, -1)
        ]
        return self.product * (0.499 - 255 * max(slips))

    @functools.cached_property
    def mirrored(self) -> "Scheme | None":
        """This scheme for A·Aᴴ with both factors read from A's planes, where conjugation permutes them."""
        forms = self.left.family[: self.left.forms]
        conjugates = [form.conjugate for form in forms]
        if self.left != self.right or not set(conjugates) <= set(forms):
            return None
        sums = tuple(
            each._replace(pairs=tuple((a, forms.index(conjugates[b])) for a, b in each.pairs))
            for each in self.sums
        )
        return Scheme(self.method, self.left, self.right, sums, self.lowest_diagonal)


class Budget(NamedTuple):
    """A scheme with the scales of both factors."""

    scheme: Scheme
    left: Scaling
    right: Scaling


def _magnitudes(rooted: bool) -> Budget:
    """The proof's product. Each side has one plane of magnitudes, which takes the room of two."""
    plane, unscaled = Encoding(family=(), forms=2, rooted=rooted), Scaling(1.0, False)
    return Budget(Scheme("proof", plane, plane, (Sum(0, ((0, 0),), 1),)), unscaled, unscaled)


MAGNITUDES, ROOTS = _magnitudes(False), _magnitudes(True)
