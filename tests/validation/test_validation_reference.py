"""The mpmath reference, against rational arithmetic."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from validation.families import FAMILIES, Draw
from validation.random_matrices import DTYPES
from validation.reference import Factor, true_entry

TINY = 5e-324


def truth(a, b, dtype=np.float64):
    return true_entry(Factor(np.array(a, dtype)), Factor(np.array(b, dtype)), np.dtype(dtype))


def rational_dot(a, b):
    return sum(Fraction(x) * Fraction(y) for x, y in zip(a.tolist(), b.tolist(), strict=True))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [pytest.param(x, DTYPES[kind], id=f"{kind} {x.name}") for x in FAMILIES for kind in x.kinds],
)
def test_every_family_has_its_shape_and_a_correctly_rounded_reference(family, dtype):
    a, b = family.make(Draw(np.random.default_rng(0), dtype, 7, 6, 25))
    assert (a.shape, b.shape, a.dtype, b.dtype) == ((7, 25), (25, 6), dtype, dtype)
    row, column = a[0], b[:, 2]
    real = rational_dot(row.real, column.real) - rational_dot(row.imag, column.imag)
    imaginary = rational_dot(row.real, column.imag) + rational_dot(row.imag, column.real)
    assert truth(row, column, dtype).expected == complex(float(real), float(imaginary))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1, 2.0**-53], [1, 1], 1),
        ([1 + 2.0**-52, 2.0**-53], [1, 1], 1 + 2.0**-51),
        ([1, 2.0**-53, TINY], [1, 1, TINY], 1 + 2.0**-52),
        ([1e308, TINY, -1e308], [1e308, 1, 1e308], TINY),
        ([TINY], [0.5], 0),
        ([TINY, TINY], [0.5, 2.0**-200], TINY),
        ([1e308, 1e308], [-1, -1], -math.inf),
        ([0, 1], [1, 0], 0),
    ],
)
def test_ties_and_the_ends_of_the_range(a, b, expected):
    assert truth(a, b).expected == expected


def test_single_precision_is_rounded_once():
    assert truth([1, 2.0**-24, 2.0**-80], [1, 1, 1], np.float32).expected == 1 + 2.0**-23


def test_special_values_spread_as_in_a_loop():
    assert truth([math.inf, 1], [-2, 1]).expected == -math.inf
    assert math.isnan(truth([math.inf, 1], [0, 1]).expected)
    assert math.isnan(truth([math.inf, math.inf], [1, -1]).expected)


@pytest.mark.parametrize("exponent", [0, 1000, -1070])
def test_sizes_neither_overflow_nor_vanish(exponent):
    scale = 2.0**exponent
    sizes = truth([(3 + 4j) * scale, 12 * scale], [4j * scale, -3 * scale], np.complex128).sizes
    found = [mpmath.ldexp(size, -2 * exponent) for size in (sizes.absolute, sizes.norms, sizes.fixed_point)]
    assert found == [5 * 4 + 12 * 3, 13 * 5, 12 * 7 + 17 * 4]
