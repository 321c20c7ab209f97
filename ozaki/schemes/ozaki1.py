"""Ozaki-I: integers are cut into base-256 digits, called slices, and the slices are multiplied in pairs."""

import functools
import math

from ozaki.schemes.scheme import Budget, Encoding, Form, Kinds, Scaling, Scheme, Sum

# A budget that drops pairs of slices has at most this many slices in each factor.
MOST_SLICES = 20

# Form 0 holds the real part of a slice, and form 1 its imaginary part.
_PARTS = (Form(256, 1, 0), Form(256, 0, 1))
_SUMS: dict[Kinds, tuple[Sum, ...]] = {
    (False, False): (Sum(0, ((0, 0),), real=1),),
    (False, True): (Sum(0, ((0, 0),), real=1), Sum(0, ((0, 1),), real=0, imag=1)),
    (True, False): (Sum(0, ((0, 0),), real=1), Sum(0, ((1, 0),), real=0, imag=1)),
    (True, True): (
        Sum(0, ((0, 0),), real=1),
        Sum(0, ((1, 1),), real=-1),
        Sum(0, ((0, 1), (1, 0)), real=0, imag=1),
    ),
}


def bits_kept(slices: int) -> int:
    """Returns how many bits of a number fit in so many slices.

    One bit goes to the sign, and one to the carries between balanced digits.
    """
    return 8 * slices - 2


def slices_for(bits: float) -> int:
    """Returns the fewest slices that keep so many bits."""
    return math.ceil((bits + 2) / 8)


@functools.cache
def _budget(slices: tuple[int, int], lowest_diagonal: int, kinds: Kinds) -> Budget:
    """Returns the budget with so many slices in each factor, whose rows are scaled to fill them."""
    left, right = (
        Encoding(_PARTS, forms=2 if is_complex else 1, digits=count, digit_bits=8)
        for is_complex, count in zip(kinds, slices, strict=True)
    )
    scalings = (Scaling(1.0, by_norm=False, octaves=bits_kept(count) - 1) for count in slices)
    return Budget(Scheme("ozaki1", left, right, _SUMS[kinds], lowest_diagonal), *scalings)


def triangle(slices: int, kinds: Kinds) -> Budget:
    """Returns the budget that drops the pairs of slices that weigh less than the top one times the last.

    The pairs that remain form a triangle in the table of all pairs.
    """
    return _budget((slices, slices), slices - 1, kinds)


def rectangle(left_bits: float, right_bits: float, kinds: Kinds) -> Budget:
    """Returns the budget that multiplies every pair of slices. It is exact for rows of so many bits."""
    return _budget((slices_for(left_bits), slices_for(right_bits)), 0, kinds)


def triangle_error(scheme: Scheme) -> float:
    """Returns a bound on what an entry loses to rounding and dropped pairs, under a scheme from `triangle`.

    The unit is k·2^top(a)·2^top(b), where top is the exponent of a row's largest part. With s slices, the
    rounding of each factor costs 8/256ˢ, and each of the s − 1 lower slices misses at most 16.07/256ˢ.
    """
    slices = scheme.left.digits
    real_products = scheme.left.forms * scheme.right.forms
    # This is g in docs/accuracy.md. The two parts of a complex result share the real products equally, and
    # the modulus of their errors is at most √2 times the larger.
    growth = real_products / math.sqrt(min(real_products, 2))
    return growth * 16.07 * slices / 256.0**slices
