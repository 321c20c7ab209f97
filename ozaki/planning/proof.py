"""The inequality that decides whether a budget keeps a promise. docs/accuracy.md derives it.

The entry that row i of the left factor makes with row j of the right one is proved when

    factor_a · size_i · weight_j  +  factor_b · size_j · weight_i  ≤  floor_ij.

The left side is a bound on the entry's error, divided by the promised tolerance. The two *error factors* come
from the budget. Under Ozaki-II, a row's *size* is its 2-norm and its *weight* is at least its 1-norm, and a
term is dropped if its row is not rounded at all. Under Ozaki-I, the size is the row's leading power of two,
and the weight is k times that.

The *floor* is a lower bound on what the promise multiplies the tolerance by, such as |a|·|b| for "entrywise".
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ozaki.core.job import Gate, Trial
from ozaki.planning.rows import NORM_EXCESS, TOTAL_EXCESS, Summary
from ozaki.schemes import ozaki1
from ozaki.schemes.scheme import Budget, Kinds

# An entry has one of this many levels. A ladder is shorter, and the level after its end means unproved.
LEVELS = 32

# Repairs are priced in dot products, for each square of REPAIR_TILE × REPAIR_TILE entries of the result.
REPAIR_TILE = 32
# A square with more than CROWDED failing entries is taken to lie among others like it, which are all
# multiplied whole. It then costs TILE_DOTS.
CROWDED = 256
TILE_DOTS = 3
# Any other square costs one dot product for each failing entry, but at most FEW_REPAIRS. That is four times
# TILE_DOTS, because a line of such squares is multiplied along with three times as many that need nothing.
FEW_REPAIRS = 12
# This is the shape of the prove stage's tallies. For each level, they hold the number of entries that fail;
# the price of each square times the number of occupancy bits that both factors set there, summed; and the
# number of squares with more than FEW_REPAIRS failing entries.
TALLIES = 3, LEVELS
TALLY_BYTES = 8 * math.prod(TALLIES)

# The proof multiplies magnitudes in BF16. A row is scaled so that its largest part has the exponent TOP, and
# a nonzero magnitude under LEAST is raised to LEAST.
TOP = 44
LEAST = 2.0**-62
# The rounding in adding one term is assumed to raise a tensor core's sum by at most this share of itself.
SUM_ERROR = 2.0**-22
# For a longer k than this, that assumption would not rule out overflow.
LONGEST_SUM = 2**25
# A fourth root that is taken by quartering a float's bits is at most this many times the true one. It bounds
# (1 + f) / 2^f for f in [0, 1].
ROOT_EXCESS = 1.0615

# The left side is multiplied by this, to cover the product of the two rounding errors and the rounding of the
# inequality itself.
SLACK = 1 + 2**-7
# The moments give no usable floor if it is not above this share of the product of the rows' means.
LEAST_FLOOR_SHARE = 2**-20


class Promise(NamedTuple):
    """The error bound that a product must be proved to keep, with what the proof needs to know about it.

    Attributes:
        method: "ozaki1" or "ozaki2".
        accuracy: The caller's `accuracy`.
        precision: The bits in the significand of the result's type.
        kinds: Whether each factor is complex.
        k: The number of terms in each sum.
        least_k: The k that sets the tolerance. It is below `k` only in a group of products, whose shorter
            members are padded.
    """

    method: str
    accuracy: str | int
    precision: int
    kinds: Kinds
    k: int
    least_k: int

    @property
    def tolerance(self) -> float:
        """Returns τ, the error that is allowed before the final rounding, as a multiple of the floor."""
        if isinstance(self.accuracy, int):
            return 2.0 ** (2 - self.accuracy)
        return (4 * math.sqrt(self.least_k) - 1) * 2.0**-self.precision

    @property
    def least_range(self) -> float:
        """Returns the least row range in which Ozaki-II may round a factor.

        In a smaller one, the product of the two rounding errors could outgrow `SLACK`.
        """
        return 2.0**14 * math.sqrt(self.k)

    @property
    def least_weight(self) -> float:
        """Returns the least ratio of a row's weight to its 2-norm. The weight is the 1-norm if that is more.

        Worst-case errors go with the 1-norm and typical ones with the 2-norm. So "entrywise" has a larger
        ratio, which keeps its rms error at native's level on rows with a few large entries.
        """
        return math.sqrt(self.k) * (0.5 if self.accuracy == "entrywise" else 1 / 16)

    def bound(self, used: float) -> float | None:
        """Returns the factor proved in place of 4√k, if no entry takes more than `used` of the tolerance.

        A number of bits has no such factor, and gives None.
        """
        return None if isinstance(self.accuracy, int) else 1 + used * (4 * math.sqrt(self.least_k) - 1)

    def error_factors(self, budget: Budget) -> tuple[float, float]:
        """Returns the inequality's two error factors, factor_a and factor_b, under this budget."""
        per_tolerance = SLACK / self.tolerance
        if self.method == "ozaki1":
            # Its bound has a single term, which is split evenly between the inequality's two.
            half = ozaki1.triangle_error(budget.scheme) * per_tolerance / 2
            return half, half
        left, right = (math.sqrt(2) if is_complex else 1 for is_complex in self.kinds)
        return left * per_tolerance / budget.left.row_range, right * per_tolerance / budget.right.row_range


def worst_case(promise: Promise, budget: Budget, left: Summary, right: Summary) -> float:
    """Returns a bound on the share of its tolerance that any entry uses, from the two summaries alone.

    The budget is proved for every finite entry if this is at most 1.
    """
    if not (left.norm and right.norm):
        return 0.0
    factor_a, factor_b = promise.error_factors(budget)
    if promise.method == "ozaki2":
        # A factor whose span is within its row range is not rounded.
        if left.span <= budget.left.row_range:
            factor_a = 0.0
        if right.span <= budget.right.row_range:
            factor_b = 0.0
    size_a, weight_a = _size_and_weight(promise, left)
    size_b, weight_b = _size_and_weight(promise, right)
    error = factor_a * size_a * weight_b + factor_b * size_b * weight_a
    share = floor_share(promise.accuracy, left, right)
    if share > LEAST_FLOOR_SHARE:
        return error / share
    return math.inf if error else 0.0


def floor_share(accuracy: str | int, left: Summary, right: Summary) -> float:
    """Returns the least ratio of an entry's floor to the product of its two rows' contributions to it.

    For "entrywise" a row contributes its mean, and the floor is mean·mean − deviation·deviation. The other
    floors are plain products, so their ratio is 1.
    """
    return 1 - left.deviation_per_mean * right.deviation_per_mean if accuracy == "entrywise" else 1


def _size_and_weight(promise: Promise, side: Summary) -> tuple[float, float]:
    """Returns a factor's largest size and weight of a row, each over that row's contribution to the floor."""
    # `top`, `norm` and `total` are a row's leading power of two, 2-norm and 1-norm, over that contribution.
    if promise.accuracy == "entrywise":
        top = side.inverse_mean
        norm = side.norm_per_mean
        total = side.total_per_mean
    elif promise.accuracy == "normwise":
        top = NORM_EXCESS * side.inverse_norm
        norm = NORM_EXCESS
        total = NORM_EXCESS * side.total_per_norm
    else:
        # A number of bits needs a proof only under Ozaki-I, which uses only `top`.
        top = norm = total = math.sqrt(TOTAL_EXCESS * side.inverse_total)
    if promise.method == "ozaki1":
        return top, promise.k * top
    return norm, max(total, promise.least_weight * norm)


def trial(promise: Promise, ladder: Sequence[Budget], magnitudes: Gate | None, rooted: bool = False) -> Trial:
    """Returns the constants with which the prove stage tests each entry against a ladder, in float32.

    `magnitudes` is the gate of the product of magnitudes, or None to take the floor from the moments alone.
    If `rooted` is set, the test is made between fourth roots.
    """
    k = promise.k
    by_norm = promise.method == "ozaki2"

    def level(budget: Budget) -> tuple[float, ...]:
        # Raising a tiny error factor only makes the test stricter, and keeps it from underflowing.
        factors = (
            max(x**0.25, 2.0**-110) if rooted else max(x, 2.0**-80) for x in promise.error_factors(budget)
        )
        row_ranges = (_as_float32(side.row_range) if by_norm else 0.0 for side in (budget.left, budget.right))
        return *factors, *row_ranges

    # By Hölder's inequality, the fourth root of a sum of k terms is at least the sum of their roots over k^¾.
    share = k**-0.75 / ROOT_EXCESS**2 if rooted else 1
    # "The floor F" in docs/accuracy.md explains each factor of the unit, and the excess.
    unit = share * 4.0**-TOP * (1 - 2**-10) * math.exp(-k * SUM_ERROR) if k <= LONGEST_SUM else 0.0
    return Trial(
        ladder=tuple(map(level, ladder)),
        by_norm=by_norm,
        least_weight=promise.least_weight if by_norm else float(k),
        unit=unit,
        excess=share * 4 * k * LEAST * 2.0**-TOP,
        magnitudes=magnitudes,
        rooted=rooted,
    )


def _as_float32(row_range: float) -> float:
    """Returns a row range rounded down to a float32, which gives each row the same scale.

    A range beyond float32's is also lowered by whole powers of two, which only makes the test stricter.
    """
    fraction, exponent = math.frexp(row_range)
    return math.ldexp(math.floor(fraction * 2**24), min(exponent, 127) - 24)
