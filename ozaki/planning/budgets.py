"""The budgets worth considering for a promise, from the summaries of the two factors."""

import itertools
import math
from collections.abc import Iterator

from ozaki.core.cache import cached
from ozaki.planning.proof import LEVELS, Promise, worst_case
from ozaki.planning.rows import TOTAL_EXCESS, Summary
from ozaki.schemes import ozaki1, ozaki2
from ozaki.schemes.scheme import CHUNK, Budget, Kinds, Scaling, Scheme

WIDEST_SPAN = 940  # bits from a row's highest set bit to its lowest, up to which its span is a float64
NARROW_SPAN = 2.0**66  # below it, a factor that is exact leaves its partner enough room to matter
LARGEST_PROVED = 2**250  # the product of moduli up to which the magnitudes themselves give a floor
# Rooms for the trial of their roots, in bits: further moduli, and then the most that each set of bands holds.
DEEP_RANGES = 132, 140, 150, 160, 169, 189, 253, 317, 381, 477
NEVER_EXACT = Summary._make([math.inf] * len(Summary._fields))
UNSEEN = NEVER_EXACT._replace(width=2**12, inverse_norm=1)  # as bad as any rows can be


def ordinary(promise: Promise) -> Scheme:
    """The scheme that well-scaled data takes."""
    return cached(_ordinary, promise)


def _ordinary(promise: Promise) -> Scheme:
    bits = promise.accuracy if isinstance(promise.accuracy, int) else promise.precision
    if promise.accuracy == "exact":
        bits += 24
    if promise.method == "ozaki1":
        if promise.accuracy == "exact":
            return ozaki1.rectangle(bits, bits, promise.kinds).scheme
        return ozaki1.triangle(ozaki1.slices_for(bits + 6), promise.kinds).scheme
    size = 4.0**bits * (0.5 if promise.accuracy in ("entrywise", "normwise") else promise.k / 8)
    count = min(ozaki2.moduli_for(size, promise.kinds), ozaki2.most_moduli(promise.kinds))
    return ozaki2.scheme(count, promise.kinds)


def ladder(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> Iterator[Budget]:
    """Budgets in rising order, from one below which nothing could be proved."""
    if promise.method == "ozaki1":
        least = promise.accuracy if isinstance(promise.accuracy, int) else promise.precision - 8
        for slices in range(ozaki1.slices_for(least), ozaki1.MOST_SLICES + 1):
            if max_bits is None or ozaki1.bits_kept(slices) <= max_bits:
                yield ozaki1.triangle(slices, promise.kinds)
        return
    spans = _coarse(max(left.span, 1.0)), _coarse(max(right.span, 1.0))
    limits = _largest_range(left, max_bits), _largest_range(right, max_bits)
    # With less room, a factor that rounds would use up the tolerance alone, whatever its rows.
    hopeless = 2.0 ** (promise.precision - (2 if promise.accuracy == "entrywise" else 5))
    first = ozaki2.moduli_for(min(spans[0], hopeless) * min(spans[1], hopeless), promise.kinds)
    least_left, least_right = min(spans[0], promise.least_range), min(spans[1], promise.least_range)
    for count in range(first, ozaki2.most_moduli(promise.kinds) + 1):
        budget = ozaki2.shared_out(count, promise.kinds, spans, limits)
        if budget.left.row_range >= least_left and budget.right.row_range >= least_right:
            yield budget


def for_trials(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> tuple[Budget, ...]:
    """The ladder from the ordinary budget up; lower levels seldom pass. Like data gets the very same one."""
    if max_bits is None:
        left, right = (NEVER_EXACT._replace(span=_exact_range(side)) for side in (left, right))
    return cached(_from_ordinary, promise, left, right, max_bits)


def _from_ordinary(
    promise: Promise, left: Summary, right: Summary, max_bits: int | None
) -> tuple[Budget, ...]:
    usual, rising = ordinary(promise).gemms, ladder(promise, left, right, max_bits)
    provable = itertools.takewhile(lambda each: each.scheme.product <= LARGEST_PROVED, rising)
    return tuple(each for each in provable if each.scheme.gemms >= usual)[: LEVELS - 1]


def deep(promise: Promise, left: Summary, right: Summary, max_bits: int | None) -> tuple[Budget, ...]:
    """Ozaki-II's budgets past those, for entries far below their rows' norms."""
    rising = cached(_deep, promise, _exact_range(left), _exact_range(right))
    most = max_bits or math.inf
    return tuple(x for x in rising if max(bits_kept(x.left, left), bits_kept(x.right, right)) <= most)


def _deep(promise: Promise, *exact_ranges: float) -> list[Budget]:
    rising: list[Budget] = []
    for bits in reversed(DEEP_RANGES):
        a, b = (Scaling(min(2.0**bits, row_range), True) for row_range in exact_ranges)
        budget = ozaki2.holding(a, b, a.row_range * b.row_range, promise.k, promise.kinds)
        if not rising or budget.scheme.gemms < rising[0].scheme.gemms:
            rising.insert(0, budget)
    return rising


def _exact_range(side: Summary) -> float:
    return 2.0 ** math.frexp(side.span)[1] if side.span < NARROW_SPAN else math.inf


def _coarse(row_range: float) -> float:
    """Rounded up to three bits, so that like data shares its programs."""
    fraction, exponent = math.frexp(row_range)
    return math.ldexp(math.ceil(8 * fraction), exponent - 3) if row_range < math.inf else row_range


def _largest_range(side: Summary, max_bits: int | None) -> float:
    if max_bits is None or not side.norm or side.width <= max_bits:
        return math.inf
    return 0.999 * 2.0 ** min(max_bits, 1000) / side.inverse_norm


def exact(promise: Promise, left: Summary, right: Summary) -> Budget:
    """The budget under which nothing is rounded or dropped."""
    if promise.method == "ozaki1":
        return ozaki1.rectangle(left.width, right.width, promise.kinds)
    spans = [max(side.span, 1.0) if side.width <= WIDEST_SPAN else math.inf for side in (left, right)]
    coarse = list(map(_coarse, spans))
    row_ranges = min(coarse, spans, key=lambda each: ozaki2.moduli_for(math.prod(each), promise.kinds))
    a, b = (
        Scaling(row_range, True) if row_range < math.inf else Scaling(1.0, False, int(side.width) - 1)
        for row_range, side in zip(row_ranges, (left, right), strict=True)
    )
    return ozaki2.holding(a, b, math.prod(row_ranges), promise.k, promise.kinds)


def fixed_point(promise: Promise, norms: tuple[float, float] = (math.inf, math.inf)) -> Budget:
    """Ozaki-II for a number of bits. Known row norms may save moduli, and never change the result."""
    assert isinstance(promise.accuracy, int)
    scalings, size = [], 1.0
    for is_complex, norm in zip(promise.kinds, norms, strict=True):
        # In a long complex product, the products of rounding errors could use up the promise's slack.
        spare = is_complex and max(promise.k, CHUNK) > 2 ** (promise.accuracy - 2)
        row_range = 2.0 ** (promise.accuracy - 1 + spare)
        root = math.sqrt(promise.k * (1 + is_complex))
        scalings.append(Scaling(row_range, False))
        size *= min(2 * row_range * root, row_range * norm + root / 2)
    return ozaki2.holding(scalings[0], scalings[1], size, promise.k, promise.kinds)


def for_any_partner(promise: Promise, own: Summary) -> Budget:
    """What to encode a prepared factor for: a partner like itself, or a somewhat harder one."""
    if promise.accuracy == "exact":
        return exact(promise, own, own._replace(span=max(own.span * 2**8, 2.0 ** (promise.precision + 36))))
    if isinstance(promise.accuracy, int) and promise.method == "ozaki2":
        return fixed_point(promise)
    rising = for_trials(promise, NEVER_EXACT, NEVER_EXACT, None)
    return next((budget for budget in rising[:3] if worst_case(promise, budget, own, own) <= 1), rising[0])


def for_unseen_data(promise: Promise) -> Budget:
    """For a captured call: the ordinary budget; or if it is normwise, one that suffices for any data."""
    rising = for_trials(promise, NEVER_EXACT, NEVER_EXACT, None)
    if promise.accuracy == "entrywise":
        return rising[0]
    worst = UNSEEN._replace(total_per_norm=TOTAL_EXCESS * math.sqrt(promise.k))
    return next(each for each in rising if worst_case(promise, each, worst, worst) <= 1)


def of_kinds(budget: Budget, kinds: Kinds) -> Budget:
    """The evenly shared budget of the same size, for factors of other kinds."""
    if budget.scheme.method == "ozaki1":
        return ozaki1.triangle(budget.scheme.left.digits, kinds)
    count = len({each.modulus for each in budget.scheme.sums})
    return ozaki2.shared_out(count, kinds, (math.inf, math.inf), (math.inf, math.inf))


def bits_kept(scaling: Scaling, side: Summary) -> int:
    """The most bits that any row keeps, counted from its largest entry."""
    row_range = scaling.row_range * side.inverse_norm if scaling.by_norm else scaling.row_range
    return min(math.frexp(row_range)[1] + scaling.octaves, int(side.width))
