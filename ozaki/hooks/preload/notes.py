"""Notes in a request what the closing table will say of it: how it ran and why, and what it has saved."""

import math
import re

from ozaki.core.cache import cached
from ozaki.core.layout import DType
from ozaki.core.profile import Profile
from ozaki.core.settings import Settings
from ozaki.cuda import availability, binaries
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.estimates import Call, Difficulty
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Outcome, Request, fitted
from ozaki.report import Report

NATIVE_IS_FASTER = "native is faster at this shape"
HARD_DATA = "the data is too hard for this accuracy"
GPU_IS_FASTER = "the GPU is faster, copies included"
COPIES_COST_MORE = "copies to a GPU would cost more than it saves"
STAYS_ON_HOST = "JAX's calls on the CPU stay there"
_ABOUT_DATA = re.compile(r"\b(data|sample|prove[sd]?)\b")
_charged_seconds = 0.0  # So much of the process's waits for the compiler has been charged to requests.


def multiply_adds(report: Report) -> int:
    """Returns the real multiply-adds of a reported product."""
    return (4 if report.dtype.kind == "c" else 1) * report.batch * math.prod(report.shape)


def in_few_words(reason: str) -> str:
    """Returns the engine's reason for a native product without its figures, which hold for one call only."""
    first_clause = re.split("[;:] ", reason)[0]
    if first_clause == "native should be fastest":
        return NATIVE_IS_FASTER
    if first_clause.startswith("the BLAS is fastest on a CPU, and "):
        return first_clause.partition(", and ")[2]
    return HARD_DATA if _ABOUT_DATA.search(first_clause) else first_clause


def why_library_is_faster(call: Call) -> str:
    """Returns why a solver's call on device arrays is passed on."""
    if call.batch > 1:
        return "the library is faster on a batch"
    if ROUTINES[call.routine].is_decomposition:
        return "the library's own routine is faster"
    return NATIVE_IS_FASTER


def note_compiling(request: Request) -> None:
    """Charges to a request the process's waits for the compiler that no earlier one has been charged."""
    global _charged_seconds
    waited = binaries.seconds_waited()
    request.compile_nanoseconds += round(1e9 * max(waited - _charged_seconds, 0))
    _charged_seconds = waited


def note_outcome(
    request: Request, reports: list[Report], settings: Settings, on_gpu: bool, decades: int = 0
) -> None:
    """Notes how a call ran, given the reports of its products, and how long the library would have taken.

    If it is an SVD, its singular values span so many `decades`.
    """
    call = Call.of(request)
    emulated = [report for report in reports if report.method != "native"]
    largest = max(emulated or reports, key=multiply_adds, default=None)
    request.outcome, request.ran_on_gpu = Outcome.NATIVE, on_gpu
    if largest:
        request.outcome = Outcome[largest.method.upper()] if multiply_adds(largest) else Outcome.EMPTY
        request.ran_on_gpu = largest.device == "cuda"
    request.why = fitted(_why(call, largest, visits=request.ran_on_gpu and request.device < 0))
    request.native_entries = sum(report.native_entries for report in emulated)

    profile = availability.profile_for(settings) if request.ran_on_gpu else None
    if profile and request.device >= 0:
        request.native_nanoseconds = round(1e9 * cached(estimates.library_seconds, call, profile, decades))
    else:
        request.native_nanoseconds = round(1e9 * cached(estimates.host_seconds, call))
    for report in reports if profile else ():
        if 0 not in report.shape:
            native, normwise = cached(_product_seconds, profile, report.dtype, report.shape, report.batch)
            ours = native / (report.speedup or 1)
            request.modelled_saving += round(1e9 * (native - ours))
            if report.accuracy == "entrywise" and settings.method == "auto":
                request.normwise_saving += round(1e9 * max(ours - normwise, 0))


def _product_seconds(
    profile: Profile, dtype: DType, shape: tuple[int, int, int], batch: int
) -> tuple[float, float]:
    """Returns a product's estimated time natively, and at `accuracy="normwise"`."""
    work = estimates.product(dtype, *shape, batch)
    return estimates.native_seconds(profile, work), estimates.product_seconds(
        profile, work, "normwise", Difficulty()
    )


def _why(call: Call, largest: Report | None, visits: bool) -> str:
    """Returns the reason for the way that a whole call ran. One that `visits` has host arrays on a GPU."""
    routine = ROUTINES[call.routine]
    is_emulated = largest and largest.method != "native"
    if routine.is_decomposition and largest:
        return "ozaki's own method" + ("" if is_emulated else ", with native products")
    if is_emulated:
        return "its large updates are emulated" if routine.is_solver else "the product is emulated"
    if visits:
        return GPU_IS_FASTER
    if largest:
        return in_few_words(largest.reason)
    return "it has no product large enough to emulate"
