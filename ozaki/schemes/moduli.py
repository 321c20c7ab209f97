"""Pairwise coprime moduli whose residues fit a byte."""

import math
from collections.abc import Iterable


def _coprime(candidates: Iterable[int]) -> tuple[int, ...]:
    chosen: list[int] = []
    for candidate in candidates:
        if all(math.gcd(candidate, modulus) == 1 for modulus in chosen):
            chosen.append(candidate)
    return tuple(chosen)


def root_of_minus_one(modulus: int) -> int | None:
    """An s with s² ≡ −1, where the modulus is odd and there is one."""
    return next((s for s in range(modulus) if modulus % 2 and (s * s + 1) % modulus == 0), None)


_DESCENDING = range(256, 1, -1)

REAL = _coprime(_DESCENDING)
# Moduli with a root of −1 come first: they take two products for a complex one, the others three.
COMPLEX = _coprime([*filter(root_of_minus_one, _DESCENDING), *_DESCENDING])
