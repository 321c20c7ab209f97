"""The budgets that are worth considering for a promise, given the summaries of the two factors.

A *ladder* is a list of budgets, cheapest first. Under Ozaki-II a budget gives each factor a *row range*,
which limits the norm of its scaled rows. A factor is not rounded at all if that range reaches its *span*.
"""

import itertools
import math
from collections.abc import Iterator

from ozaki.core.cache import cached
from ozaki.planning.proof import LEVELS, Promise, worst_case
from ozaki.planning.rows import TOTAL_EXCESS, Summary
from ozaki.schemes import ozaki1, ozaki2
from ozaki.schemes.scheme import CHUNK, Budget, Kinds, Scaling, Scheme

# A row's span fits a float64 if its highest and lowest set bits are at most this far apart.
MOST_SPAN_BITS = 940
# A factor whose span is below this leaves its partner enough extra range to matter.
NARROW_SPAN = 2.0**66
# The product of magnitudes gives a floor for budgets whose moduli multiply to at most this.
LARGEST_PROVED = 2**250
# These are the row ranges, as powers of two, that the proof from fourth roots tries. The first few add
# moduli, and each of the others is the most that some set of bands holds.
DEEP_RANGE_BITS = 132, 140, 150, 160, 169, 189, 253, 317, 381, 477

# This is the summary of a factor that every budget rounds.
NEVER_EXACT = Summary._make([math.inf] * len(Summary._fields))
# This stands for a factor that the host has not seen, whose rows are taken to be as bad as any can be.
UNSEEN = NEVER_EXACT._replace(width=2**12, inverse_norm=1)


def ordinary(promise: Promise) -> Scheme:
    """Returns the scheme that well-scaled data usually needs to keep the promise. It is only an estimate."""
    return cached(_ordinary, promise)


def _ordinary(promise: Promise) -> Scheme:
    """Computes what `ordinary` caches."""
    bits = promise.accuracy if isinstance(promise.accuracy, int) else promise.precision
    if promise.accuracy == "exact":
        bits += 24  # The last bits of a row's small entries lie below those of its largest.
    if promise.method == "ozaki1":
        if promise.accuracy == "exact":
            return ozaki1.rectangle(bits, bits, promise.kinds).scheme
        return ozaki1.triangle(ozaki1.slices_for(bits + 6), promise.kinds).scheme
    size = 4.0**bits * (0.5 if promise.accuracy in ("entrywise", "normwise") else promise.k / 8)
    count = min(ozaki2.moduli_for(size, promise.kinds), ozaki2.most_moduli(promise.kinds))
    return ozaki2.scheme(count, promise.kinds)


def ladder(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> Iterator[Budget]:
    """Yields ever larger budgets within `max_bits`, starting from one below which nothing could be proved."""
    if promise.method == "ozaki1":
        least_bits = promise.accuracy if isinstance(promise.accuracy, int) else promise.precision - 8
        for slices in range(ozaki1.slices_for(least_bits), ozaki1.MOST_SLICES + 1):
            if max_bits is None or ozaki1.bits_kept(slices) <= max_bits:
                yield ozaki1.triangle(slices, promise.kinds)
        return
    spans = _rounded_up(max(left.span, 1.0)), _rounded_up(max(right.span, 1.0))
    limits = _largest_range(left, max_bits), _largest_range(right, max_bits)
    # In a smaller range than this, rounding one factor would use up the whole tolerance, whatever its rows.
    lowest_range = 2.0 ** (promise.precision - (2 if promise.accuracy == "entrywise" else 5))
    first = ozaki2.moduli_for(math.prod(min(span, lowest_range) for span in spans), promise.kinds)
    least_left, least_right = (min(span, promise.least_range) for span in spans)
    for count in range(first, ozaki2.most_moduli(promise.kinds) + 1):
        budget = ozaki2.split_capacity(count, promise.kinds, spans, limits)
        if budget.left.row_range >= least_left and budget.right.row_range >= least_right:
            yield budget


def trial_ladder(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> tuple[Budget, ...]:
    """Returns the budgets that a proof entry by entry tries.

    They start at the ordinary budget, because lower ones seldom pass. Similar data gets the very same ladder,
    and so shares its programs.
    """
    if max_bits is None:
        left, right = (NEVER_EXACT._replace(span=_exact_range(side)) for side in (left, right))
    return cached(_trial_ladder, promise, left, right, max_bits)


def _trial_ladder(
    promise: Promise, left: Summary, right: Summary, max_bits: int | None
) -> tuple[Budget, ...]:
    """Computes what `trial_ladder` caches."""
    least_gemms = ordinary(promise).gemms
    rising = ladder(promise, left, right, max_bits)
    provable = itertools.takewhile(lambda each: each.scheme.product <= LARGEST_PROVED, rising)
    return tuple(each for each in provable if each.scheme.gemms >= least_gemms)[: LEVELS - 1]


def generic_ladder(promise: Promise) -> tuple[Budget, ...]:
    """Returns the `trial_ladder` for factors that every budget rounds, which needs no look at the data."""
    return trial_ladder(promise, NEVER_EXACT, NEVER_EXACT, None)


def deep(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> tuple[Budget, ...]:
    """Returns Ozaki-II's costliest budgets, for entries far below their rows' norms.

    They go on from where `trial_ladder`, the budgets that a trial usually tests, ends.
    """
    rising = cached(_deep, promise, _exact_range(left), _exact_range(right))
    most_bits = max_bits or math.inf
    return tuple(
        each for each in rising if max(bits_kept(each.left, left), bits_kept(each.right, right)) <= most_bits
    )


def _deep(promise: Promise, *exact_ranges: float) -> list[Budget]:
    """Returns a budget for each of `DEEP_RANGE_BITS`, but for those that cost no less than a larger one."""
    rising: list[Budget] = []
    for bits in reversed(DEEP_RANGE_BITS):
        left, right = (Scaling(min(2.0**bits, row_range), by_norm=True) for row_range in exact_ranges)
        budget = ozaki2.budget_for_size(
            left, right, left.row_range * right.row_range, promise.k, promise.kinds
        )
        if not rising or budget.scheme.gemms < rising[0].scheme.gemms:
            rising.insert(0, budget)
    return rising


def _exact_range(side: Summary) -> float:
    """Returns a power of two in whose range the factor is exact, or infinity if it is too wide to matter."""
    return 2.0 ** math.frexp(side.span)[1] if side.span < NARROW_SPAN else math.inf


def _rounded_up(row_range: float) -> float:
    """Returns a row range rounded up to three significant bits, so that similar data shares its programs."""
    fraction, exponent = math.frexp(row_range)
    return math.ldexp(math.ceil(8 * fraction), exponent - 3) if row_range < math.inf else row_range


def _largest_range(side: Summary, max_bits: int | None) -> float:
    """Returns the largest row range in which no row of the factor keeps more than `max_bits` bits."""
    if max_bits is None or not side.norm or side.width <= max_bits:
        return math.inf
    return 0.999 * 2.0 ** min(max_bits, 1000) / side.inverse_norm


def exact(promise: Promise, left: Summary, right: Summary) -> Budget:
    """Returns a budget under which neither factor is rounded, and no product of digits is dropped."""
    if promise.method == "ozaki1":
        return ozaki1.rectangle(left.width, right.width, promise.kinds)
    spans = [max(side.span, 1.0) if side.width <= MOST_SPAN_BITS else math.inf for side in (left, right)]
    # The rounded spans are preferred, unless they need another modulus.
    rounded = [_rounded_up(span) for span in spans]
    row_ranges = min(rounded, spans, key=lambda each: ozaki2.moduli_for(math.prod(each), promise.kinds))
    left_scaling, right_scaling = (
        Scaling(row_range, by_norm=True)
        if row_range < math.inf
        else Scaling(1.0, by_norm=False, octaves=int(side.width) - 1)
        for row_range, side in zip(row_ranges, (left, right), strict=True)
    )
    return ozaki2.budget_for_size(
        left_scaling, right_scaling, math.prod(row_ranges), promise.k, promise.kinds
    )


def fixed_point(promise: Promise, norms: tuple[float, float] = (math.inf, math.inf)) -> Budget:
    """Returns Ozaki-II's budget for an accuracy that is a number of bits.

    `norms` holds the `norm` of each factor's summary, if that is known. Knowing them may save moduli, and
    never changes the result.
    """
    assert isinstance(promise.accuracy, int)
    scalings = []
    largest_entry = 1.0
    for is_complex, norm in zip(promise.kinds, norms, strict=True):
        bits = promise.accuracy
        # In a long complex product, the products of rounding errors could use up the promise's slack.
        if is_complex and max(promise.k, CHUNK) > 2 ** (promise.accuracy - 2):
            bits += 1
        row_range = 2.0 ** (bits - 1)
        scalings.append(Scaling(row_range, by_norm=False))
        # These are two bounds on the norm of an integer row. No part exceeds twice the range, and rounding
        # moves each part by at most a half.
        root_of_parts = math.sqrt(2 * promise.k if is_complex else promise.k)
        largest_entry *= min(2 * row_range * root_of_parts, row_range * norm + root_of_parts / 2)
    left, right = scalings
    return ozaki2.budget_for_size(left, right, largest_entry, promise.k, promise.kinds)


def for_any_partner(promise: Promise, own: Summary) -> Budget:
    """Returns the budget to encode a prepared factor for, whose summary is `own`.

    The other factor is not known yet. It is taken to be like this one, or somewhat harder.
    """
    if promise.accuracy == "exact":
        partner = own._replace(span=max(own.span * 2**8, 2.0 ** (promise.precision + 36)))
        return exact(promise, own, partner)
    if isinstance(promise.accuracy, int) and promise.method == "ozaki2":
        return fixed_point(promise)
    rising = generic_ladder(promise)
    return next((budget for budget in rising[:3] if worst_case(promise, budget, own, own) <= 1), rising[0])


def for_unseen_data(promise: Promise) -> Budget:
    """Returns the budget for a call that is captured in a CUDA graph, and so cannot wait to see its data.

    For "entrywise" it is the ordinary budget, and the device repairs what that does not prove. For "normwise"
    it is the first that suffices for any data.
    """
    rising = generic_ladder(promise)
    if promise.accuracy == "entrywise":
        return rising[0]
    worst = UNSEEN._replace(total_per_norm=TOTAL_EXCESS * math.sqrt(promise.k))
    return next(each for each in rising if worst_case(promise, each, worst, worst) <= 1)


def for_kinds(budget: Budget, kinds: Kinds) -> Budget:
    """Returns the budget with as many slices or moduli as this one, shared evenly by such factors."""
    if budget.scheme.method == "ozaki1":
        return ozaki1.triangle(budget.scheme.left.digits, kinds)
    count = len({each.modulus for each in budget.scheme.sums})
    return ozaki2.split_capacity(count, kinds, spans=(math.inf, math.inf), limits=(math.inf, math.inf))


def bits_kept(scaling: Scaling, side: Summary) -> int:
    """Returns the most bits that any row keeps under this scaling, counted from its largest entry."""
    row_range = scaling.row_range * side.inverse_norm if scaling.by_norm else scaling.row_range
    return min(math.frexp(row_range)[1] + scaling.octaves, int(side.width))
