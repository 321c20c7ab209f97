"""The level-3 routines of `scipy.linalg.blas`, with SciPy's conventions and without its accidents."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple, Unpack

import numpy as np

from ozaki import report
from ozaki.api import exact
from ozaki.api.scalars import as_number
from ozaki.arrays import door, numpy_arrays
from ozaki.arrays.door import Call
from ozaki.arrays.library import Operand
from ozaki.core.cache import cached
from ozaki.core.job import Factor, Target
from ozaki.core.layout import Device, DType, Layout
from ozaki.core.settings import Options, Settings, resolve
from ozaki.core.stack import Stack, Triangle
from ozaki.engine import product
from ozaki.engine.problem import Problem, Scalars

_S, _D, _C, _Z = map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128))


def dgemm(
    alpha: float,
    a: Any,
    b: Any,
    beta: float = 0.0,
    c: Any = None,
    trans_a: int = 0,
    trans_b: int = 0,
    overwrite_c: int = 0,
    **options: Unpack[Options],
) -> Any:
    """`alpha·op(a)·op(b) + beta·c` in float64, as `scipy.linalg.blas.dgemm`.

    `trans_a` and `trans_b` are 0, 1 (transpose) or 2 (conjugate transpose). The result is
    Fortran-ordered. With `overwrite_c` it is `c` itself, if that is Fortran-contiguous float64.
    """
    return _gemm(_D, alpha, a, b, beta, c, trans_a, trans_b, overwrite_c, options)


def zgemm(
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
    """`dgemm` in complex128, as `scipy.linalg.blas.zgemm`."""
    return _gemm(_Z, alpha, a, b, beta, c, trans_a, trans_b, overwrite_c, options)


def sgemm(
    alpha: float,
    a: Any,
    b: Any,
    beta: float = 0.0,
    c: Any = None,
    trans_a: int = 0,
    trans_b: int = 0,
    overwrite_c: int = 0,
    **options: Unpack[Options],
) -> Any:
    """`dgemm` in float32, as `scipy.linalg.blas.sgemm`."""
    return _gemm(_S, alpha, a, b, beta, c, trans_a, trans_b, overwrite_c, options)


def cgemm(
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
    """`dgemm` in complex64, as `scipy.linalg.blas.cgemm`."""
    return _gemm(_C, alpha, a, b, beta, c, trans_a, trans_b, overwrite_c, options)


def dsyrk(
    alpha: float,
    a: Any,
    beta: float = 0.0,
    c: Any = None,
    trans: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
    **options: Unpack[Options],
) -> Any:
    """`alpha·a·aᵀ + beta·c`, or `alpha·aᵀ·a + beta·c` with `trans`, as `scipy.linalg.blas.dsyrk`.

    Only the upper triangle is computed, or the lower with `lower`. The other is that of `c`, or zero.
    """
    return _rank_k("dsyrk", _D, alpha, a, beta, c, trans, lower, overwrite_c, options)


def zsyrk(
    alpha: complex,
    a: Any,
    beta: complex = 0.0,
    c: Any = None,
    trans: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
    **options: Unpack[Options],
) -> Any:
    """`dsyrk` in complex128, as `scipy.linalg.blas.zsyrk`. Nothing is conjugated: `trans` is 0 or 1."""
    return _rank_k("zsyrk", _Z, alpha, a, beta, c, trans, lower, overwrite_c, options)


def zherk(
    alpha: float,
    a: Any,
    beta: float = 0.0,
    c: Any = None,
    trans: int = 0,
    lower: int = 0,
    overwrite_c: int = 0,
    **options: Unpack[Options],
) -> Any:
    """`alpha·a·aᴴ + beta·c`, or `alpha·aᴴ·a + beta·c` with `trans=2`, as `scipy.linalg.blas.zherk`.

    `alpha` and `beta` are real, and so is the diagonal. One triangle is computed, as in `dsyrk`.
    """
    return _rank_k("zherk", _Z, alpha, a, beta, c, trans, lower, overwrite_c, options)


def _gemm(
    dtype: DType,
    alpha: Any,
    a: Any,
    b: Any,
    beta: Any,
    c: Any,
    trans_a: Any,
    trans_b: Any,
    overwrite_c: Any,
    options: Options,
) -> Any:
    settings = resolve(options)
    alpha, beta = _scalars(alpha, beta, dtype, settings)
    trans_a, trans_b = _flag("trans_a", trans_a, (0, 1, 2)), _flag("trans_b", trans_b, (0, 1, 2))
    if not door.are_plain(a, b, c):
        numpy_arrays.check_labels((a, b, c), ("ki" if trans_a else "ik", "jk" if trans_b else "kj", "ij"))
    factors = _matrix("a", a, dtype, settings), _matrix("b", b, dtype, settings)
    return _update(_Routine(dtype, trans_a, trans_b), alpha, factors, beta, c, overwrite_c, settings)


_TRANSPOSITIONS = {"dsyrk": (0, 1, 2), "zsyrk": (0, 1), "zherk": (0, 2)}


def _rank_k(
    routine: str,
    dtype: DType,
    alpha: Any,
    a: Any,
    beta: Any,
    c: Any,
    trans: Any,
    lower: Any,
    overwrite_c: Any,
    options: Options,
) -> Any:
    settings = resolve(options)
    hermitian = routine == "zherk"
    alpha, beta = _scalars(alpha, beta, dtype, settings)
    if hermitian and (alpha.imag or beta.imag):
        raise ValueError(f"zherk needs a real alpha and beta, not {alpha} and {beta}")
    trans = _flag(f"{routine}'s trans", trans, _TRANSPOSITIONS[routine])
    triangle: Triangle = "lower" if _flag("lower", lower, (0, 1)) else "upper"
    if not door.are_plain(a, c):
        numpy_arrays.check_labels((a, c), ("ki" if trans else "ik", "ii"))
    factor, transposed = _matrix("a", a, dtype, settings), 1 + hermitian
    # With nothing to add, the BLAS returns at once, and leaves even an imaginary diagonal as it was.
    hermitian &= not (beta == 1 and (alpha == 0 or factor.layout.size == 0))
    routine_kind = _Routine(dtype, transposed * bool(trans), transposed * (not trans), triangle, hermitian)
    return _update(routine_kind, alpha, (factor, factor), beta, c, overwrite_c, settings)


class _Routine(NamedTuple):
    dtype: DType
    trans_a: int
    trans_b: int
    triangle: Triangle | None = None
    hermitian: bool = False


def _update(
    routine: _Routine,
    alpha: complex,
    factors: tuple[Operand, Operand],
    beta: complex,
    c: Any,
    overwrite_c: Any,
    settings: Settings,
) -> Any:
    (a, b), old = factors, None if c is None else _matrix("c", c, routine.dtype, settings)
    beta = beta if old else 0.0
    overwrite = bool(old and overwrite_c and not old.library.refusal_to_write(c))
    with Call(a, b, old) as call:
        order, scalars = "C" if call.library.row_major else "F", Scalars.of(alpha, beta, settings)
        layouts = a.layout, b.layout, old and old.layout
        problem, new = cached(
            _pose, routine, *layouts, overwrite, order, call.device, scalars, settings.without_address()
        )
        if settings.accuracy == "exact":
            exact.check_operands(call, factors * scalars.multiplies)
            exact.check_operands(call, [old] if old and beta else [], np.finfo(routine.dtype).dtype)
        result = call.library.empty(new, order) if new else old
        assert result
        if not new and isinstance(result.value, np.ndarray) and not result.value.flags.writeable:
            raise ValueError("c is read-only, so overwrite_c cannot be honoured")
        if new and routine.triangle:  # for the other triangle
            with call.site.operations():
                call.view(result)[...] = call.array(old, old.layout) if old else 0
        addresses = {"a": a.address, "b": b.address, "c": old.address if old else 0, "out": result.address}
        product.multiply(problem, call.site, addresses, settings.workspace, alpha, beta)
    if new:
        return call.library.deliver(result)
    result.library.note_write(c)
    return c if isinstance(c, np.ndarray) else result.value


def _pose(
    routine: _Routine,
    a: Layout,
    b: Layout,
    c: Layout | None,
    overwrite: bool,
    order: str,
    device: Device,
    scalars: Scalars,
    settings: Settings,
) -> tuple[Problem, Layout | None]:
    """The problem, and the layout of a new result unless it is written to `c`."""
    dtype, trans_a, trans_b, triangle, hermitian = routine
    left, right = _stack("a", a, trans_a == 2), _stack("b", b, trans_b == 2)
    shapes = left.whole.shape[1:], right.whole.shape[1:]
    left, right = left.transposed() if trans_a else left, right if trans_b else right.transposed()
    if left.columns != right.columns:
        raise ValueError(
            f"cannot multiply shapes {shapes[0]} and {shapes[1]} with trans_a={trans_a} and trans_b={trans_b}: "
            f"the inner sizes {left.columns} and {right.columns} differ"
        )
    shape = left.rows, right.rows
    if c and _stack("c", c).whole.shape[1:] != shape:
        raise ValueError(f"c has shape {c.shape}, but the product has shape {shape}")
    in_place = c and overwrite and c.dtype == dtype and c.device == device and c.regular and c.is_packed("F")
    written = c if c and in_place else Layout.packed(c.shape if c else shape, dtype, device, order)
    out = _stack("out", written)
    addend = None if not (c and scalars.adds) else out if in_place or triangle else _stack("c", c)
    target = Target(out, addend, None, scalars.epilogue(hermitian))
    problem = Problem(
        Factor(left),
        Factor(right),
        target,
        dtype,
        settings,
        multiplies=scalars.multiplies,
        triangle=triangle,
        column_major=not triangle,
    )
    return problem, None if in_place else written


def _stack(name: str, layout: Layout, conjugate: bool = False) -> Stack:
    """A scalar is 1×1 and a vector is a column."""
    return Stack.of(name, layout, (), layout.axes[:1], layout.axes[1:], conjugate)


def _flag(name: str, value: Any, allowed: tuple[int, ...]) -> int:
    if value is None:
        return 0
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, not {value!r}")
    return int(value)


def _scalars(alpha: Any, beta: Any, dtype: DType, settings: Settings) -> tuple[complex, complex]:
    alpha, beta = _scalar("alpha", alpha, dtype), _scalar("beta", 0 if beta is None else beta, dtype)
    if dtype is _D or dtype is _Z or Scalars.of(alpha, beta, settings).fused:
        return alpha, beta
    if settings.accuracy == "exact":
        exact.check_scalars(dtype, alpha=alpha, beta=beta)
    with np.errstate(all="ignore"):  # what rounds to zero must read nothing, as zero does
        return complex(np.complex64(alpha)), complex(np.complex64(beta))


def _scalar(name: str, value: Any, dtype: DType) -> complex:
    number = as_number(name, value)
    if number.imag and dtype.kind == "c":
        return number
    if number.imag:
        _warn_of_imaginary_part(name)
    return float(number.real)


def _matrix(name: str, value: Any, dtype: DType, settings: Settings) -> Operand:
    """A real routine sees only the real part."""
    operand = door.describe(value)
    shape, _, own = operand.layout[:3]
    if len(shape) > 2:
        raise ValueError(f"{name} must be a matrix, but has shape {shape}; matmul takes stacks")
    if own.kind in "Om":
        if not all(
            isinstance(entry, numbers.Number) or hasattr(entry, "__float__") for entry in operand.value.flat
        ):
            raise TypeError(f"{name} must hold numbers only")
        cast = operand.value.astype(dtype)
        if settings.accuracy == "exact" and any(
            isinstance(x, int) and x != y
            for x, y in zip(operand.value.flat, cast.ravel().tolist(), strict=True)
        ):
            raise ValueError(f'accuracy="exact" cannot take integers that {dtype} would round')
        return door.describe(cast)
    if own.kind == "c" and dtype.kind != "c":
        _warn_of_imaginary_part(name)
        return operand._replace(layout=operand.layout._replace(dtype=np.empty(0, own).real.dtype))
    return operand


def _warn_of_imaginary_part(name: str) -> None:
    message = f"Casting complex values to real discards the imaginary part of {name}"
    report.warn_caller(message, np.exceptions.ComplexWarning)
