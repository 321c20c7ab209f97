"""Ozaki-II: the integers are multiplied modulo several moduli, and the Chinese remainder theorem joins them.

Integers that are too long for all the moduli together are first cut into wide digits, called *bands*.
"""

import bisect
import functools
import itertools
import math
import operator

from ozaki.schemes import moduli, two_m
from ozaki.schemes.scheme import Budget, Encoding, Form, Kinds, Scaling, Scheme, Sum

# The kernels take a scheme of at most this many sums, which limits the number of moduli.
MOST_SUMS = 96
# A band has one of these widths.
BAND_BITS = 96, 128, 160

# These are the forms of a real factor, of a complex one beside a real one, and of two complex ones.
_REAL_FORMS = tuple(Form(p, 1, 0) for p in moduli.REAL)
_PART_FORMS = tuple(form for p in moduli.REAL for form in (Form(p, 1, 0), Form(p, 0, 1)))
_COMPLEX_FORMS = tuple(product.form for p in moduli.COMPLEX for product in two_m.products(p))


@functools.cache
def _products_of_moduli(kinds: Kinds) -> list[int]:
    """Returns the products P of the first one, two, three ... moduli, as far as `MOST_SUMS` allows."""
    if all(kinds):
        family = moduli.COMPLEX
        sums_per_modulus = [len(two_m.products(p)) for p in family]
    else:
        family = moduli.REAL
        sums_per_modulus = [2 if any(kinds) else 1] * len(family)
    usable = bisect.bisect(list(itertools.accumulate(sums_per_modulus)), MOST_SUMS)
    return list(itertools.accumulate(family[:usable], operator.mul))


def most_moduli(kinds: Kinds) -> int:
    """Returns the largest number of moduli that a scheme for such factors can have."""
    return len(_products_of_moduli(kinds))


@functools.cache
def scheme(count: int, kinds: Kinds, bands: tuple[int, int] = (1, 1), band_bits: int = 0) -> Scheme:
    """Returns the scheme with `count` moduli, for left and right integers that are cut into so many bands."""
    if all(kinds):
        products = [product for p in moduli.COMPLEX[:count] for product in two_m.products(p)]
        sums = [Sum(each.form.modulus, ((i, i),), each.real, each.imag) for i, each in enumerate(products)]
        sides = [(_COMPLEX_FORMS, len(sums))] * 2
    else:
        # A real factor meets the real part (0) and then the imaginary part (1) of a complex one.
        sums = []
        for i, p in enumerate(moduli.REAL[:count]):
            for part in range(2 if any(kinds) else 1):
                left_form, right_form = (2 * i + part if is_complex else i for is_complex in kinds)
                sums.append(Sum(p, ((left_form, right_form),), real=1 - part, imag=part))
        sides = [(_PART_FORMS, 2 * count) if is_complex else (_REAL_FORMS, count) for is_complex in kinds]
    left, right = (
        Encoding(family, forms, digits, band_bits if digits > 1 else 0)
        for (family, forms), digits in zip(sides, bands, strict=True)
    )
    return Scheme("ozaki2", left, right, tuple(sums))


def kinds_of(scheme: Scheme) -> Kinds:
    """Returns which of the factors of one of this module's schemes are complex."""
    return scheme.left.family != _REAL_FORMS, scheme.right.family != _REAL_FORMS


def moduli_for(size: float, kinds: Kinds) -> int:
    """Returns the fewest moduli that recover integers up to ±`size`, or `most_moduli` + 1 if none do."""
    count = bisect.bisect(_products_of_moduli(kinds), 2 * size) + 1
    # A scheme's capacity is a little under P/2.
    if count <= most_moduli(kinds) and scheme(count, kinds).capacity < size:
        return count + 1
    return count


def split_capacity(
    count: int, kinds: Kinds, spans: tuple[float, float], limits: tuple[float, float]
) -> Budget:
    """Returns the budget that shares the capacity of `count` moduli between the two factors' row ranges.

    By the Cauchy–Schwarz inequality, an entry is at most the product of the two ranges. So each factor gets
    the square root of the capacity, unless one is exact in less and leaves the rest to the other. `spans` are
    the ranges in which the factors are exact, and `limits` are the largest that they may be given.
    """
    chosen = scheme(count, kinds)
    (left_span, right_span), (left_limit, right_limit) = spans, limits
    even_share = math.sqrt(chosen.capacity)
    left = min(left_span, left_limit, max(even_share, chosen.capacity / right_span))
    right = min(right_span, right_limit, max(even_share, chosen.capacity / left_span))
    return Budget(chosen, Scaling(left, by_norm=True), Scaling(right, by_norm=True))


def budget_for_size(left: Scaling, right: Scaling, size: float, k: int, kinds: Kinds) -> Budget:
    """Returns the cheapest budget with these scalings that recovers an integer product up to ±`size`.

    If all the moduli together are too few, it cuts the integers into bands.
    """
    count = moduli_for(size, kinds)
    if count <= most_moduli(kinds):
        return Budget(scheme(count, kinds), left, right)
    banded = (_banded_scheme((left.integer_bits, right.integer_bits), bits, k, kinds) for bits in BAND_BITS)
    return Budget(min(filter(None, banded), key=lambda each: each.gemms), left, right)


def _banded_scheme(widths: tuple[int, int], band_bits: int, k: int, kinds: Kinds) -> Scheme | None:
    """Returns the scheme that cuts integers of these widths into bands, or None if the moduli are too few."""
    bands = tuple(-(-(width + 1) // band_bits) for width in widths)
    largest_term = math.prod(2.0 ** (min(width, band_bits) - 1) for width in widths)
    # A diagonal adds up to min(bands) products of k terms, and a part of a complex term is two real terms.
    count = moduli_for(2 * k * min(bands) * largest_term, kinds)
    return scheme(count, kinds, bands, band_bits) if count <= most_moduli(kinds) else None
