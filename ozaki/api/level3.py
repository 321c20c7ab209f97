"""The Level 3 routines in place, on matrices with any strides: for the solvers and for caught calls.

Scalars are Python numbers, and flags are valid. A transposition is 0, 1, or 2 for the conjugate transpose.
The result has the type of the matrix that is written. With `execute=problems`, nothing is run or read.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from ozaki.api import call_plan, exact, routines
from ozaki.api.call_plan import CallPlan, Signature
from ozaki.api.routines import Level3Routine
from ozaki.core.job import Activation
from ozaki.core.settings import Settings
from ozaki.core.stack import Triangle
from ozaki.engine.problem import Problem, Scalars

Execute: TypeAlias = Callable[..., Any]


def gemm(
    alpha: complex,
    a: Any,
    b: Any,
    beta: complex,
    c: Any,
    trans_a: int,
    trans_b: int,
    settings: Settings,
    *,
    triangle: Triangle | None = None,
    addend: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    execute: Execute = call_plan.execute,
) -> Any:
    """c = activation(alpha·op(a)·op(b) + beta·addend + bias), for matrices or stacks of them.

    The `addend` is c by default. It and `bias` broadcast. A product of two matrices with none of these
    keywords may be given a `triangle`, which is then all that is computed and written.
    """
    values = {"a": a, "b": b, "c": c}
    if addend is not None:
        values["addend"] = addend
    if bias is not None:
        values["bias"] = bias
    if triangle and (len(values) > 3 or activation or len(c.shape) > 2):
        raise ValueError("a triangle takes no stacks, addend, bias or activation")
    return execute(
        _build_plan, Level3Routine(trans_a, trans_b, triangle, activation), values, settings, alpha, beta
    )


def rank_k(
    alpha: complex,
    a: Any,
    beta: complex,
    c: Any,
    trans: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> Any:
    """A triangle of c = alpha·a·aᵀ + beta·c, or with `trans` of aᵀ·a; with aᴴ if `hermitian`."""
    routine = routines.of_rank(trans, lower, hermitian, False, beta)
    return execute(_build_plan, routine, {"a": a, "c": c}, settings, alpha, beta)


def rank_2k(
    alpha: complex,
    a: Any,
    b: Any,
    beta: complex,
    c: Any,
    trans: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> Any:
    """A triangle of c = p + pᵀ + beta·c, for p = alpha·a·bᵀ, or alpha·aᵀ·b with `trans`; or with ᴴ."""
    routine = routines.of_rank(trans, lower, hermitian, True, beta)
    return execute(_build_plan, routine, {"a": a, "b": b, "c": c}, settings, alpha, beta)


def symm(
    alpha: complex,
    a: Any,
    b: Any,
    beta: complex,
    c: Any,
    side: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> Any:
    """c = alpha·a·b + beta·c, or with `side` b·a, for a symmetric or Hermitian a given by one triangle."""
    routine = routines.symmetric(side, lower, hermitian)
    return execute(_build_plan, routine, {"a": a, "b": b, "c": c}, settings, alpha, beta)


def trmm(
    alpha: complex,
    a: Any,
    b: Any,
    side: int,
    lower: int,
    trans: int,
    unit: int,
    settings: Settings,
    c: Any = None,
    execute: Execute = call_plan.execute,
) -> Any:
    """c = alpha·op(a)·b, or with `side` b·op(a), for a triangular a. By default c is b itself."""
    values = {"a": a, "b": b} if c is None else {"a": a, "b": b, "c": c}
    return execute(_build_plan, routines.triangular(side, lower, trans, unit), values, settings, alpha, 0)


def problems(
    build_plan: call_plan.PlanBuilder,
    routine: Level3Routine,
    values: dict[str, Any],
    settings: Settings,
    alpha: Any,
    beta: Any,
) -> list[Problem]:
    """Those that `call_plan.execute` would solve."""
    scalars = () if alpha == 1 and beta == 0 else Scalars.kinds(alpha, beta, settings)
    steps = call_plan.prepare(build_plan, routine, values, settings, scalars)[0].steps
    return [step.work for step in steps if isinstance(step.work, Problem)]


def _build_plan(signature: Signature, routine: Level3Routine) -> CallPlan:
    dtype = signature.layouts[written := "c" if "c" in signature.layouts else "b"].dtype
    return CallPlan(
        signature, (*exact.checks(signature, dtype), *routines.steps(signature, routine, dtype, written))
    )
