"""Estimates how long a caught call takes in the library, and how long with ozaki.

No choice of method follows from these figures. They only price what a run has saved, or would save.
"""

import math
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.api.arguments import TYPES
from ozaki.core import cards
from ozaki.core.job import precision
from ozaki.core.layout import DType
from ozaki.core.profile import Profile
from ozaki.core.settings import Accuracy, Settings
from ozaki.core.stack import Shape
from ozaki.hooks.preload import margins
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Request, Row
from ozaki.linalg.task import Task
from ozaki.planning import dispatch
from ozaki.planning.dispatch import Card, Work

HALF_PRODUCTS = "syrk", "herk", "trmm"
LEAST_ORDER = 128  # A solver's updates are priced down to this order.
LEAST_FITTED_ORDER = 2048  # The products of a smaller decomposition are priced at the rates of this order.
# A product whose data turns out too hard loses so long, and one reading of its factors, before it is native.
GIVING_UP_SECONDS = 100e-6
# Jacobi's SVD takes longer by this share for each decade that the singular values span, beyond a random
# matrix's.
JACOBI_SHARE_PER_DECADE = 0.13
RANDOM_DECADES = 3
# A profile's rates are those of dense random data under the power limit. In whole programs on an H200, native
# products took this share of the time that follows from them, and emulated ones this multiple.
NATIVE_SHARE, EMULATED_MULTIPLE = 0.9, 1.1


class Call(NamedTuple):
    """All that the estimates need to know of a call."""

    routine: str  # This is a key of `ROUTINES`.
    dtype: DType
    m: int
    n: int
    k: int
    batch: int
    multiply_adds: float  # These are real ones, over the whole batch.

    @staticmethod
    def of(counted: Request | Row) -> "Call":
        """Returns the call that a request describes, or the mean call of a row of the ledger."""
        work = counted.multiply_adds / counted.calls if isinstance(counted, Row) else counted.work
        routine, dtype = _ROUTINE_NAMES[counted.routine], _TYPES[counted.type]
        return Call(routine, dtype, counted.m, counted.n, counted.k, counted.batch, work)

    @property
    def is_empty(self) -> bool:
        return not self.m * self.n * self.k * self.batch

    @property
    def task_type(self) -> type[Task]:
        """The class of the solver's task, if the routine is a solver."""
        return pkgutil.resolve_name(ROUTINES[self.routine].handler)

    @property
    def task(self) -> Task:
        kind = self.task_type
        sizes = (self.k, self.m * self.n // self.k) if kind.has_sides else (self.m, self.n)
        return kind(*sizes, self.dtype, self.batch)


class Difficulty(NamedTuple):
    """Says how a call's data changes the time of its emulated products. The default is well-scaled data."""

    slowdown: float = 1  # This holds at the default accuracy, and is infinite for hopeless data.
    fill: float = 1  # This is the share of the blocks in which neither factor is all zero.
    # At the default accuracy, the GPU waits so long for the host to find a budget.
    searching_seconds: float = 0


class _Cost(NamedTuple):
    """The terms of a solver's time on a GPU. The first two do not scale with the card's rates."""

    column_seconds: float  # This is the latency of each step along the diagonal.
    entry_seconds: float  # This is for each entry of the matrix.
    products: float = 1  # It has so many times the routine's operation count in products.
    streamed: float = 0  # It takes as long as moving so many entries for each real multiply-add.
    most_rows: int = 0  # If it is given, only so many entries of a column count, from the diagonal down.


# Each pair is for real and for complex numbers. They are fitted to times on an H100 and an H200, with
# cuBLAS 13.1 and cuSOLVER 12.0. Our eigensolver's is the library's with less streaming, for single precision.
_LIBRARY_COSTS = {
    "trsm": (_Cost(0.26e-6, 0.083e-9, 0.9), _Cost(0.4e-6, 0.08e-9, 0.9)),
    "potrf": (_Cost(0.41e-6, 0.011e-9, 0.9), _Cost(0.43e-6, 0.064e-9, 0.9)),
    "getrf": (_Cost(2.35e-6, 0.185e-9, 0.9), _Cost(2.8e-6, 0.29e-9, 0.9)),
    "syevd": (_Cost(8.7e-6, 1.4e-9, 1, 0.1), _Cost(9.9e-6, 1.2e-9, 1, 0.026)),
    "geqrf": (_Cost(3.5e-6, 0.93e-9, 1.6, most_rows=20000), _Cost(4.6e-6, 1.36e-9, 1.5, most_rows=20000)),
    "orgqr": (_Cost(0.63e-6, 0.032e-9, 1.2), _Cost(0.74e-6, 0.063e-9, 1.2)),
    "gesvdj": (_Cost(42e-6, 24e-9, 1, 1.5), _Cost(58e-6, 130e-9, 1, 0.1)),
    "gesvd": (_Cost(76e-6, 7.2e-9, 1, 1.2), _Cost(82e-6, 0, 1, 0.24)),
}
_OUR_COSTS = {
    "trsm": (_Cost(0.32e-6, 0), _Cost(0.41e-6, 0.028e-9)),
    "getrf": (_Cost(1.34e-6, 0.1e-9), _Cost(1.74e-6, 0.17e-9)),
    "potrf": (_Cost(0.92e-6, 0), _Cost(1e-6, 0.016e-9)),
    "geqrf": (_Cost(4e-6, 0.1e-9, 1.5), _Cost(5.2e-6, 0.25e-9, 1.5)),
    "orgqr": (_Cost(1e-6, 0, 1.2), _Cost(1.2e-6, 0, 1.2)),
    "gesvd": (_Cost(16e-6, 1.4e-9, 5, 0.04), _Cost(18e-6, 1.2e-9, 6, 0.012)),
    "syevd": (_Cost(8.7e-6, 1.4e-9, 3, 0.075), _Cost(9.9e-6, 1.2e-9, 3, 0.019)),
}
# A routine that is missing from either table is priced as the library's LU.
_UNFITTED_COSTS = _LIBRARY_COSTS["getrf"]
# LAPACK runs at about these shares of the rate of the CPU's products.
_HOST_SHARES = {"potrf": 0.5, "getrf": 0.5, "geqrf": 0.3, "orgqr": 0.4, "gesvd": 0.12, "syevd": 0.2}
_ROUTINE_NAMES, _TYPES = tuple(ROUTINES), tuple(TYPES.values())


def host_seconds(call: Call) -> float:
    """Returns a call's time on a CPU whose products run at `dispatch.HOST_FLOPS`."""
    seconds = 0.0
    for part in _parts(call):
        share = _HOST_SHARES.get(part.task.name, 1) if ROUTINES[part.routine].is_solver else 1
        seconds += 2 * part.multiply_adds * precision(call.dtype) / 53 / (share * dispatch.HOST_FLOPS)
    return seconds


def library_seconds(call: Call, profile: Profile, decades: int = 0) -> float:
    """Returns a call's time in cuBLAS or cuSOLVER. An SVD's singular values span so many `decades`."""
    seconds = sum(_library_part(part, profile) for part in _parts(call))
    if call.routine == "gesvdj":
        seconds *= 1 + JACOBI_SHARE_PER_DECADE * max(decades - RANDOM_DECADES, 0)
    return seconds


def our_seconds(call: Call, profile: Profile, accuracy: Accuracy, difficulty: Difficulty) -> float | None:
    """Returns a call's time with ozaki, for operands on the card, or None if it would be passed on."""
    if call.is_empty or not is_taken(call, profile, accuracy):
        return None
    return sum(
        _our_part(part, profile, accuracy, difficulty)
        if is_taken(part, profile, accuracy)
        else _library_part(part, profile)
        for part in _parts(call)
    )


def is_taken(call: Call, profile: Profile, accuracy: Accuracy) -> bool:
    """Returns whether ozaki would take a call whose operands are on such a card."""
    routine = ROUTINES[call.routine]
    if not routine.is_solver:
        return dispatch.choose(profile, largest_product(call), accuracy, True)[0] != "native"
    if routine.is_decomposition and not routine.adapter:
        return False
    if margins.is_marginal(call.task, profile, accuracy):
        return False
    sheet = cards.datasheet_for(profile.name)
    capability = sheet.card.capability if sheet else (8, 0)
    card = Card(0, profile.name, capability, profile.memory, profile, "cublas", profile.multiprocessors)
    return bool(call.task.leaf_order(card, Settings(accuracy=accuracy)))


def product_seconds(profile: Profile, work: Work, accuracy: Accuracy, difficulty: Difficulty) -> float:
    """Returns a product's time by the method that ozaki would choose."""
    seconds = dispatch.estimates(profile, work, accuracy)
    if seconds.pop("native") <= min(seconds.values()):
        return native_seconds(profile, work)
    if accuracy != "entrywise":
        difficulty = Difficulty(fill=difficulty.fill)
    if difficulty.fill < work.fill:
        seconds = dispatch.estimates(profile, work._replace(fill=difficulty.fill), accuracy, False)
    emulated = min(seconds.values()) * difficulty.slowdown
    if emulated > dispatch.native_seconds(profile, work):
        return native_seconds(profile, work) + GIVING_UP_SECONDS + work.factor_bytes / profile.bandwidth
    return EMULATED_MULTIPLE * emulated + difficulty.searching_seconds


def native_seconds(profile: Profile, work: Work) -> float:
    """Returns a product's time in cuBLAS, as part of a program."""
    return dispatch.native_seconds(profile, work) * (1 if profile.has_weak_fp64 else NATIVE_SHARE)


def product(dtype: DType, m: int, n: int, k: int, batch: int = 1) -> Work:
    """Returns a product of these sizes as the cost model takes it."""
    shape = Shape(m, n, k, (batch,), ((batch,), (batch,)))
    return Work(shape, (dtype.kind == "c",) * 2, precision(dtype), column_major=True)


def largest_product(call: Call) -> Work:
    """Returns the product that a call is, or the largest update of a solver's recursion."""
    if ROUTINES[call.routine].is_solver:
        return _update(call, max(call.k // 2, 1))
    work = product(call.dtype, call.m, call.n, call.k, call.batch)
    if call.routine == "trmm":
        return work._replace(fill=0.5, triangular=True)
    return work._replace(share=0.5) if call.routine in HALF_PRODUCTS else work


def _update(call: Call, order: int) -> Work:
    """Returns a solver's update by a block of this order."""
    longer = max(call.m, call.n)
    rows = call.m * call.n // call.k if call.routine == "trsm" else max(longer // 2, longer - call.k // 2, 1)
    return product(call.dtype, rows, order, order)


def _parts(call: Call) -> Iterator[Call]:
    """Yields the call itself, or the simpler calls of which it consists."""
    if call.is_empty:
        return
    longer, work = max(call.m, call.n), call.multiply_adds
    if call.routine in ("gesv", "numpy_solve", "getri"):
        factoring = 0 if call.routine == "getri" else work * call.m / (call.m + 3 * call.n)
        if factoring:
            yield call._replace(routine="getrf", n=call.m, multiply_adds=factoring)
        yield from [call._replace(routine="trsm", multiply_adds=(work - factoring) / 2)] * 2
    elif call.routine in ("gesdd", "gesvd", "gesvdj") and longer >= 2 * call.k:  # QR reduces it to a square.
        square = work * 5 * call.k / (3 * longer + 2 * call.k)
        yield call._replace(routine="geqrf", m=longer, n=call.k, multiply_adds=(work - square) / 3)
        yield call._replace(m=call.k, n=call.k, multiply_adds=square)
    else:
        yield call


def _beside_products(call: Call, profile: Profile, cost: _Cost) -> float:
    """Returns the time that a solver spends outside its products."""
    streaming = cost.streamed * call.multiply_adds * call.dtype.itemsize / profile.bandwidth
    entries = call.k * min(call.m - call.k / 2, cost.most_rows) if cost.most_rows else call.m * call.n
    return cost.column_seconds * call.k + cost.entry_seconds * call.batch * entries + streaming


def _library_part(call: Call, profile: Profile) -> float:
    """Does `library_seconds` for a call that has no parts."""
    if not ROUTINES[call.routine].is_solver:
        return native_seconds(profile, largest_product(call))
    costs = _LIBRARY_COSTS.get(call.routine) or _LIBRARY_COSTS.get(call.task.name, _UNFITTED_COSTS)
    cost, rate = costs[call.dtype.kind == "c"], profile.fp64 if call.dtype.char in "dD" else profile.fp32
    return _beside_products(call, profile, cost) + cost.products * 2 * call.multiply_adds / rate


def _our_part(call: Call, profile: Profile, accuracy: Accuracy, difficulty: Difficulty) -> float:
    """Does `our_seconds` for a call that is taken, and has no parts."""
    routine = ROUTINES[call.routine]
    if not routine.is_solver:
        return product_seconds(profile, largest_product(call), accuracy, difficulty)
    cost = _OUR_COSTS.get(call.task.name, _UNFITTED_COSTS)[call.dtype.kind == "c"]
    accuracy = call.task.update_settings(Settings(accuracy=accuracy)).accuracy
    seconds, flops = _beside_products(call, profile, cost), cost.products * 2 * call.multiply_adds
    if routine.is_decomposition:
        typical = product(call.dtype, *[max(call.k, LEAST_FITTED_ORDER)] * 3)
        return seconds + flops / typical.flops * product_seconds(profile, typical, accuracy, difficulty)
    # The updates of order k/2, k/4, ... each have half of the work that the larger ones leave.
    for halvings in range(1, int(math.log2(call.k / LEAST_ORDER)) + 1):
        work, flops = _update(call, call.k >> halvings), flops / 2
        # Smaller updates lie nearer the diagonal, where data that is hard at all is harder still.
        nearer = difficulty._replace(slowdown=max(difficulty.slowdown, 1) ** halvings)
        seconds += flops / work.flops * product_seconds(profile, work, accuracy, nearer)
    return seconds + flops / (profile.fp64 if call.dtype.char in "dD" else profile.fp32)
