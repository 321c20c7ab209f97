"""These tests check the moduli, the schemes and the rounding of long integers against Python's integers."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
from oracle import nearest

from ozaki.cpu import integers
from ozaki.schemes import moduli, ozaki1, ozaki2

KINDS = [(False, False), (False, True), (True, False), (True, True)]


def test_moduli_have_the_published_products():
    bits = [round(math.log2(math.prod(moduli.REAL[:count])), 1) for count in (10, 13, 14, 15, 16, 18, 20)]
    assert bits == [79.2, 102.5, 110.2, 117.8, 125.4, 140.5, 155.4]
    assert moduli.COMPLEX[:8] == (241, 233, 229, 221, 205, 197, 193, 181)
    assert [round(math.log2(math.prod(moduli.COMPLEX[:count])), 1) for count in (15, 16)] == [111.1, 117.7]


@pytest.mark.parametrize("kinds", KINDS)
def test_every_scheme_recovers_integers_up_to_its_capacity(kinds):
    rng = random.Random(1)
    for count in range(1, ozaki2.most_moduli(kinds) + 1):
        scheme = ozaki2.scheme(count, kinds)
        assert 0.35 * scheme.product < scheme.capacity < scheme.product / 2
        for _ in range(20):
            a = (rng.choice([-1, 1]), rng.choice([-1, 1]) * kinds[0])
            largest = int(scheme.capacity) // (1 + all(kinds))
            b = tuple(
                rng.choice([-1, 1]) * (largest - rng.randrange(largest // 999 + 1)) * on
                for on in (1, kinds[1])
            )
            left, right = (
                [form.real * x[0] + form.imag * x[1] for form in side.family]
                for x, side in ((a, scheme.left), (b, scheme.right))
            )
            residues = [sum(left[i] * right[j] for i, j in each.pairs) % each.modulus for each in scheme.sums]
            for part, expected in enumerate([a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]):
                quotient = dot(residues, scheme.fractions[part]) + 2**15 >> 16
                assert dot(residues, scheme.weights[part]) - quotient * scheme.product == expected


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def test_accumulators_cannot_overflow():
    for scheme in ozaki2.scheme(14, (False, False)), ozaki1.triangle(8, (True, True)).scheme:
        terms = max(len(scheme.digit_pairs(d)) for d in scheme.diagonals) * max(
            len(s.pairs) for s in scheme.sums
        )
        assert 2**30 < terms * scheme.longest_k * 128**2 < 2**31


def awkward_integer(rng):
    """Returns an integer that mostly has long runs of ones and zeros, to put ties and carries anywhere."""
    value = sum(rng.choice([-1, 1]) << rng.randrange(150) for _ in range(rng.randrange(5)))
    return value if rng.random() < 0.8 else rng.getrandbits(150)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_integers_round_as_fractions_do(dtype):
    rng, info = random.Random(2), np.finfo(dtype)
    values = [awkward_integer(rng) for _ in range(4000)]
    ends = [info.minexp - info.nmant, 0, info.maxexp]
    exponents = np.array([rng.choice(ends) - value.bit_length() + rng.randrange(-8, 60) for value in values])
    limbs = np.array([[*integers.split(value, 5), value >> 160] for value in values]).T
    exact = [value * Fraction(2) ** int(exponent) for value, exponent in zip(values, exponents, strict=True)]
    with np.errstate(all="ignore"):
        plain = integers.rounded(limbs.copy(), exponents, np.dtype(dtype))
        scales = np.array([rng.choice([-1, -1, 2.0 ** rng.randrange(-400, 400)]) for _ in values])
        y = np.nan_to_num((plain * scales).astype(dtype))
        summed = integers.rounded_sum(limbs, exponents, y, 0)
    assert plain.tolist() == [nearest(each, dtype) for each in exact]
    assert summed.tolist() == [
        nearest(x + Fraction(each), dtype) for x, each in zip(exact, y.tolist(), strict=True)
    ]
