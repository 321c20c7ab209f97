"""The level-3 routines of `scipy.linalg.blas`, with SciPy's conventions and without its accidents."""

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from ozaki.api import call_plan, exact, routines
from ozaki.api.arguments import TYPES, as_matrix, flag, scalar
from ozaki.api.call_plan import CallPlan, PlanStep, Signature
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.routines import Level3Routine
from ozaki.arrays import adapters, pandas_labels
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import DType, Layout
from ozaki.core.settings import Options, Settings, resolve

_BOOLEAN = 0, 1


def _gemm(name: str) -> Callable[..., Any]:
    def gemm(
        alpha: complex,
        a: Any,
        b: Any,
        beta: complex = 0.0,
        c: Any = None,
        trans_a: int = 0,
        trans_b: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Any:
        """`alpha·op(a)·op(b) + beta·c`, as the function of this name in `scipy.linalg.blas`.

        `trans_a` and `trans_b` are 0, 1 (transpose) or 2 (conjugate transpose). The result is
        Fortran-ordered. With `overwrite_c` it is `c` itself, if that is Fortran-contiguous and of its type.
        """
        routine = Level3Routine(flag("trans_a", trans_a), flag("trans_b", trans_b))
        return _update(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _named(name, gemm)


def _symm(name: str) -> Callable[..., Any]:
    def symm(
        alpha: complex,
        a: Any,
        b: Any,
        beta: complex = 0.0,
        c: Any = None,
        side: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Any:
        """`alpha·a·b + beta·c`, or `alpha·b·a + beta·c` with `side`, as in `scipy.linalg.blas`.

        `a` is symmetric, or for `hemm` Hermitian. Only its upper triangle is read, or the lower with `lower`.
        """
        flags = flag("side", side, _BOOLEAN), flag("lower", lower, _BOOLEAN)
        routine = routines.symmetric(*flags, name[1] == "h")
        return _update(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _named(name, symm)


def _rank_k(name: str) -> Callable[..., Any]:
    def rank_k(
        alpha: complex,
        a: Any,
        beta: complex = 0.0,
        c: Any = None,
        trans: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Any:
        """`alpha·a·aᵀ + beta·c`, or `alpha·aᵀ·a + beta·c` with `trans`, as in `scipy.linalg.blas`.

        Only the upper triangle is computed, or the lower with `lower`. The other is that of `c`, or zero.
        `herk` has aᴴ for aᵀ; its `alpha` and `beta` are real, and so is its diagonal.
        """
        routine = _of_rank(name, trans, lower)
        return _update(name, routine, alpha, {"a": a}, beta, c, overwrite_c, resolve(options))

    return _named(name, rank_k)


def _rank_2k(name: str) -> Callable[..., Any]:
    def rank_2k(
        alpha: complex,
        a: Any,
        b: Any,
        beta: complex = 0.0,
        c: Any = None,
        trans: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Any:
        """`p + pᵀ + beta·c`, for p = `alpha·a·bᵀ`, or `alpha·aᵀ·b` with `trans`, as in `scipy.linalg.blas`.

        Only the upper triangle is computed, or the lower with `lower`. The other is that of `c`, or zero.
        `her2k` has ᴴ for ᵀ; its `beta` is real, and so is its diagonal.
        """
        routine = _of_rank(name, trans, lower)
        return _update(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _named(name, rank_2k)


def _trmm(name: str) -> Callable[..., Any]:
    def trmm(
        alpha: complex,
        a: Any,
        b: Any,
        side: int = 0,
        lower: int = 0,
        trans_a: int = 0,
        diag: int = 0,
        overwrite_b: int = 0,
        **options: Unpack[Options],
    ) -> Any:
        """`alpha·op(a)·b`, or `alpha·b·op(a)` with `side`, for a triangular `a`, as in `scipy.linalg.blas`.

        Only its upper triangle is read, or the lower with `lower`; with `diag`, its diagonal counts as ones.
        With `overwrite_b` the result is `b` itself, if that is Fortran-contiguous and of its type.
        """
        flags = flag("side", side, _BOOLEAN), flag("lower", lower, _BOOLEAN), flag("trans_a", trans_a)
        routine = routines.triangular(*flags, flag("diag", diag, _BOOLEAN))
        return _update(name, routine, alpha, {"a": a, "b": b}, 0.0, b, overwrite_b, resolve(options), "b")

    return _named(name, trmm)


def _named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return compilable(function)


sgemm, dgemm, cgemm, zgemm = map(_gemm, ("sgemm", "dgemm", "cgemm", "zgemm"))
ssymm, dsymm, csymm, zsymm = map(_symm, ("ssymm", "dsymm", "csymm", "zsymm"))
ssyrk, dsyrk, csyrk, zsyrk = map(_rank_k, ("ssyrk", "dsyrk", "csyrk", "zsyrk"))
ssyr2k, dsyr2k, csyr2k, zsyr2k = map(_rank_2k, ("ssyr2k", "dsyr2k", "csyr2k", "zsyr2k"))
strmm, dtrmm, ctrmm, ztrmm = map(_trmm, ("strmm", "dtrmm", "ctrmm", "ztrmm"))
chemm, cherk, cher2k = _symm("chemm"), _rank_k("cherk"), _rank_2k("cher2k")
zhemm, zherk, zher2k = _symm("zhemm"), _rank_k("zherk"), _rank_2k("zher2k")


def _of_rank(name: str, trans: Any, lower: Any) -> Level3Routine:
    hermitian = name[1] == "h"
    trans = flag(f"{name}'s trans", trans, (0, 1, 2) if name[0] in "sd" else (0, 1 + hermitian))
    return routines.of_rank(trans, flag("lower", lower, _BOOLEAN), hermitian, name.endswith("2k"), 0)


def _update(
    name: str,
    routine: Level3Routine,
    alpha: Any,
    values: Any,
    beta: Any,
    c: Any,
    overwrite: Any,
    settings: Settings,
    updated: str = "c",
) -> Any:
    """`c` is the argument that may be overwritten, whose name is `updated`."""
    dtype, refusal = TYPES[name[0]], None
    alpha = scalar("alpha", alpha, dtype, settings)
    beta = scalar("beta", 0.0 if beta is None else beta, dtype, settings)
    if routine.hermitian and (beta.imag or (alpha.imag and not routine.folded)):
        real = f"beta, not {beta}" if routine.folded else f"alpha and beta, not {alpha} and {beta}"
        raise ValueError(f"{name} needs a real {real}")
    if c is not None:
        values[updated], refusal = c, overwrite and adapters.library_of(c).refusal_to_write(c)
    if not adapters.are_plain(*map(type, values.values())):
        _check_labels(routine, values)
    if isinstance(c, list | tuple) or (refusal and adapters.library_of(c) is not NUMPY):
        overwrite = False  # only for a NumPy array is that an error
    elif overwrite and c is not None and adapters.library_of(c) is NUMPY and not isinstance(c, np.ndarray):
        values[updated] = c = adapters.describe(c)[2]
    routine = routine._replace(keeps_c=True) if routine.hermitian and beta == 1 else routine
    details = routine, dtype, updated, bool(overwrite), not refusal
    result = call_plan.execute(_build_plan, details, values, settings, alpha, 0.0 if c is None else beta)
    return adapters.library_of(c).written(c) if result is None else result


def _check_labels(routine: Level3Routine, values: dict[str, Any]) -> None:
    a, b = ("kj", "ik") if routine.side else ("ik", "kj")
    terms = a[:: -1 if routine.trans_a else 1], b[:: -1 if routine.trans_b else 1], "ij"
    pandas_labels.check_labels((values["a"], values.get("b", values["a"]), values.get("c")), terms)


def _build_plan(signature: Signature, details: tuple[Level3Routine, DType, str, bool, bool]) -> CallPlan:
    routine, dtype, updated, overwrite, writable = details
    (layouts, library, context, *_), steps = signature, [*exact.checks(signature, dtype)]
    c, order = layouts.get(updated), "C" if library.row_major else "F"
    in_place = (
        c and overwrite and (c.dtype, c.device) == (dtype, context.device) and c.regular and c.is_packed("F")
    )
    if in_place and not writable:
        raise ValueError(f"{updated} is read-only, so overwrite_{updated} cannot be honoured")
    for name in list(layouts):
        steps += as_matrix(signature, name, dtype)
    if updated == "b":  # as in SciPy, the triangle may be the leading block of a taller matrix
        size, a = routines.stack_of("b", layouts).whole.shape[1 + routine.side], layouts["a"]
        if len(a.shape) == 2 and a.shape[0] >= a.shape[1] >= size:
            layouts["a"] = a._replace(shape=(size, size))
    left, right = routines.factors(layouts, routine)
    layouts["out"] = Layout.packed(c.shape if c else (left.rows, right.rows), dtype, context.device, order)
    makes = None if in_place else "out"
    if routine.triangle and makes:  # the other triangle
        steps.append(
            PlanStep(lambda call: call.write("out", call.read("c", layouts["c"]) if c else 0), makes)
        )
    steps += routines.steps(signature, routine, dtype, makes or updated, None if routine.triangle else makes)
    return CallPlan(signature, tuple(steps), order)
