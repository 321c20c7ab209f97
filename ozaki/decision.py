"""From a job and the caller's options to the way it is computed, and the report of that."""

from __future__ import annotations

from typing import Any

import numpy as np

from ozaki.job import Job, Native, Plan
from ozaki.operand import Shape, on_gpu
from ozaki.placement import Place
from ozaki.planning import adp, budgets, dispatch
from ozaki.planning.proof import Promise
from ozaki.planning.rival import Rival
from ozaki.report import FallbackError, FallbackWarning, Report, warn_caller
from ozaki.settings import Settings

MOST_INDICES = 2**31 - 2**10  # the kernels index rows and columns, padding included, with 32 bits


def precision(dtype: np.dtype[Any]) -> int:
    return 53 if dtype.char in "dD" else 24


def native_allowed(settings: Settings, dtype: np.dtype[Any]) -> bool:
    """Whether the BLAS is accurate enough for the promise."""
    accuracy = settings.accuracy
    if not isinstance(accuracy, int) or accuracy <= precision(dtype):
        return accuracy != "exact"
    if settings.method == "native" or settings.max_bits is not None:
        conflict = 'method="native"' if settings.method == "native" else "max_bits"
        raise ValueError(
            f"accuracy={accuracy} cannot be combined with {conflict}: {dtype} holds {precision(dtype)} bits"
        )
    return False


def method(where: Place, work: dispatch.Work, settings: Settings, may_be_native: bool) -> tuple[str, str]:
    """The method to try, before any data is seen, and why."""
    if settings.method == "native":
        return "native", 'method="native"'
    if where.card and (obstacle := where.card.obstacle):
        if not may_be_native:
            raise RuntimeError(f"accuracy={settings.accuracy!r} needs emulation, but {obstacle}")
        return "native", obstacle
    if settings.method != "auto":
        return settings.method, f'method="{settings.method}"'
    if where.card is None and may_be_native:
        return "native", f"the BLAS is fastest on a CPU, and {where.why}"
    return dispatch.choose(
        where.card.profile if where.card else dispatch.H200, work, settings.accuracy, may_be_native
    )


def promise_of(job: Job, scheme: str, settings: Settings) -> Promise:
    return Promise(scheme, settings.accuracy, precision(job.dtype), job.kinds, job.shape.k, job.least_k)


def check_size(shape: Shape) -> None:
    left, right = shape.factor_counts
    if max(left * shape.m, right * shape.n, shape.k, shape.count) > MOST_INDICES:
        raise ValueError(
            f"a product of {shape.count} × {shape.m} × {shape.n} × {shape.k} is too long: "
            f"a factor may have {MOST_INDICES} rows in all, and as many columns"
        )


def decide(
    job: Job, where: Place, work: dispatch.Work, settings: Settings, may_be_native: bool
) -> Plan | Native:
    scheme, reason = method(where, work, settings, may_be_native)
    if scheme == "native":
        return Native(reason, unproved=settings.method not in ("auto", "native"))
    check_size(job.shape)
    contest = settings.method == "auto" and may_be_native and where.card
    rival = Rival(contest.profile, work) if contest else None
    outcome = adp.plan(job, promise_of(job, scheme, settings), settings, rival, _may_wait(settings))
    if isinstance(outcome, Native):
        return outcome
    return outcome._replace(reason=f"{reason}; {outcome.reason}")


def _may_wait(settings: Settings) -> bool:
    """With fixed bits and the caller's buffer, only a wish to hear of fallbacks makes a call wait."""
    if not (
        settings.method == "ozaki2" and isinstance(settings.accuracy, int) and on_gpu(settings.workspace)
    ):
        return True
    import cupy

    return settings.fallback != "native" and not cupy.cuda.get_current_stream().is_capturing()


def announce_fallback(outcome: Plan | Native, job: Job, settings: Settings) -> None:
    if settings.fallback == "native" or not (
        outcome.unproved if isinstance(outcome, Native) else outcome.failing
    ):
        return
    if isinstance(outcome, Native):
        message = f"the product cannot be emulated: {outcome.reason}"
    else:
        cause = f"fail the proof of accuracy={settings.accuracy!r} or meet" if outcome.trial else "meet"
        message = f"{outcome.failing} of {job.entries} entries cannot be emulated: they {cause} an Inf or NaN"
    if settings.fallback == "raise":
        raise FallbackError(f'{message}; fallback="native" would compute them natively')
    warn_caller(message, FallbackWarning)


def report_of(outcome: Plan | Native, job: Job, shape: Shape, settings: Settings) -> Report:
    """`shape` is the caller's, which the job may hold transposed."""
    if isinstance(outcome, Native):
        name, gemms, bits, bound, native_entries = "native", outcome.proof_gemms, None, None, job.entries
    else:
        budget = outcome.budget
        repeated_proof = bool(outcome.retrial and outcome.retrial.magnitudes)
        name, gemms = budget.scheme.method, budget.scheme.gemms + outcome.proof_gemms + repeated_proof
        bits = max(
            budgets.bits_kept(budget.left, job.left.summary),
            budgets.bits_kept(budget.right, job.right.summary),
        )
        if isinstance(settings.accuracy, int) and name == "ozaki2":
            bits = settings.accuracy
        bound, native_entries = outcome.bound, outcome.failing or 0
    return Report(
        method=name,
        device=job.stages.DEVICE,
        shape=shape[:3],
        batch=shape.count,
        dtype=job.dtype,
        accuracy=settings.accuracy,
        int8_gemms=-(-gemms // 2) if job.triangle else gemms,
        bits=bits,
        bound=bound,
        native_entries=native_entries,
        workspace=job.workspace.peak,
        reason=outcome.reason,
    )
