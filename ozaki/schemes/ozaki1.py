"""Ozaki-I: integers are cut into base-256 slices, and slices are multiplied in pairs."""

import functools
import math

from ozaki.schemes.scheme import Budget, Encoding, Form, Kinds, Scaling, Scheme, Sum

MOST_SLICES = 20

_PARTS = (Form(256, 1, 0), Form(256, 0, 1))
_SUMS: dict[Kinds, tuple[Sum, ...]] = {
    (False, False): (Sum(0, ((0, 0),), 1),),
    (False, True): (Sum(0, ((0, 0),), 1), Sum(0, ((0, 1),), 0, 1)),
    (True, False): (Sum(0, ((0, 0),), 1), Sum(0, ((1, 0),), 0, 1)),
    (True, True): (Sum(0, ((0, 0),), 1), Sum(0, ((1, 1),), -1), Sum(0, ((0, 1), (1, 0)), 0, 1)),
}


def bits_kept(slices: int) -> int:
    """One bit goes to the sign, and one to the carries between balanced digits."""
    return 8 * slices - 2


def slices_for(bits: float) -> int:
    return math.ceil((bits + 2) / 8)


@functools.cache
def _budget(slices: tuple[int, int], lowest_diagonal: int, kinds: Kinds) -> Budget:
    left, right = (Encoding(_PARTS, 1 + kind, count, 8) for kind, count in zip(kinds, slices, strict=True))
    scalings = (Scaling(1.0, False, bits_kept(count) - 1) for count in slices)
    return Budget(Scheme("ozaki1", left, right, _SUMS[kinds], lowest_diagonal), *scalings)


def triangle(slices: int, kinds: Kinds) -> Budget:
    """Only the pairs that weigh at least as much as the top slice times the last."""
    return _budget((slices, slices), slices - 1, kinds)


def rectangle(left_bits: float, right_bits: float, kinds: Kinds) -> Budget:
    """Every pair: the exact product of factors with so many bits."""
    return _budget((slices_for(left_bits), slices_for(right_bits)), 0, kinds)


def triangle_error(scheme: Scheme) -> float:
    """Bounds rounding and dropped pairs together, in units of k · 2^top(aᵢ) · 2^top(bⱼ).

    Rounding costs 8/256ˢ on each side, and each of the s − 1 lower slices misses at most 16.07/256ˢ.
    """
    slices, parts = scheme.left.digits, scheme.left.forms * scheme.right.forms
    real_products = parts / math.sqrt(min(parts, 2))  # each part's terms, and √2 for the modulus
    return real_products * 16.07 * slices / 256.0**slices
