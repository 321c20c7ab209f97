"""One description, the *scheme*, for every way of multiplying integer matrices through bytes.

Each integer is cut into balanced digits, which lie on both sides of zero. A digit gives one byte for every
*form*, which is a combination of its real and imaginary parts modulo some number. The matrix of such bytes
is a *plane*, and one INT8 product multiplies two planes.

Products of digits with equal weight lie on one *diagonal*. A diagonal has a few *sums*, each a sum of
products of planes, and its value is a weighted total of these.

Ozaki-II has one wide digit and many forms; Ozaki-I has many 8-bit digits and one form for each part.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

# The pair says whether the left factor is complex, and whether the right one is.
Kinds: TypeAlias = tuple[bool, bool]

# An INT32 accumulator can add this many products of signed bytes without overflowing.
INT32_TERMS = (2**31 - 1) // 128**2
# A chunk is this many consecutive columns along k. Planes are stored, and k is cut, in whole chunks.
CHUNK = 128


class Form(NamedTuple):
    """What a plane holds of each digit: real·Re + imag·Im, reduced by `modulus` into [128 − modulus, 128).

    Any range of signed bytes would do, but tensor cores draw less power on positive ones.
    """

    modulus: int
    real: int
    imag: int

    @property
    def conjugate(self) -> "Form":
        """Returns the form that gives this one's plane from the conjugate number."""
        return Form(self.modulus, self.real, -self.imag % self.modulus)


class Encoding(NamedTuple):
    """The planes that one factor is turned into: one for each form of each digit, from the lowest digit up.

    Attributes:
        family: The list that the forms are taken from. It is empty for the proof's BF16 magnitudes.
        forms: How many forms are used, from the start of the family.
        digits: How many digits each integer is cut into.
        digit_bits: The width of a digit, or 0 if Ozaki-II leaves the integers whole.
        rooted: Whether the proof's magnitudes are replaced by their fourth roots.
    """

    family: tuple[Form, ...]
    forms: int
    digits: int = 1
    digit_bits: int = 0
    rooted: bool = False

    @property
    def planes(self) -> int:
        """Returns the number of planes, which is also the bytes that an encoded entry takes."""
        return self.forms * self.digits

    def covers(self, other: "Encoding") -> bool:
        """Returns whether this encoding's planes include all of the other's."""
        return self.forms >= other.forms and self._replace(forms=other.forms) == other


class Sum(NamedTuple):
    """A sum of products of planes, Σ left[a]·right[b]ᵀ, and what it adds to the result.

    Attributes:
        modulus: The number that the sum is reduced by, or 0 if it is kept whole.
        pairs: The numbers (a, b) of the left and the right form, for each product.
        real: The multiple of the sum that goes to the real part of the result.
        imag: The multiple that goes to the imaginary part.
    """

    modulus: int
    pairs: tuple[tuple[int, int], ...]
    real: int
    imag: int = 0


class Scaling(NamedTuple):
    """The rule by which a factor's rows are scaled before they are rounded to integers.

    Each row is multiplied by the largest power of two that keeps its size within `row_range` · 2^`octaves`.
    If `by_norm` is set, the size is the row's 2-norm. Otherwise it is the row's largest real or imaginary
    part, rounded down to a power of two. `octaves` allows for ranges that a float cannot hold.
    """

    row_range: float
    by_norm: bool
    octaves: int = 0

    @property
    def integer_bits(self) -> int:
        """Returns the bits, sign included, that hold any real or imaginary part once scaled and rounded."""
        largest_part = self.row_range * (1.001 if self.by_norm else 2)
        return math.frexp(largest_part)[1] + self.octaves + 1


# Each scheme is built only once, so schemes are compared by identity.
@dataclass(frozen=True, eq=False)
class Scheme:
    """A way to multiply two integer matrices: the planes of each, and the sums of products to form.

    Attributes:
        method: "ozaki1", "ozaki2", or "proof" for the product of magnitudes.
        left: The planes of the left factor.
        right: The planes of the right factor.
        sums: The sums that every diagonal has.
        lowest_diagonal: The first diagonal that is computed. Those below it are dropped.
    """

    method: str
    left: Encoding
    right: Encoding
    sums: tuple[Sum, ...]
    lowest_diagonal: int = 0

    def __repr__(self) -> str:
        return f"{self.method}[{self.gemms} INT8 GEMMs]"

    @functools.cached_property
    def diagonals(self) -> range:
        """Returns the diagonals that are computed. Left digit p times right digit q lies on number p + q."""
        return range(self.lowest_diagonal, self.left.digits + self.right.digits - 1)

    @functools.cached_property
    def planes(self) -> int:
        """Returns how many matrices the multiply stage writes: one for each sum of each diagonal."""
        return len(self.diagonals) * len(self.sums)

    @functools.cached_property
    def wide(self) -> bool:
        """Returns whether the sums are kept whole, as under Ozaki-I, and not reduced by a modulus."""
        return not self.sums[0].modulus

    @property
    def floating(self) -> bool:
        """Returns whether this is the proof's scheme, which multiplies BF16 magnitudes and not bytes."""
        return not self.left.family

    @property
    def sum_bytes(self) -> int:
        """Returns the size of one entry of a stored sum, which is a float32, an int64 or a residue."""
        if self.floating:
            return 4
        return 8 if self.wide else 1

    @functools.cached_property
    def digit_bits(self) -> int:
        """Returns the width of a digit. Each diagonal weighs 2 to this power times the one below it."""
        return max(self.left.digit_bits, self.right.digit_bits)

    @property
    def result_bits(self) -> int:
        """Returns the bits, sign included, that hold the total of all diagonals."""
        diagonal_bits = 56 if self.wide else self.product.bit_length()
        top_shift = (len(self.diagonals) - 1) * self.digit_bits
        carry = 1 if top_shift > 0 else 0
        return diagonal_bits + top_shift + carry

    def digit_pairs(self, diagonal: int) -> list[tuple[int, int]]:
        """Returns the numbers of the left and the right digit, for each product on this diagonal."""
        return [(p, diagonal - p) for p in range(self.left.digits) if 0 <= diagonal - p < self.right.digits]

    @functools.cached_property
    def gemms(self) -> int:
        """Returns the number of INT8 products. A BF16 product counts as two, since it costs as much."""
        digit_pairs = sum(len(self.digit_pairs(diagonal)) for diagonal in self.diagonals)
        products = digit_pairs * sum(len(each.pairs) for each in self.sums)
        return 2 * products if self.floating else products

    @functools.cached_property
    def longest_k(self) -> int:
        """Returns the most columns that can be multiplied at once without overflowing an accumulator."""
        terms = min(self.left.digits, self.right.digits) * max(len(each.pairs) for each in self.sums)
        return INT32_TERMS // terms // CHUNK * CHUNK

    @functools.cached_property
    def product(self) -> int:
        """Returns P, the product of the moduli, or 0 if the sums are kept whole."""
        return math.prod({each.modulus for each in self.sums})

    @functools.cached_property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """Returns what to multiply each sum by, for a diagonal's real part and then for its imaginary part.

        With moduli, these are the weights of the Chinese remainder theorem, and give the part modulo P.
        """

        def weight(modulus: int, coefficient: int) -> int:
            """Returns one sum's weight. A wide scheme has no moduli, so there it is the coefficient."""
            if self.wide:
                return coefficient
            others = self.product // modulus
            return others * (coefficient * pow(others, -1, modulus) % modulus)

        real = tuple(weight(each.modulus, each.real) for each in self.sums)
        imag = tuple(weight(each.modulus, each.imag) for each in self.sums)
        return real, imag

    @functools.cached_property
    def fractions(self) -> tuple[tuple[int, ...], ...]:
        """Returns each weight over P in units of 2⁻¹⁶, by which decoding finds the multiple of P to drop."""
        return tuple(
            tuple(min(((weight << 17) // self.product + 1) // 2, 0xFFFF) for weight in part)
            for part in self.weights
        )

    @functools.cached_property
    def capacity(self) -> float:
        """Returns the largest absolute value of a diagonal that is sure to be decoded correctly.

        That is P/2, less a margin for the rounding of `fractions`, each of which meets a residue up to 255.
        """
        one_sided_errors = [
            sum(
                max(sign * (f / 65536 - w / self.product), 0) for f, w in zip(fractions, weights, strict=True)
            )
            for fractions, weights in zip(self.fractions, self.weights, strict=True)
            for sign in (1, -1)
        ]
        return self.product * (0.499 - 255 * max(one_sided_errors))

    @functools.cached_property
    def mirrored(self) -> "Scheme | None":
        """Returns the variant of this scheme that computes A·Aᴴ from the planes of A alone.

        It exists only if both factors are encoded alike and conjugation just permutes their planes.
        """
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
    """A scheme, which sets the number of INT8 products, and two scalings, which set the bits kept."""

    scheme: Scheme
    left: Scaling
    right: Scaling


def _magnitudes_budget(rooted: bool) -> Budget:
    """Returns the budget of the proof's product of magnitudes, or of their fourth roots."""
    # Each factor has one matrix of BF16 numbers, which takes the memory of two planes of bytes.
    encoding = Encoding(family=(), forms=2, rooted=rooted)
    unscaled = Scaling(1.0, by_norm=False)
    return Budget(Scheme("proof", encoding, encoding, (Sum(0, ((0, 0),), real=1),)), unscaled, unscaled)


MAGNITUDES = _magnitudes_budget(rooted=False)
ROOTS = _magnitudes_budget(rooted=True)
