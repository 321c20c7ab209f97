"""What the caller hears of a product: its report, and any fallback."""

import threading

from ozaki.core.cache import cached
from ozaki.core.context import GpuUnavailable, KernelError
from ozaki.engine.build import Setup
from ozaki.planning import budgets
from ozaki.planning.break_even import BreakEven
from ozaki.planning.dispatch import REFERENCE_SLOWDOWN
from ozaki.planning.plans import Native, Plan
from ozaki.report import FallbackError, FallbackWarning, Report, warn_caller
from ozaki.schemes.scheme import MAGNITUDES, Scheme

_warned = threading.Lock()  # taken by the first kernel that does not compile, and never given back


def obstacle(error: Exception) -> str:
    """Why a product that was to be emulated starts again natively."""
    if isinstance(error, GpuUnavailable):
        return str(error)
    if not isinstance(error, KernelError):
        return "the GPU has too little memory free"
    cause = str(error).partition("\n")[0]
    if _warned.acquire(blocking=False):
        warn_caller(f"products that need a missing kernel run natively: {cause}", RuntimeWarning)
    return cause


def announce_fallback(setup: Setup, outcome: Plan | Native) -> None:
    settings, entries = setup.problem.settings, setup.job.entries
    falls_back = outcome.unproved if isinstance(outcome, Native) else outcome.failing
    if settings.fallback == "native" or not falls_back:
        return
    if isinstance(outcome, Native):
        message = f"the product cannot be emulated: {outcome.reason}"
    else:
        cause = f"fail the proof of accuracy={settings.accuracy!r} or meet" if outcome.repairs else "meet"
        message = f"{outcome.failing} of {entries} entries cannot be emulated: they {cause} an Inf or NaN"
    if settings.fallback == "raise":
        raise FallbackError(f'{message}; fallback="native" would compute them natively')
    warn_caller(message, FallbackWarning)


def report_of(setup: Setup, outcome: Plan | Native, workspace: int) -> Report:
    job, accuracy = setup.job, setup.problem.settings.accuracy
    name, gemms, bits, bound, reason = "native", outcome.proof_gemms, None, None, outcome.reason
    native_entries, speedup = job.entries * setup.problem.multiplies, 1.0
    if isinstance(outcome, Plan):
        (scheme, *scalings), repairs = outcome.budget, outcome.repairs
        gemms += MAGNITUDES.scheme.gemms * bool(repairs and repairs.trial.magnitudes and not repairs.levels)
        speedup = _speedup(setup, scheme, outcome.repaired, gemms // MAGNITUDES.scheme.gemms, outcome.fill)
        name, gemms = scheme.method, gemms + scheme.gemms
        bits = accuracy if isinstance(accuracy, int) and name == "ozaki2" else None
        bits = bits or max(map(budgets.bits_kept, scalings, outcome.summaries or [budgets.UNSEEN] * 2))
        bound, native_entries, reason = outcome.bound, outcome.failing or 0, f"{setup.reason}; {reason}"
    elif outcome.is_expensive and accuracy == "entrywise":
        reason += cached(_advice, setup)
    return Report(
        method=name,
        device="cuda" if setup.profile else "cpu",
        shape=setup.problem.sizes,
        batch=job.shape.count,
        dtype=job.dtype,
        accuracy=accuracy,
        int8_gemms=-(-gemms // 2) if job.triangle else gemms,
        bits=bits,
        bound=bound,
        native_entries=native_entries,
        workspace=workspace,
        reason=reason + _provenance(setup),
        speedup=speedup,
    )


def _provenance(setup: Setup) -> str:
    if setup.profile and setup.profile.from_attributes:
        return "; this card's profile is an estimate from its device attributes"
    return f"; planned for the {setup.profile.name}" if setup.profile and not setup.card else ""


def _speedup(setup: Setup, scheme: Scheme, repaired: float, proofs: int, fill: float) -> float:
    if setup.profile is None:
        return 1 / REFERENCE_SLOWDOWN
    break_even = cached(BreakEven, setup.profile, setup.problem.work).with_fill(fill)
    return break_even.speedup(scheme, repaired, break_even.by_magnitudes * proofs)


def _advice(setup: Setup) -> str:
    assert setup.goal
    speedup = _speedup(setup, budgets.ordinary(setup.goal.promise._replace(accuracy="normwise")), 0, 0, 1)
    return f'; accuracy="normwise" should be {speedup:.2f}× as fast as native' * (speedup > 1.01)
