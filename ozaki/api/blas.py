"""The public Level 3 routines, such as `dgemm`, with the signatures and rules of `scipy.linalg.blas`."""

from collections.abc import Callable
from typing import TypeAlias, Unpack

import numpy as np

from ozaki.api import call_plan, exact, routines
from ozaki.api.arguments import TYPES, as_matrix, flag, scalar
from ozaki.api.call_plan import CallData, CallPlan, PlanStep, Signature
from ozaki.api.frameworks.compilers import compilable
from ozaki.api.routines import Level3Routine
from ozaki.arrays import adapters, pandas_labels
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.layout import Array, DType, Layout
from ozaki.core.settings import Options, Settings, resolve

_BOOLEAN = 0, 1

# The details of a call are its routine, its type, the name of the argument that may be overwritten, whether
# the caller allows that, and whether the argument is writable. They are a plain tuple, for speed.
_Details: TypeAlias = tuple[Level3Routine, DType, str, bool, bool]


def _make_gemm(name: str) -> Callable[..., Array]:
    """Returns the public `gemm` function of this name, whose first letter gives its type."""

    def gemm(
        alpha: complex,
        a: Array,
        b: Array,
        beta: complex = 0.0,
        c: Array = None,
        trans_a: int = 0,
        trans_b: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `alpha·op(a)·op(b) + beta·c`, as the function of this name in `scipy.linalg.blas` does.

        `trans_a` and `trans_b` are 0, 1 (transpose) or 2 (conjugate transpose). The result is
        Fortran-ordered. With `overwrite_c` it is `c` itself, if that is Fortran-contiguous and of the
        routine's type.
        """
        routine = Level3Routine(flag("trans_a", trans_a), flag("trans_b", trans_b))
        return _run(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _public(name, gemm)


def _make_symm(name: str) -> Callable[..., Array]:
    """Returns the public `symm` or `hemm` function of this name, whose first letter gives its type."""

    def symm(
        alpha: complex,
        a: Array,
        b: Array,
        beta: complex = 0.0,
        c: Array = None,
        side: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `alpha·a·b + beta·c`, or `alpha·b·a + beta·c` with `side`, as in `scipy.linalg.blas`.

        `a` is symmetric, or for `hemm` Hermitian. Only its upper triangle is read, or the lower with `lower`.
        """
        routine = routines.symmetric(
            side=flag("side", side, _BOOLEAN),
            lower=flag("lower", lower, _BOOLEAN),
            hermitian=_is_hermitian(name),
        )
        return _run(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _public(name, symm)


def _make_rank_k(name: str) -> Callable[..., Array]:
    """Returns the public `syrk` or `herk` function of this name, whose first letter gives its type."""

    def rank_k(
        alpha: complex,
        a: Array,
        beta: complex = 0.0,
        c: Array = None,
        trans: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `alpha·a·aᵀ + beta·c`, or `alpha·aᵀ·a + beta·c` with `trans`, as in `scipy.linalg.blas`.

        Only the upper triangle is computed, or the lower with `lower`. The other is that of `c`, or zero.
        `herk` has aᴴ for aᵀ; its `alpha` and `beta` are real, and so is its diagonal.
        """
        routine = _rank_update(name, trans, lower)
        return _run(name, routine, alpha, {"a": a}, beta, c, overwrite_c, resolve(options))

    return _public(name, rank_k)


def _make_rank_2k(name: str) -> Callable[..., Array]:
    """Returns the public `syr2k` or `her2k` function of this name, whose first letter gives its type."""

    def rank_2k(
        alpha: complex,
        a: Array,
        b: Array,
        beta: complex = 0.0,
        c: Array = None,
        trans: int = 0,
        lower: int = 0,
        overwrite_c: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `p + pᵀ + beta·c`, as the function of this name in `scipy.linalg.blas` does.

        `p` is `alpha·a·bᵀ`, or `alpha·aᵀ·b` with `trans`.
        Only the upper triangle is computed, or the lower with `lower`. The other is that of `c`, or zero.
        `her2k` has ᴴ for ᵀ; its `beta` is real, and so is its diagonal.
        """
        routine = _rank_update(name, trans, lower)
        return _run(name, routine, alpha, {"a": a, "b": b}, beta, c, overwrite_c, resolve(options))

    return _public(name, rank_2k)


def _make_trmm(name: str) -> Callable[..., Array]:
    """Returns the public `trmm` function of this name, whose first letter gives its type."""

    def trmm(
        alpha: complex,
        a: Array,
        b: Array,
        side: int = 0,
        lower: int = 0,
        trans_a: int = 0,
        diag: int = 0,
        overwrite_b: int = 0,
        **options: Unpack[Options],
    ) -> Array:
        """Return `alpha·op(a)·b`, or `alpha·b·op(a)` with `side`, as in `scipy.linalg.blas`.

        `a` is triangular. Only its upper triangle is read, or the lower with `lower`; with `diag`, its
        diagonal counts as ones. With `overwrite_b` the result is `b` itself, if that is Fortran-contiguous
        and of the routine's type.
        """
        routine = routines.triangular(
            side=flag("side", side, _BOOLEAN),
            lower=flag("lower", lower, _BOOLEAN),
            trans=flag("trans_a", trans_a),
            unit=flag("diag", diag, _BOOLEAN),
        )
        return _run(name, routine, alpha, {"a": a, "b": b}, 0.0, b, overwrite_b, resolve(options), c_name="b")

    return _public(name, trmm)


def _public(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    """Gives a function its public name, and makes it work under `torch.compile`."""
    function.__name__ = function.__qualname__ = name
    return compilable(function)


sgemm, dgemm, cgemm, zgemm = map(_make_gemm, ("sgemm", "dgemm", "cgemm", "zgemm"))
ssymm, dsymm, csymm, zsymm = map(_make_symm, ("ssymm", "dsymm", "csymm", "zsymm"))
ssyrk, dsyrk, csyrk, zsyrk = map(_make_rank_k, ("ssyrk", "dsyrk", "csyrk", "zsyrk"))
ssyr2k, dsyr2k, csyr2k, zsyr2k = map(_make_rank_2k, ("ssyr2k", "dsyr2k", "csyr2k", "zsyr2k"))
strmm, dtrmm, ctrmm, ztrmm = map(_make_trmm, ("strmm", "dtrmm", "ctrmm", "ztrmm"))
chemm, cherk, cher2k = _make_symm("chemm"), _make_rank_k("cherk"), _make_rank_2k("cher2k")
zhemm, zherk, zher2k = _make_symm("zhemm"), _make_rank_k("zherk"), _make_rank_2k("zher2k")


def _rank_update(name: str, trans: int, lower: int) -> Level3Routine:
    """Checks the flags of the rank-k or rank-2k update that has this name, and returns its routine."""
    hermitian = _is_hermitian(name)
    is_real = name.startswith(("s", "d"))  # For a real matrix, both kinds of transpose are the same.
    allowed_if_complex = (0, 2) if hermitian else (0, 1)
    trans = flag(f"{name}'s trans", trans, (0, 1, 2) if is_real else allowed_if_complex)
    lower = flag("lower", lower, _BOOLEAN)
    # Beta has not been checked yet. `_run` allows for it afterwards.
    return routines.rank_update(trans, lower, hermitian, folded=name.endswith("2k"), beta=0)


def _is_hermitian(name: str) -> bool:
    """Returns whether this is the name of a `hemm`, `herk` or `her2k` routine."""
    return name[1:3] == "he"


def _run(
    name: str,
    routine: Level3Routine,
    alpha: complex,
    values: dict[str, Array],
    beta: complex | None,
    c: Array,
    overwrite: int,
    settings: Settings,
    c_name: str = "c",
) -> Array:
    """Checks the scalars of the named routine, runs it on the factors in `values`, and returns its result.

    `c` is the argument that the result may overwrite, or None. Its name is `c_name`, which is "b" for `trmm`.
    """
    dtype = TYPES[name[0]]
    alpha = scalar("alpha", alpha, dtype, settings)
    beta = scalar("beta", 0.0 if beta is None else beta, dtype, settings)
    if routine.hermitian and (beta.imag or (alpha.imag and not routine.folded)):
        scalars = f"beta, not {beta}" if routine.folded else f"alpha and beta, not {alpha} and {beta}"
        raise ValueError(f"{name} needs a real {scalars}")
    if routine.hermitian and beta == 1:
        routine = routine._replace(keeps_c=True)

    is_writable = True
    if c is not None:
        values[c_name] = c
        if overwrite:
            is_writable = not adapters.library_of(c).refusal_to_write(c)
    if not adapters.are_plain(*map(type, values.values())):
        _check_labels(routine, values)
    if isinstance(c, list | tuple) or (not is_writable and adapters.library_of(c) is not NUMPY):
        overwrite = False  # These get a new result. Only a read-only NumPy array is an error.
    elif overwrite and c is not None and adapters.library_of(c) is NUMPY and not isinstance(c, np.ndarray):
        c = values[c_name] = adapters.array_of(c)

    details: _Details = routine, dtype, c_name, bool(overwrite), is_writable
    result = call_plan.execute(_build_plan, details, values, settings, alpha, 0.0 if c is None else beta)
    return adapters.library_of(c).written(c) if result is None else result


def _check_labels(routine: Level3Routine, values: dict[str, Array]) -> None:
    """Raises if the routine would pair axes of pandas operands whose labels are not aligned."""
    a_axes, b_axes = ("kj", "ik") if routine.side else ("ik", "kj")
    if routine.trans_a:
        a_axes = a_axes[::-1]
    if routine.trans_b:
        b_axes = b_axes[::-1]
    operands = values["a"], values.get("b", values["a"]), values.get("c")
    pandas_labels.check_labels(operands, (a_axes, b_axes, "ij"))


def _build_plan(signature: Signature, details: _Details) -> CallPlan:
    """Returns the plan of a routine, which overwrites c where SciPy would, or else makes a new array."""
    routine, dtype, c_name, overwrite, is_writable = details
    layouts = signature.layouts
    device = signature.context.device
    steps = list(exact.checks(signature, dtype))
    c = layouts.get(c_name)
    in_place = c and overwrite and c.dtype == dtype and c.device == device and c.regular and c.is_packed("F")
    if in_place and not is_writable:
        raise ValueError(f"{c_name} is read-only, so overwrite_{c_name} cannot be honoured")
    for name in list(layouts):
        steps += as_matrix(signature, name, dtype)

    if c_name == "b":  # As in SciPy, the triangle of `trmm` may be the leading block of a taller matrix.
        b = routines.operand_stack("b", layouts)
        size = b.columns if routine.side else b.rows
        a = layouts["a"]
        if len(a.shape) == 2 and a.shape[0] >= a.shape[1] >= size:
            layouts["a"] = a._replace(shape=(size, size))
    left, right = routines.factors(layouts, routine)
    order = "C" if signature.library.row_major else "F"
    layouts["out"] = Layout.packed(c.shape if c else (left.rows, right.rows), dtype, device, order)

    def initialize_result(call: CallData) -> None:
        """Fills the new result with c or with zeros, which the triangle that is not computed then keeps."""
        call.write("out", call.read("c", layouts["c"]) if c else 0)

    if in_place:
        steps += routines.steps(signature, routine, dtype, written=c_name)
    elif routine.triangle:
        steps.append(PlanStep(initialize_result, allocates="out"))
        steps += routines.steps(signature, routine, dtype, written="out")
    else:
        steps += routines.steps(signature, routine, dtype, written="out", allocates="out")
    return CallPlan(signature, tuple(steps), order)
