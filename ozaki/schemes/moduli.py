"""The moduli of Ozaki-II, in the order of their use. They are pairwise coprime, and at most 256."""

import functools
import math
from collections.abc import Iterable


def _pairwise_coprime(candidates: Iterable[int]) -> tuple[int, ...]:
    """Returns each candidate that shares no factor with one chosen before it."""
    chosen: list[int] = []
    for candidate in candidates:
        if all(math.gcd(candidate, modulus) == 1 for modulus in chosen):
            chosen.append(candidate)
    return tuple(chosen)


@functools.cache
def root_of_minus_one(modulus: int) -> int | None:
    """Returns the least s with s² ≡ −1 (mod `modulus`), or None if there is none or the modulus is even."""
    if modulus % 2 == 0:
        return None
    return next((s for s in range(modulus) if (s * s + 1) % modulus == 0), None)


_DESCENDING = range(256, 1, -1)

# These serve where at least one factor is real.
REAL = _pairwise_coprime(_DESCENDING)
# These serve where both factors are complex. Moduli with a root of −1 come first, because they need two real
# products for a complex one, and the others need three.
COMPLEX = _pairwise_coprime([*filter(root_of_minus_one, _DESCENDING), *_DESCENDING])
