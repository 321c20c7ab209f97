"""What the caller is told of a product: its report, and the warning or error for any fallback."""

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

_warned = threading.Lock()  # The first kernel that does not compile takes this, and never gives it back.


def obstacle(error: Exception) -> str:
    """Returns the report's reason for a product that starts again, natively or on the CPU, after this error.

    The first kernel in a process that does not compile also causes a warning.
    """
    if isinstance(error, GpuUnavailable):
        return str(error)
    if not isinstance(error, KernelError):
        return "the GPU has too little memory free"
    first_line, _, _ = str(error).partition("\n")
    if _warned.acquire(blocking=False):
        warn_caller(f"products that need a missing kernel run natively: {first_line}", RuntimeWarning)
    return first_line


def announce_fallback(setup: Setup, outcome: Plan | Native) -> None:
    """Warns or raises, as the `fallback` option asks, if the product or some entries cannot be emulated."""
    settings = setup.problem.settings
    falls_back = outcome.unproved if isinstance(outcome, Native) else outcome.failing
    if settings.fallback == "native" or not falls_back:
        return
    if isinstance(outcome, Native):
        message = f"the product cannot be emulated: {outcome.reason}"
    else:
        entries = setup.job.entries
        cause = f"fail the proof of accuracy={settings.accuracy!r} or meet" if outcome.repairs else "meet"
        message = f"{outcome.failing} of {entries} entries cannot be emulated: they {cause} an Inf or NaN"
    if settings.fallback == "raise":
        raise FallbackError(f'{message}; fallback="native" would compute them natively')
    warn_caller(message, FallbackWarning)


def report_of(setup: Setup, outcome: Plan | Native, workspace: int) -> Report:
    """Returns the report of a product that was computed as `outcome` says, in so many bytes of workspace."""
    job = setup.job
    accuracy = setup.problem.settings.accuracy
    gemms = outcome.proof_gemms
    bits = bound = None
    if isinstance(outcome, Plan):
        scheme, repairs = outcome.budget.scheme, outcome.repairs
        if repairs and repairs.trial.magnitudes and not repairs.levels:
            gemms += MAGNITUDES.scheme.gemms  # The levels were not kept, so each block made the proof again.
        proofs = gemms // MAGNITUDES.scheme.gemms
        gemms += scheme.gemms
        method = scheme.method
        bits = accuracy if isinstance(accuracy, int) and method == "ozaki2" else _bits_kept(outcome)
        bound = outcome.bound
        native_entries = outcome.failing or 0
        reason = f"{setup.reason}; {outcome.reason}"
        speedup = _speedup(setup, scheme, outcome.repaired, proofs, outcome.fill)
    else:
        method = "native"
        native_entries = job.entries if setup.problem.multiplies else 0
        reason = outcome.reason
        if outcome.is_expensive and accuracy == "entrywise":
            reason += cached(_normwise_advice, setup)
        speedup = 1.0
    return Report(
        method=method,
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
        reason=reason + _profile_remark(setup),
        speedup=speedup,
    )


def _bits_kept(plan: Plan) -> int:
    """Returns the bits that a plan keeps of whichever factor keeps more."""
    left, right = plan.summaries or (budgets.UNSEEN, budgets.UNSEEN)
    return max(budgets.bits_kept(plan.budget.left, left), budgets.bits_kept(plan.budget.right, right))


def _profile_remark(setup: Setup) -> str:
    """Returns what a report's reason must add if the profile is an estimate, or is of an absent card."""
    if setup.profile and setup.profile.from_attributes:
        return "; this card's profile is an estimate from its device attributes"
    return f"; planned for the {setup.profile.name}" if setup.profile and not setup.card else ""


def _speedup(setup: Setup, scheme: Scheme, repaired: float, proofs: int, fill: float) -> float:
    """Returns how many times as fast as native a scheme should be, with so many products of magnitudes.

    `repaired` and `fill` are the shares that a `Plan` has under those names.
    """
    if setup.profile is None:
        return 1 / REFERENCE_SLOWDOWN
    break_even = cached(BreakEven, setup.profile, setup.problem.work).with_fill(fill)
    return break_even.speedup(scheme, repaired, break_even.by_magnitudes * proofs)


def _normwise_advice(setup: Setup) -> str:
    """Returns what a report's reason should add if `accuracy="normwise"` would beat native, or else ""."""
    assert setup.goal
    scheme = budgets.ordinary(setup.goal.promise._replace(accuracy="normwise"))
    speedup = _speedup(setup, scheme, 0, 0, 1)  # It needs no repairs and no proof, and skips no zeros.
    return f'; accuracy="normwise" should be {speedup:.2f}× as fast as native' if speedup > 1.01 else ""
