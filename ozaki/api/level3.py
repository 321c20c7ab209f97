"""The Level 3 routines in place, on matrices with any strides. The solvers and the caught calls use them.

Scalars must be Python numbers, and flags are not checked. A transposition is 0 for none, 1 for the transpose,
or 2 for the conjugate transpose. The result has the type of the matrix that is written.

Each routine returns None. With `execute=problems` it runs and reads nothing, and returns the problems that it
would have solved.
"""

from collections.abc import Callable
from typing import TypeAlias

from ozaki.api import call_plan, exact, routines
from ozaki.api.call_plan import CallPlan, PlanBuilder, Signature
from ozaki.api.routines import Level3Routine
from ozaki.core.job import Activation
from ozaki.core.layout import Array
from ozaki.core.settings import Settings
from ozaki.core.stack import Triangle
from ozaki.engine.problem import Problem, Scalars

# This is the type of both `call_plan.execute` and `problems`.
Execute: TypeAlias = Callable[
    [PlanBuilder[Level3Routine], Level3Routine, dict[str, Array], Settings, complex, complex],
    list[Problem] | None,
]


def gemm(
    alpha: complex,
    a: Array,
    b: Array,
    beta: complex,
    c: Array,
    trans_a: int,
    trans_b: int,
    settings: Settings,
    *,
    triangle: Triangle | None = None,
    addend: Array = None,
    bias: Array = None,
    activation: Activation | None = None,
    execute: Execute = call_plan.execute,
) -> list[Problem] | None:
    """Computes c = activation(alpha·op(a)·op(b) + beta·addend + bias), for matrices or stacks of them.

    The `addend` is c by default. It and `bias` broadcast. A product of two matrices with no addend, bias or
    activation may be given a `triangle`, which is then all that is computed and written.
    """
    values = {"a": a, "b": b, "c": c}
    if addend is not None:
        values["addend"] = addend
    if bias is not None:
        values["bias"] = bias
    if triangle and (addend is not None or bias is not None or activation or len(c.shape) > 2):
        raise ValueError("a triangle takes no stacks, addend, bias or activation")
    routine = Level3Routine(trans_a, trans_b, triangle, activation)
    return execute(_build_plan, routine, values, settings, alpha, beta)


def rank_k(
    alpha: complex,
    a: Array,
    beta: complex,
    c: Array,
    trans: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> list[Problem] | None:
    """Computes one triangle of c = alpha·a·aᵀ + beta·c, or with `trans` of c = alpha·aᵀ·a + beta·c.

    With `hermitian`, aᴴ takes the place of aᵀ.
    """
    routine = routines.rank_update(trans, lower, hermitian, folded=False, beta=beta)
    return execute(_build_plan, routine, {"a": a, "c": c}, settings, alpha, beta)


def rank_2k(
    alpha: complex,
    a: Array,
    b: Array,
    beta: complex,
    c: Array,
    trans: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> list[Problem] | None:
    """Computes one triangle of c = p + pᵀ + beta·c, where p is alpha·a·bᵀ, or with `trans` alpha·aᵀ·b.

    With `hermitian`, every transpose is a conjugate transpose.
    """
    routine = routines.rank_update(trans, lower, hermitian, folded=True, beta=beta)
    return execute(_build_plan, routine, {"a": a, "b": b, "c": c}, settings, alpha, beta)


def symm(
    alpha: complex,
    a: Array,
    b: Array,
    beta: complex,
    c: Array,
    side: int,
    lower: int,
    hermitian: bool,
    settings: Settings,
    execute: Execute = call_plan.execute,
) -> list[Problem] | None:
    """Computes c = alpha·a·b + beta·c, or with `side` c = alpha·b·a + beta·c.

    The matrix a is symmetric or Hermitian, and only one triangle of it is read.
    """
    routine = routines.symmetric(side, lower, hermitian)
    return execute(_build_plan, routine, {"a": a, "b": b, "c": c}, settings, alpha, beta)


def trmm(
    alpha: complex,
    a: Array,
    b: Array,
    side: int,
    lower: int,
    trans: int,
    unit: int,
    settings: Settings,
    c: Array = None,
    execute: Execute = call_plan.execute,
) -> list[Problem] | None:
    """Computes c = alpha·op(a)·b, or with `side` c = alpha·b·op(a), for a triangular a.

    If no c is given, b is overwritten. With `unit`, the diagonal of a counts as ones.
    """
    values = {"a": a, "b": b} if c is None else {"a": a, "b": b, "c": c}
    return execute(_build_plan, routines.triangular(side, lower, trans, unit), values, settings, alpha, 0)


def problems(
    build_plan: PlanBuilder[Level3Routine],
    routine: Level3Routine,
    values: dict[str, Array],
    settings: Settings,
    alpha: complex,
    beta: complex,
) -> list[Problem]:
    """Returns the problems that `call_plan.execute` would solve for these arguments, and solves none."""
    scalars = () if alpha == 1 and beta == 0 else Scalars.kinds(alpha, beta, settings)
    plan, _addresses, _owners = call_plan.prepare(build_plan, routine, values, settings, scalars)
    return [step.work for step in plan.steps if isinstance(step.work, Problem)]


def _build_plan(signature: Signature, routine: Level3Routine) -> CallPlan:
    """Returns the plan of a routine that overwrites c, or b if the call has no c."""
    written = "c" if "c" in signature.layouts else "b"
    dtype = signature.layouts[written].dtype
    checks = exact.checks(signature, dtype)
    return CallPlan(signature, (*checks, *routines.steps(signature, routine, dtype, written)))
