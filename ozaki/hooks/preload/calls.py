"""The Python side of a caught call: ozaki's routine for it, run in place; or why the original should run."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ozaki.api import level3
from ozaki.arrays.raw_pointers import Raw
from ozaki.core.cache import cached
from ozaki.core.layout import Layout
from ozaki.core.settings import Settings, from_environment
from ozaki.core.site import KernelError
from ozaki.engine.placement import method_for, place
from ozaki.engine.problem import Problem
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.ledger import Outcome, fitted
from ozaki.hooks.preload.pointers import Call, Operands
from ozaki.linalg import gesv, getrf, potrf, task, trsm
from ozaki.report import record

FAILED = 13  # cuBLAS's CUBLAS_STATUS_EXECUTION_FAILED, and to cuSOLVER an error too
LARGEST_BACKUP = 2**26
_SOLVERS = "trsm", "potrf", "getrf", "gesv"
_REFUSALS = ValueError, MemoryError, ImportError, Warning  # with which a product leaves its result alone


class Declined(Exception):
    """The original should run. `settled` says that this holds for every call of the same shape."""

    def __init__(self, why: str, settled: bool = True) -> None:
        self.why, self.settled = why, settled


def take(address: int) -> bytes:
    """Gives the call at this address its outcome; or returns why it must be passed on."""
    if "torch._dynamo" in sys.modules:  # which would trace our frames
        return sys.modules["torch"].compiler.disable(_take)(address)
    return _take(address)


def _take(address: int) -> bytes:
    call = Call.from_address(address)
    try:
        operands, settings = Operands(call), _settings(bool(call.gpu_is_usable))
        work = (_solver if operands.routine in _SOLVERS else _products)(call, operands, settings)
        with record() as reports:
            _carry_out(work, call, operands)
    except Declined as refusal:
        call.outcome, call.settled, call.why = Outcome.DECLINED, refusal.settled, fitted(refusal.why)
    except Exception as error:
        return f"{type(error).__name__}: {error}".encode(errors="replace")
    else:
        estimates.note_outcome(call, reports, settings, call.device >= 0)
        if call.forced and not operands.alpha and reports:  # beta·c, which takes no native product
            call.outcome = Outcome.OZAKI1 if settings.method == "ozaki1" else Outcome.OZAKI2
    return b""


@functools.cache
def _settings(gpu_is_usable: bool) -> Settings:
    """The run's, since the C side chooses by those alone: a block of options does not reach compiled code."""
    settings = from_environment()
    settings = settings._replace(fallback="warn") if settings.fallback == "raise" else settings
    return settings if gpu_is_usable else settings._replace(device="cpu")


def _carry_out(work: Callable[[], object], call: Call, operands: Operands) -> None:
    """If it fails, the outcome says whether the original can still run."""
    overwritten = operands.overwritten_inputs()
    can_restore = call.device < 0 and sum(each.layout.size for each in overwritten) < LARGEST_BACKUP // 16
    backups = [(array, array.copy()) for array in map(operands.view, overwritten if can_restore else ())]
    call.outcome = Outcome.NATIVE  # from here on, the original must not run
    try:
        work()
    except BaseException as error:
        for array, backup in backups:
            np.copyto(array, backup)
        if overwritten and not can_restore and not isinstance(error, Exception):
            raise  # an interruption, which the program gets as soon as the call returns
        if overwritten and not can_restore and _may_have_written(error, operands):
            _fail(call, error)
            return
        call.outcome = Outcome.NO_PYTHON
        if isinstance(error, MemoryError) and not call.forced:
            raise Declined("there is too little memory free", settled=False) from None
        raise


def _may_have_written(error: BaseException, operands: Operands) -> bool:
    if operands.routine in _SOLVERS:
        return not isinstance(error, KernelError)
    return operands.products_done > 0 or not isinstance(error, _REFUSALS)


def _fail(call: Call, error: BaseException) -> None:
    """The BLAS cannot return an error, and must not return half a result."""
    os.write(2, f"ozaki: a caught call failed part-way: {error!r}\n".encode(errors="replace"))
    if call.has_no_status:
        os.abort()
    call.status = FAILED


def _products(call: Call, operands: Operands, settings: Settings) -> Callable[[], object]:
    name, (side, lower, trans_a, trans_b, unit) = operands.routine, call.flags
    hermitian = name.startswith("he")

    def run(alpha: complex, beta: complex, a: Raw, b: Raw, c: Raw, **how: Any) -> Any:
        if name == "gemm":
            return level3.gemm(
                alpha, a, b, beta, c, trans_a, trans_b, settings, **operands.extras(beta), **how
            )
        if name == "trmm":
            return level3.trmm(
                alpha, a, b, side, lower, trans_a, unit, settings, None if c == b else c, **how
            )
        if name.endswith("mm"):
            return level3.symm(alpha, a, b, beta, c, side, lower, hermitian, settings, **how)
        if name.endswith("2k"):
            return level3.rank_2k(alpha, a, b, beta, c, trans_a, lower, hermitian, settings, **how)
        return level3.rank_k(alpha, a, beta, c, trans_a, lower, hermitian, settings, **how)

    def check_gain(matrices: tuple[Raw, ...], settled: bool) -> None:
        for problem in run(1, 0, *matrices, follow=level3.problems):
            if why := cached(_why_native, problem, problem.placement or place(problem)):
                raise Declined(why, settled)

    may_decline = not (call.forced or call.has_no_original)
    if may_decline:
        check_gain(operands.matrices(), settled=True)
    alpha, beta = operands.scalars()
    batches = operands.listed_matrices() if call.listed else [operands.matrices()]
    if len(batches) > 1 and may_decline:
        check_gain(batches[0], settled=False)
    if cached(Layout.overlaps_itself, batches[0][2].layout):
        raise ValueError("the results of the batch overlap")

    def work() -> None:
        for matrices in batches:
            run(alpha, beta, *matrices)
            operands.products_done += 1

    return work


def _why_native(problem: Problem, placement: Any) -> str | None:
    """For host operands, even a native product on the GPU is a gain."""
    method, why = method_for(problem, placement)
    return why if method == "native" and not (placement.card and problem.device is None) else None


def _solver(call: Call, operands: Operands, settings: Settings) -> Callable[[], object]:
    name, (a, b, _), (side, lower, trans, _, unit) = operands.routine, operands.matrices(), call.flags
    sizes = (call.n, call.m) if name == "trsm" and side else (call.m, call.n)
    kinds = {"trsm": trsm.Trsm, "potrf": potrf.Potrf, "getrf": getrf.Getrf, "gesv": gesv.Gesv}
    solve: Any = kinds[name](*sizes, a.dtype)
    if not (call.has_no_original or task.gains(solve, operands.device, settings)):
        raise Declined(estimates.NO_UPDATE)
    pivots, info = operands.outcome()
    arguments = {"potrf": (a, info, lower), "getrf": (a, pivots, info), "gesv": (a, b, pivots, info)}.get(
        name
    )
    given = arguments or (operands.scalars()[0], a, b, side, lower, trans, unit)
    return lambda: task.run(solve, a.library, operands.site, settings, lambda on: solve.in_place(on, *given))
