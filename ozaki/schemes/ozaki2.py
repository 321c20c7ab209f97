"""Ozaki-II: one INT8 product for each modulus, joined by the Chinese remainder theorem."""

import bisect
import functools
import itertools
import math
import operator

from ozaki.schemes import moduli, two_m
from ozaki.schemes.scheme import Budget, Encoding, Form, Kinds, Scaling, Scheme, Sum

LARGEST_PRODUCT = 2**250  # past this, bands are about as cheap as further, smaller moduli
BAND_BITS = 96

_REAL_FORMS = tuple(Form(p, 1, 0) for p in moduli.REAL)
_PART_FORMS = tuple(form for p in moduli.REAL for form in (Form(p, 1, 0), Form(p, 0, 1)))
_COMPLEX_FORMS = tuple(form for p in moduli.COMPLEX for form, _, _ in two_m.products(p))


@functools.cache
def _products(kinds: Kinds) -> list[int]:
    """P for one modulus, two moduli, and so on."""
    products = itertools.accumulate(moduli.COMPLEX if all(kinds) else moduli.REAL, operator.mul)
    return list(itertools.takewhile(lambda product: product <= LARGEST_PRODUCT, products))


def most_moduli(kinds: Kinds) -> int:
    return len(_products(kinds))


@functools.cache
def scheme(count: int, kinds: Kinds, bands: tuple[int, int] = (1, 1)) -> Scheme:
    """The scheme with `count` moduli, for integers cut into so many bands on each side."""
    if all(kinds):
        products = [product for p in moduli.COMPLEX[:count] for product in two_m.products(p)]
        sums = [Sum(form.modulus, ((i, i),), real, imag) for i, (form, real, imag) in enumerate(products)]
        sides = [(_COMPLEX_FORMS, len(sums))] * 2
    else:
        # A real factor meets each part of a complex one in turn.
        sums = [
            Sum(p, ((2 * i + part if kinds[0] else i, 2 * i + part if kinds[1] else i),), 1 - part, part)
            for i, p in enumerate(moduli.REAL[:count])
            for part in range(1 + any(kinds))
        ]
        sides = [(_PART_FORMS, 2 * count) if is_complex else (_REAL_FORMS, count) for is_complex in kinds]
    left, right = (
        Encoding(family, forms, digits, BAND_BITS if digits > 1 else 0)
        for (family, forms), digits in zip(sides, bands, strict=True)
    )
    return Scheme("ozaki2", left, right, tuple(sums))


def moduli_for(size: float, kinds: Kinds) -> int:
    """The fewest moduli that recover integers up to `size`; one more than `most_moduli` if none do."""
    count = bisect.bisect(_products(kinds), 2 * size) + 1
    return count + (count <= most_moduli(kinds) and scheme(count, kinds).capacity < size)


def shared_out(count: int, kinds: Kinds, spans: tuple[float, float], limits: tuple[float, float]) -> Budget:
    """Give each factor half the bits of `count` moduli. One that is exact with less leaves the rest.

    By Cauchy–Schwarz an entry is at most the product of the rooms.
    """
    chosen = scheme(count, kinds)
    even = math.sqrt(chosen.capacity)
    left = min(spans[0], limits[0], max(even, chosen.capacity / spans[1]))
    right = min(spans[1], limits[1], max(even, chosen.capacity / spans[0]))
    return Budget(chosen, Scaling(left, True), Scaling(right, True))


def holding(left: Scaling, right: Scaling, size: float, k: int, kinds: Kinds) -> Budget:
    """The cheapest exact product of factors so scaled, whose entries are at most `size`."""
    count = moduli_for(size, kinds)
    if count <= most_moduli(kinds):
        return Budget(scheme(count, kinds), left, right)
    bands = tuple(-(-(side.integer_bits + 1) // BAND_BITS) for side in (left, right))
    diagonal = 2 * k * min(bands) * 4.0 ** (BAND_BITS - 1)
    return Budget(scheme(moduli_for(diagonal, kinds), kinds, bands), left, right)
