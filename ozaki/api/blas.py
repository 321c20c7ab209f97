"""The level-3 routines of `scipy.linalg.blas`, with SciPy's conventions and without its accidents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from ozaki import product, report
from ozaki.api import arrays, foreign
from ozaki.api.arrays import DType, Gpu
from ozaki.operand import PLAIN, Array, Epilogue, Stack, Triangle, on_gpu
from ozaki.settings import Options, resolve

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
    if foreign.among(a, b, c):

        def lent(a: Array, b: Array, c: Array, overwrite_c: bool) -> Array:
            return _gemm(dtype, alpha, a, b, beta, c, trans_a, trans_b, overwrite_c, options)

        return _on_foreign(lent, [a, b], c, overwrite_c)

    settings = resolve(options)
    alpha, beta = _scalar("alpha", alpha, dtype), _scalar("beta", 0 if beta is None else beta, dtype)
    trans_a, trans_b = _flag("trans_a", trans_a, (0, 1, 2)), _flag("trans_b", trans_b, (0, 1, 2))
    a, b = _matrix("a", a, dtype), _matrix("b", b, dtype)
    (m, k), (n, inner) = a.shape[:: -1 if trans_a else 1], b.shape[:: 1 if trans_b else -1]
    if k != inner:
        raise ValueError(
            f"cannot multiply shapes {a.shape} and {b.shape} with trans_a={trans_a} and trans_b={trans_b}: "
            f"the inner sizes {k} and {inner} differ"
        )
    gpu = arrays.gpu_of(a, b, c)
    result, out, addend = _output(c, (m, n), dtype, gpu, overwrite_c, reads_c=beta != 0)
    a, b = arrays.as_factors(a, b, dtype, gpu)
    left = Stack(a.T if trans_a else a, 0, 1, trans_a == 2)
    right = Stack(b if trans_b else b.T, 0, 1, trans_b == 2)
    target = Stack(out)
    epilogue = PLAIN
    if beta != 0:
        epilogue = Epilogue(alpha, beta, target if addend is out else Stack(addend))
    elif alpha != 1:
        epilogue = Epilogue(alpha)
    product.multiply(left, right, target, settings, epilogue, column_major=True)
    return result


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
    if foreign.among(a, c):

        def lent(a: Array, c: Array, overwrite_c: bool) -> Array:
            return _rank_k(routine, dtype, alpha, a, beta, c, trans, lower, overwrite_c, options)

        return _on_foreign(lent, [a], c, overwrite_c)

    settings = resolve(options)
    hermitian = routine == "zherk"
    alpha, beta = _scalar("alpha", alpha, dtype), _scalar("beta", 0 if beta is None else beta, dtype)
    if hermitian and (alpha.imag or beta.imag):
        raise ValueError(f"zherk needs a real alpha and beta, not {alpha} and {beta}")
    trans = _flag(f"{routine}'s trans", trans, _TRANSPOSITIONS[routine])
    triangle: Triangle = "lower" if _flag("lower", lower, (0, 1)) else "upper"
    a = _matrix("a", a, dtype)
    n = a.shape[1 if trans else 0]
    gpu = arrays.gpu_of(a, c)
    result, out, addend = _output(c, (n, n), dtype, gpu, overwrite_c, reads_c=True)
    if addend is not out:
        with arrays.using(gpu):
            out[...] = addend  # for the other triangle
    a = arrays.as_factor(a, dtype)
    a = arrays.completing(a, a, dtype, gpu)
    if beta == 1 and (alpha == 0 or a.size == 0):
        hermitian = False  # the BLAS returns at once, and leaves even an imaginary diagonal as it was
    rows = a.T if trans else a
    left = Stack(rows, conjugate=hermitian and trans == 2)
    right = Stack(rows, conjugate=hermitian and trans == 0)
    target = Stack(out)
    product.multiply(left, right, target, settings, Epilogue(alpha, beta, target if beta else None), triangle)
    return result


def _on_foreign(routine: Callable[..., Array], operands: list[Any], c: Any, overwrite_c: Any) -> Any:
    overwrite_c = bool(overwrite_c) and not foreign.refusal_to_write(c)
    return foreign.call(lambda *lent: routine(*lent, overwrite_c), operands, c)


def _flag(name: str, value: Any, allowed: tuple[int, ...]) -> int:
    if value is None:
        return 0
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, not {value!r}")
    return int(value)


def _scalar(name: str, value: Any, dtype: DType) -> complex:
    number = arrays.as_number(name, value)
    if dtype is _S or dtype is _C:
        with np.errstate(all="ignore"):
            number = complex(np.complex64(number))  # what rounds to zero must read nothing, as zero does
    if not number.imag:
        return float(number.real)
    if dtype.kind == "c":
        return number
    _warn_of_imaginary_part(name)
    return number.real


def _matrix(name: str, value: Any, dtype: DType) -> Array:
    """A scalar is 1×1 and a vector is a column. A real routine sees only the real part."""
    array = arrays.as_array(value)
    if array.ndim > 2:
        raise ValueError(f"{name} must be a matrix, but has shape {array.shape}; matmul takes stacks")
    if array.dtype.kind == "c" and dtype.kind != "c":
        _warn_of_imaginary_part(name)
        array = array.real
    if array.ndim == 2:
        return array
    return array[:, None] if array.ndim else array[None, None]


def _warn_of_imaginary_part(name: str) -> None:
    message = f"Casting complex values to real discards the imaginary part of {name}"
    report.warn_caller(message, np.exceptions.ComplexWarning)


def _output(
    c: Any, shape: tuple[int, int], dtype: DType, gpu: Gpu, overwrite_c: Any, reads_c: bool
) -> tuple[Any, Array, Array]:
    """What to return, the same memory as a matrix of `shape`, and the old `c` as one if `reads_c`."""
    if c is None:
        out = arrays.empty(shape, dtype, gpu, "F")
        if reads_c:
            with arrays.using(gpu):
                out.fill(0)
        return out, out, out

    given = arrays.as_array(c)
    old = _matrix("c", given, dtype)
    if old.shape != shape:
        raise ValueError(f"c has shape {given.shape}, but the product has shape {shape}")
    usable = given.dtype == dtype and given.flags.f_contiguous and arrays.is_aligned(given)
    if overwrite_c and usable and (gpu is None or on_gpu(given)):
        if gpu is None and not given.flags.writeable:
            raise ValueError("c is read-only, so overwrite_c cannot be honoured")
        return c if isinstance(c, np.ndarray) else given, old, old
    result = arrays.empty(given.shape, dtype, gpu, "F")
    addend = arrays.moved(arrays.cast(old, dtype), gpu) if reads_c else None
    return result, _matrix("c", result, dtype), addend
