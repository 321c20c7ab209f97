"""Estimates what a run's calls would gain, if their data is well scaled."""

import math
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from ozaki.api.arguments import TYPES
from ozaki.core.cache import cached
from ozaki.core.job import precision
from ozaki.core.layout import DType
from ozaki.core.profile import Profile
from ozaki.core.settings import Accuracy, Settings
from ozaki.core.stack import Shape
from ozaki.cuda import availability
from ozaki.hooks.preload.routines import ROUTINES, listed_as
from ozaki.hooks.preload.structs import Outcome, Request, Row, fitted
from ozaki.planning import dispatch
from ozaki.planning.dispatch import Card, Work
from ozaki.report import Report

HALF_PRODUCTS = "syrk", "herk", "trmm"
NO_UPDATE = "it has no update large enough to emulate"
LEAST_ORDER = 128  # A solver's updates are priced down to this order.
LEAST_FITTED_ORDER = 2048  # A smaller decomposition is priced at the rates of this order.
COMPLEX_SLOWDOWN = 1.5  # Outside its products, a decomposition takes so much longer for complex numbers.


class _Cost(NamedTuple):
    """The rough cost of a decomposition, for each multiply-add in the count of a real one by LAPACK.

    The times are those spent outside products. They come from an H200 at orders from 2048 to 8192, are in
    units of that card's native multiply-add, and are taken to be the same on any card.
    """

    library_time: float
    our_time: float
    our_multiply_adds: float


_COSTS = {
    "geqrf": _Cost(5, 2, 2),
    "orgqr": _Cost(1, 0.5, 1),
    "gesvd": _Cost(140, 12, 6),
    "syevd": _Cost(11, 9, 3),
}


def multiply_adds(report: Report) -> int:
    """Returns the real multiply-adds of a reported product."""
    return (4 if report.dtype.kind == "c" else 1) * report.batch * math.prod(report.shape)


def note_outcome(entry: Request, reports: list[Report], settings: Settings, on_gpu: bool) -> None:
    """Notes in a request how the largest of its products was made."""
    entry.outcome, entry.ran_on_gpu, entry.why = Outcome.NATIVE, on_gpu, fitted(NO_UPDATE)
    if reports:
        emulated = [report for report in reports if report.method != "native"]
        largest = max(emulated or reports, key=multiply_adds)
        entry.outcome = Outcome[largest.method.upper()] if multiply_adds(largest) else Outcome.EMPTY
        entry.ran_on_gpu, entry.why = largest.device == "cuda", fitted(largest.reason)
        entry.native_entries = sum(report.native_entries for report in emulated)
        entry.normwise_saving = sum(_normwise_saving(report, settings) for report in reports)


def _normwise_saving(report: Report, settings: Settings) -> int:
    """Returns the nanoseconds that `accuracy="normwise"` would have saved on this product."""
    is_default_on_gpu = (
        report.accuracy == "entrywise" and report.device == "cuda" and settings.method == "auto"
    )
    if not is_default_on_gpu or 0 in report.shape:
        return 0
    work = _work(report.dtype, *report.shape, report.batch)
    native, normwise = cached(_seconds, availability.profile_for(settings), work, "normwise")
    return round(1e9 * max(native / (report.speedup or 1) - normwise, 0))


def on_card(row: Row, profile: Profile, accuracy: Accuracy) -> tuple[float, float]:
    """Returns the seconds of a ledger row's products on the card: natively, and with ozaki."""
    if listed_as(row.routine.decode()).is_decomposition:
        return _decomposition_on_card(row, profile, accuracy)
    native_total = our_total = 0.0
    for count, work in _products(row):
        native, ours = _seconds(profile, work, accuracy)
        native_total += row.calls * count * native
        our_total += row.calls * count * ours
    return native_total, our_total


def _decomposition_on_card(row: Row, profile: Profile, accuracy: Accuracy) -> tuple[float, float]:
    """Does `on_card` for QR, an SVD or an eigensolver. The library's time stands where ours would lose."""
    name = row.routine.decode()
    routine, dtype = listed_as(name), TYPES[name[0]]
    if not (routine.adapter and row.m * row.n * row.k * row.batch):
        return 0, 0
    task = pkgutil.resolve_name(routine.handler)(row.m, row.n, dtype, row.batch)
    cost, settings = _COSTS[task.name], task.update_settings(Settings(accuracy=accuracy))
    sizes = [max(task.order, LEAST_FITTED_ORDER)] * 3
    typical = _work(dtype, *sizes)
    count = row.multiply_adds / (typical.flops / 2)  # The row's arithmetic is that of so many such products.
    native, emulated = _seconds(profile, typical, settings.accuracy)
    unit = dispatch.native_seconds(dispatch.H200, _work(TYPES["d"], *sizes))
    unit *= COMPLEX_SLOWDOWN if dtype.kind == "c" else 1
    library = count * (native + cost.library_time * unit)
    ours = count * (cost.our_multiply_adds * emulated + cost.our_time * unit)
    card = Card(0, profile.name, (8, 0), profile.memory, profile, "cublas")  # Only its profile matters.
    return library, min(ours, library) if task.leaf_order(card, settings) else library


def saving(row: Row, profile: Profile, accuracy: Accuracy) -> float:
    """Returns the seconds that ozaki should save on a ledger row. Host operands pay for their copies."""
    seconds = row.nanoseconds / 1e9
    native, ours = on_card(row, profile, accuracy)
    if row.ran_on_gpu or not native:
        return native and min(seconds / native, 1) * (native - ours)
    whole = _work(TYPES[row.routine.decode()[0]], row.m, row.n, row.k, row.batch)
    if not dispatch.worth_a_gpu(profile, whole, emulated=False):
        return 0
    copying = row.calls * (dispatch.HOST_CALL_SECONDS + whole.bytes / dispatch.HOST_LINK)
    return max(seconds - ours - copying, 0)


def _seconds(profile: Profile, work: Work, accuracy: Accuracy) -> tuple[float, float]:
    """Returns a product's estimated seconds: natively, and by the fastest method."""
    estimates = dispatch.estimates(profile, work, accuracy, True)
    return estimates["native"], min(estimates.values())


def _work(dtype: DType, m: int, n: int, k: int, batch: int = 1, share: float = 1) -> Work:
    """Returns a product of these sizes as the cost model takes it. Only a `share` of it is computed."""
    shape = Shape(m, n, k, (batch,), ((batch,), (batch,)))
    return Work(shape, (dtype.kind == "c",) * 2, precision(dtype), share)


def _products(row: Row) -> Iterator[tuple[float, Work]]:
    """Yields the products in one of a ledger row's calls, each after its count.

    A solver halves its matrix again and again.
    """
    name = row.routine.decode()
    dtype, routine = TYPES[name[0]], name[1:]
    m, n, k = row.m, row.n, row.k
    if not m * n * k * row.batch:
        return
    if not ROUTINES[routine].is_solver:
        yield 1, _work(dtype, m, n, k, row.batch, 0.5 if routine in HALF_PRODUCTS else 1)
        return
    # The updates of order k/2, k/4, ... each have this share of the work that the larger ones leave.
    share = 1 / 2 if routine == "trsm" else 3 / 4
    left, length = row.multiply_adds / row.calls, m * n // k
    while (k := k // 2) >= LEAST_ORDER:
        work = _work(dtype, length if routine == "trsm" else k, k, k)
        yield share * left / (work.flops / 2), work
        left *= 1 - share
