"""The inequality that decides whether a budget keeps a promise. docs/accuracy.md derives it.

Entry (i, j) is proved when

    factor_a · size_i · weight_j  +  factor_b · size_j · weight_i  ≤  floor_ij,

where the left side bounds the error over the promised tolerance, and `floor` bounds from below what
the promise multiplies that tolerance by. A term is dropped when its row rounds exactly.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ozaki.core.job import Gate, Trial
from ozaki.planning.rows import NORM_EXCESS, TOTAL_EXCESS, Summary
from ozaki.schemes import ozaki1
from ozaki.schemes.scheme import Budget, Kinds

LEVELS = 32  # of a ladder of budgets; the last means that none proves the entry
# Repairs are priced in dot products, square by square. A CROWDED square lies among others that are multiplied
# whole, and costs TILE_DOTS. Any other costs one for each entry, up to FEW_REPAIRS: a line of such squares
# is multiplied along with three times as many that need nothing.
REPAIR_TILE, TILE_DOTS, FEW_REPAIRS, CROWDED = 32, 3, 12, 256
# For each level: the entries that it leaves; their price, times the bits that both factors occupy there;
# and the squares that have more than FEW_REPAIRS.
TALLIES = 3, LEVELS

# The proof's product takes magnitudes in BF16, with a row's largest part at 2^TOP and no nonzero under LEAST.
TOP, LEAST = 44, 2.0**-62
SUM_ERROR = 2.0**-22  # the most by which adding one term is taken to raise a tensor core's sum, relatively
ROOT_EXCESS = 1.0615  # the most by which a root taken on the bits is too large: the maximum of (1 + f) / 2^f
LONGEST_SUM = 2**25  # past it, that margin would not rule out overflow

# Covers the product of the two rounding errors, and the rounding of this inequality itself.
SLACK = 1 + 2**-7


class Promise(NamedTuple):
    """What is to be proved, for one scheme."""

    method: str
    accuracy: str | int
    precision: int  # bits in the result type's significand
    kinds: Kinds
    k: int
    least_k: int  # below k only in a group of products

    @property
    def tolerance(self) -> float:
        """The error allowed before the final rounding, as a multiple of the floor."""
        if isinstance(self.accuracy, int):
            return 2.0 ** (2 - self.accuracy)
        return (4 * math.sqrt(self.least_k) - 1) * 2.0**-self.precision

    @property
    def least_range(self) -> float:
        """Under Ozaki-II, with less room than this the rounding errors would outgrow `SLACK`."""
        return 2.0**14 * math.sqrt(self.k)

    @property
    def least_weight(self) -> float:
        """A row weighs its 1-norm, but at least this many times its 2-norm.

        Worst-case errors go with the 1-norm and typical ones with the 2-norm, so the default's larger
        figure keeps its rms error at native's level on rows with a few large entries.
        """
        return math.sqrt(self.k) * (0.5 if self.accuracy == "entrywise" else 1 / 16)

    def bound(self, used: float) -> float | None:
        """The factor proved in place of 4√k, if no entry takes more than `used` of the tolerance."""
        return None if isinstance(self.accuracy, int) else 1 + used * (4 * math.sqrt(self.least_k) - 1)

    def factors(self, budget: Budget) -> tuple[float, float]:
        per_tolerance = SLACK / self.tolerance
        if self.method == "ozaki1":
            half = ozaki1.triangle_error(budget.scheme) * per_tolerance / 2
            return half, half
        left, right = (math.sqrt(2) if is_complex else 1 for is_complex in self.kinds)
        return left * per_tolerance / budget.left.row_range, right * per_tolerance / budget.right.row_range


def worst_case(promise: Promise, budget: Budget, left: Summary, right: Summary) -> float:
    """The most of its tolerance that any entry can use, from the maxima over rows alone."""
    if not (left.norm and right.norm):
        return 0.0
    factor_a, factor_b = promise.factors(budget)
    if promise.method == "ozaki2":
        factor_a *= left.span > budget.left.row_range
        factor_b *= right.span > budget.right.row_range
    (size_a, weight_a), (size_b, weight_b) = _per_floor(promise, left), _per_floor(promise, right)
    error = factor_a * size_a * weight_b + factor_b * size_b * weight_a
    kept = 1 - left.deviation_per_mean * right.deviation_per_mean if promise.accuracy == "entrywise" else 1
    return error / kept if kept > 2**-20 else math.inf if error else 0.0


def _per_floor(promise: Promise, side: Summary) -> tuple[float, float]:
    """The largest size and weight of a row, each over that row's share of the floor."""
    if promise.accuracy == "entrywise":
        one, norm, total = side.inverse_mean, side.norm_per_mean, side.total_per_mean
    elif promise.accuracy == "normwise":
        one, norm, total = NORM_EXCESS * side.inverse_norm, NORM_EXCESS, NORM_EXCESS * side.total_per_norm
    else:  # a number of bits, which needs a proof only under Ozaki-I
        one = norm = total = math.sqrt(TOTAL_EXCESS * side.inverse_total)
    if promise.method == "ozaki1":
        return one, promise.k * one
    return norm, max(total, promise.least_weight * norm)


def trial(promise: Promise, ladder: Sequence[Budget], magnitudes: Gate | None, rooted: bool = False) -> Trial:
    """The inequality for each entry, in numbers that a float32 holds."""
    by_norm, k = promise.method == "ozaki2", promise.k

    def level(budget: Budget) -> tuple[float, ...]:
        factors = (max(x**0.25, 2.0**-110) if rooted else max(x, 2.0**-80) for x in promise.factors(budget))
        return *factors, *(_at_most(side.row_range) * by_norm for side in budget[1:])

    # By Hölder's inequality, the fourth root of a sum of k terms is at least the sum of theirs over k^¾.
    share = k**-0.75 / ROOT_EXCESS**2 if rooted else 1
    unit = share * 4.0**-TOP * (1 - 2**-10) * math.exp(-k * SUM_ERROR) * (k <= LONGEST_SUM)
    excess, weight = share * 4 * k * LEAST * 2.0**-TOP, promise.least_weight if by_norm else float(k)
    return Trial(tuple(map(level, ladder)), by_norm, weight, unit, excess, magnitudes, rooted)


def _at_most(row_range: float) -> float:
    """A float32 that scales a row as the room does, or by some whole octaves less."""
    fraction, exponent = math.frexp(row_range)
    return math.ldexp(math.floor(fraction * 2**24), min(exponent, 127) - 24)
