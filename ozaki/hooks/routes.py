"""Which functions of NumPy, SciPy, PySCF and CuPy are replaced, and what each becomes in ozaki's terms.

A route takes the arguments of the function that it replaces. It returns `NotImplemented` to leave a call
to that function.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ozaki.api import blas
from ozaki.api.matmul import matmul
from ozaki.api.tensors import dot, einsum, tensordot
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.arrays.raw_pointers import raw_of
from ozaki.core.context import HOST
from ozaki.core.layout import Array, on_gpu
from ozaki.core.settings import resolve
from ozaki.linalg.gesv import NumPySolve
from ozaki.linalg.task import gains, run

Route: TypeAlias = Callable[..., Any]
Place: TypeAlias = tuple[str, str]  # a module or class, and the name of an attribute

BLAS_FUNCTIONS = ("dgemm", "zgemm", "sgemm", "cgemm", "dsyrk", "zsyrk", "zherk", "ssyrk", "csyrk", "cherk")
_GEMM = ("alpha", "a", "b", "beta", "c", "trans_a", "trans_b", "overwrite_c")
_RANK_K = ("alpha", "a", "beta", "c", "trans", "lower", "overwrite_c")
_EMULATED_TYPES = "fdFD"
LEAST_SOLVED = 512  # the order from which NumPy's copies miss the cache


def _numpy_solve(a: Array, b: Array, signature: str = "") -> Array:
    """NumPy copies to LAPACK's order and back a column at a time, which takes longer than a GPU's solve."""
    if not (b.size and b.ndim in (1, 2) and a.shape == (len(b),) * 2 and len(a) >= LEAST_SOLVED):
        return NotImplemented
    if not a.dtype == b.dtype == (np.complex128 if "D" in signature else np.float64):
        return NotImplemented
    task, settings = NumPySolve(len(b), b[0].size, b.dtype), resolve({})
    if not gains(task, None, settings):
        return NotImplemented
    x, info = np.empty(b.shape, b.dtype), np.zeros(1, int)
    operands = [raw_of(each if each.ndim == 2 else each[:, None]) for each in (a, b, x, info)]
    # Here NumPy would take an invalid operation for a singular matrix.
    with np.errstate(all="ignore"), suppress(MemoryError):
        run(task, NUMPY, HOST, settings, lambda backend: task.in_place(backend, *operands))
        if not info[0]:
            return x
    return NotImplemented


def _scipy_blas(name: str, /, *args: Any, **kwargs: Any) -> Array:
    """SciPy reads only an operand's values, whatever its mask, unit, labels or library."""
    given = dict(zip(_GEMM if name.endswith("gemm") else _RANK_K, args, strict=False), **kwargs)
    if len(given) != len(args) + len(kwargs):
        return NotImplemented
    c = given.get("c")
    for key in given.keys() & _GEMM[:5]:
        if isinstance(given[key], int | float | complex) or (given[key] is None and key in ("beta", "c")):
            continue
        with suppress(TypeError):  # an array on a GPU, which ozaki takes though SciPy does not
            given[key] = np.asarray(given[key])
            if given[key].dtype.kind not in "biufc":
                return NotImplemented
    if given.get("overwrite_c") and given.get("c") is not c and not given["c"].flags.writeable:
        return NotImplemented
    result = getattr(blas, name)(**given)
    return c if result is given.get("c") and isinstance(c, np.ndarray) else result


def _pyscf_gemm(
    dtype: type,
    /,
    trans_a: str,
    trans_b: str,
    m: int,
    n: int,
    k: int,
    a: Array,
    b: Array,
    c: Array,
    alpha: complex = 1,
    beta: complex = 0,
    offseta: int = 0,
    offsetb: int = 0,
    offsetc: int = 0,
) -> Array:
    """PySCF's in-place GEMM on blocks of row-major arrays."""
    if 0 in (m, n, k) or not all(x.size and x.dtype == dtype and x.flags.c_contiguous for x in (a, b, c)):
        return NotImplemented
    left, right = _factor(a, trans_a, (m, k), offseta), _factor(b, trans_b, (k, n), offsetb)
    einsum("mk,kn->mn", left, right, out=_block(c, (m, n), offsetc), alpha=alpha, beta=beta)
    return c


def _factor(array: Array, trans: str, shape: tuple[int, int], offset: int) -> Array:
    if trans in "Nn":
        return _block(array, shape, offset)
    transposed = _block(array, shape[::-1], offset).T
    return transposed.conj() if trans in "Cc" else transposed


def _block(array: Array, shape: tuple[int, int], offset: int) -> Array:
    """The block of a row-major array that starts `offset` entries in."""
    size = array.itemsize
    return np.ndarray(shape, array.dtype, array, offset * size, (array.shape[1] * size, size))


def _pyscf_einsum(
    subscripts: str, *tensors: Any, alpha: complex = 1, beta: complex = 0, out: Any = None, **others: Any
) -> Array:
    """The contractions that `lib.einsum` leaves to NumPy: small ones, and those that are not one GEMM."""
    # NumPy's einsum ignores a subclass, unless it optimizes or the subclass takes the call over.
    hooks = {getattr(type(x), "__array_function__", None) for x in tensors}
    if not others.get("optimize") and hooks == {np.ndarray.__array_function__}:
        tensors = tuple(map(np.asarray, tensors))
    plain = all(type(x) is np.ndarray for x in (tensors if out is None else (*tensors, out)))
    if len(tensors) < 2 or not plain or not _emulated(tensors, out) or others.keys() - {"optimize"}:
        return NotImplemented
    if np.ndim(alpha) or np.ndim(beta) or np.result_type(*tensors, alpha, beta) != np.result_type(*tensors):
        return NotImplemented
    return einsum(subscripts, *tensors, out=out, alpha=alpha, beta=0 if out is None else beta)


def _cupy_product(product: Route, /, a: Any = None, b: Any = None, out: Any = None, **others: Any) -> Array:
    if others or not _emulated_on_gpu((a, b), out):
        return NotImplemented
    return product(a, b, out)


def _cupy_tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    return tensordot(a, b, axes) if _emulated_on_gpu((a, b)) else NotImplemented


def _cupy_einsum(*arguments: Any, optimize: Any = False, **others: Any) -> Array:
    # What is left to CuPy still has its pairwise products caught, as calls of `cupy.matmul`.
    if len(arguments) < 3 or not isinstance(arguments[0], str) or others or not isinstance(optimize, bool):
        return NotImplemented
    return einsum(*arguments) if _emulated_on_gpu(arguments[1:]) else NotImplemented


def _emulated(operands: tuple[Array, ...], out: Array | None) -> bool:
    """Whether the types are ones that ozaki emulates, with no cast into `out`."""
    if not all(x.dtype.char in _EMULATED_TYPES for x in operands):
        return False
    return out is None or out.dtype == np.result_type(*(x.dtype for x in operands))


def _emulated_on_gpu(operands: tuple[Any, ...], out: Any = None) -> bool:
    return all(map(on_gpu, operands)) and (out is None or on_gpu(out)) and _emulated(operands, out)


# Keyed by the module whose import makes the places exist. The places lie as deep as they can, so that
# names bound before the patch (`einsum = lib.einsum` heads many of PySCF's modules) still lead here.
ROUTES: dict[str, Mapping[Place, Route]] = {
    "numpy.linalg": {("numpy.linalg._umath_linalg", name): _numpy_solve for name in ("solve", "solve1")},
    "scipy.linalg": {
        (module, name): functools.partial(_scipy_blas, name)
        for module in ("scipy.linalg.blas", "scipy.linalg._fblas")  # `get_blas_funcs` reads the second
        for name in BLAS_FUNCTIONS
    },
    "pyscf.lib": {
        ("pyscf.lib.numpy_helper", "_dgemm"): functools.partial(_pyscf_gemm, np.float64),
        ("pyscf.lib.numpy_helper", "_zgemm"): functools.partial(_pyscf_gemm, np.complex128),
        ("pyscf.lib.numpy_helper", "_numpy_einsum"): _pyscf_einsum,
    },
    "cupy": {
        ("cupy", "matmul"): functools.partial(_cupy_product, matmul),
        ("cupy", "dot"): functools.partial(_cupy_product, dot),
        ("cupy", "tensordot"): _cupy_tensordot,
        ("cupy", "einsum"): _cupy_einsum,
        ("cupy:ndarray", "__matmul__"): functools.partial(_cupy_product, matmul),
        ("cupy:ndarray", "dot"): functools.partial(_cupy_product, dot),
    },
}

# With TBLIS as its backend, `lib.einsum` would reach none of the places above. 2.12 renamed the switch.
SWITCHED_OFF = {"pyscf.lib": [("pyscf.lib.numpy_helper", name) for name in ("FOUND_TBLIS", "EINSUM_BACKEND")]}
