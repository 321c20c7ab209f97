"""Lists the functions of NumPy, SciPy, PySCF and CuPy that `patch` replaces, and has a route for each.

A route takes the arguments of the function that it replaces, and makes the same call to ozaki. It returns
`NotImplemented` to leave a call to the original function.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy

from ozaki.api import blas
from ozaki.api.matmul import matmul
from ozaki.api.tensors import dot, einsum, tensordot
from ozaki.arrays.adapters import raw_of
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import HOST
from ozaki.core.layout import Array, on_gpu
from ozaki.core.settings import resolve
from ozaki.linalg.gesv import NumPySolve
from ozaki.linalg.task import gains, run

Route: TypeAlias = Callable[..., Array]

BLAS_FUNCTIONS = ("dgemm", "zgemm", "sgemm", "cgemm", "dsyrk", "zsyrk", "zherk", "ssyrk", "csyrk", "cherk")
_GEMM_PARAMETERS = ("alpha", "a", "b", "beta", "c", "trans_a", "trans_b", "overwrite_c")
_RANK_K_PARAMETERS = ("alpha", "a", "beta", "c", "trans", "lower", "overwrite_c")
_NUMERIC_PARAMETERS = ("alpha", "a", "b", "beta", "c")
_EMULATED_TYPES = "fdFD"
# From this release, SciPy's result is of the same subclass of ndarray as `c`, and has any mask of c's.
_SCIPY_KEEPS_SUBCLASSES = np.lib.NumpyVersion(scipy.__version__) >= "1.18.1"
LEAST_SOLVED = 512  # From this order, NumPy's copies miss the cache.


class Place(NamedTuple):
    """Names an attribute that `patch` replaces."""

    owner: str  # This is a module or a class, in the notation of `pkgutil.resolve_name`.
    name: str


def _numpy_solve(a: Array, b: Array, signature: str = "") -> Array:
    """Solves a large system in place of the ufunc behind `numpy.linalg.solve`.

    NumPy copies to LAPACK's order and back a column at a time, which takes longer than a GPU's solve.
    """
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


def _scipy_blas(name: str, /, *args: Array, **kwargs: Array) -> Array:
    """Calls ozaki's BLAS routine of this name in place of SciPy's.

    SciPy reads only an operand's values, whatever its mask, unit, labels or library, so this does the same.
    """
    parameters = _GEMM_PARAMETERS if name.endswith("gemm") else _RANK_K_PARAMETERS
    arguments = dict(zip(parameters, args, strict=False), **kwargs)
    if len(arguments) != len(args) + len(kwargs):  # SciPy should report the surplus or repeated argument.
        return NotImplemented
    original_c = arguments.get("c")
    for key in arguments.keys() & _NUMERIC_PARAMETERS:
        value = arguments[key]
        if isinstance(value, int | float | complex) or (value is None and key in ("beta", "c")):
            continue
        with suppress(TypeError):  # An array on a GPU raises this. ozaki takes one, though SciPy does not.
            arguments[key] = np.asarray(value)
            if arguments[key].dtype.kind not in "biufc":
                return NotImplemented
    is_c_converted = arguments.get("c") is not original_c
    if arguments.get("overwrite_c") and is_c_converted and not arguments["c"].flags.writeable:
        return NotImplemented
    result = getattr(blas, name)(**arguments)
    if not isinstance(original_c, np.ndarray) or type(original_c) is np.ndarray:
        return result
    if result is arguments["c"]:  # SciPy returns the very object that it has overwritten.
        return original_c
    if _SCIPY_KEEPS_SUBCLASSES and result.shape == original_c.shape:
        like_c = np.empty_like(original_c, result.dtype, order="F")
        np.asarray(like_c)[...] = result
        return like_c
    return result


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
    """Computes PySCF's `_dgemm` or `_zgemm`, which updates a block of the row-major array `c` in place."""
    if 0 in (m, n, k) or not all(x.size and x.dtype == dtype and x.flags.c_contiguous for x in (a, b, c)):
        return NotImplemented
    left = _pyscf_factor(a, trans_a, (m, k), offseta)
    right = _pyscf_factor(b, trans_b, (k, n), offsetb)
    einsum("mk,kn->mn", left, right, out=_block(c, (m, n), offsetc), alpha=alpha, beta=beta)
    return c


def _pyscf_factor(array: Array, trans: str, shape: tuple[int, int], offset: int) -> Array:
    """Returns the block that starts `offset` entries into an array, with `trans` applied to give `shape`."""
    if trans in "Nn":
        return _block(array, shape, offset)
    transposed = _block(array, shape[::-1], offset).T
    return transposed.conj() if trans in "Cc" else transposed


def _block(array: Array, shape: tuple[int, int], offset: int) -> Array:
    """Returns a view of the block of a row-major array that starts `offset` entries in."""
    size = array.itemsize
    return np.ndarray(shape, array.dtype, array, offset * size, (array.shape[1] * size, size))


def _pyscf_einsum(
    subscripts: str,
    *tensors: Array,
    alpha: complex = 1,
    beta: complex = 0,
    out: Array = None,
    **others: object,
) -> Array:
    """Computes the contractions that PySCF's `lib.einsum` leaves to NumPy, being small or not one GEMM."""
    # NumPy's einsum ignores a subclass, unless it optimizes or the subclass takes the call over.
    hooks = {getattr(type(x), "__array_function__", None) for x in tensors}
    if not others.get("optimize") and hooks == {np.ndarray.__array_function__}:
        tensors = tuple(map(np.asarray, tensors))
    plain = all(type(x) is np.ndarray for x in (tensors if out is None else (*tensors, out)))
    if len(tensors) < 2 or not plain or not _has_emulated_types(tensors, out) or others.keys() - {"optimize"}:
        return NotImplemented
    if np.ndim(alpha) or np.ndim(beta) or np.result_type(*tensors, alpha, beta) != np.result_type(*tensors):
        return NotImplemented
    return einsum(subscripts, *tensors, out=out, alpha=alpha, beta=0 if out is None else beta)


def _cupy_product(
    product: Route, /, a: Array = None, b: Array = None, out: Array = None, **others: object
) -> Array:
    """Calls `product`, which is ozaki's `matmul` or `dot`, in place of CuPy's function or method."""
    if others or not _can_emulate_on_gpu((a, b), out):
        return NotImplemented
    return product(a, b, out)


def _cupy_tensordot(a: Array, b: Array, axes: int | Sequence[int | Sequence[int]] = 2) -> Array:
    """Calls `ozaki.tensordot` in place of CuPy's."""
    return tensordot(a, b, axes) if _can_emulate_on_gpu((a, b)) else NotImplemented


def _cupy_einsum(
    subscripts: object = None, /, *operands: Array, optimize: object = False, **others: object
) -> Array:
    """Calls `ozaki.einsum` in place of CuPy's, for a plain contraction of two or more operands.

    What is left to CuPy still has its pairwise products caught, as calls of `cupy.matmul`.
    """
    if len(operands) < 2 or not isinstance(subscripts, str) or others or not isinstance(optimize, bool):
        return NotImplemented
    return einsum(subscripts, *operands) if _can_emulate_on_gpu(operands) else NotImplemented


def _has_emulated_types(operands: tuple[Array, ...], out: Array | None) -> bool:
    """Returns whether the operands have types that ozaki emulates, with no cast needed into `out`."""
    if not all(x.dtype.char in _EMULATED_TYPES for x in operands):
        return False
    return out is None or out.dtype == np.result_type(*(x.dtype for x in operands))


def _can_emulate_on_gpu(operands: tuple[Array, ...], out: Array | None = None) -> bool:
    """Returns whether the operands and any `out` are CuPy arrays, of types that ozaki emulates."""
    are_on_gpu = all(map(on_gpu, operands)) and (out is None or on_gpu(out))
    return are_on_gpu and _has_emulated_types(operands, out)


# Each key is the module whose import makes its places exist. The places lie as deep as they can, so that
# names bound before the patch (`einsum = lib.einsum` heads many of PySCF's modules) still lead here.
ROUTES: dict[str, Mapping[Place, Route]] = {
    "numpy.linalg": {Place("numpy.linalg._umath_linalg", name): _numpy_solve for name in ("solve", "solve1")},
    "scipy.linalg": {
        Place(module, name): functools.partial(_scipy_blas, name)
        for module in ("scipy.linalg.blas", "scipy.linalg._fblas")  # `get_blas_funcs` reads the second.
        for name in BLAS_FUNCTIONS
    },
    "pyscf.lib": {
        Place("pyscf.lib.numpy_helper", "_dgemm"): functools.partial(_pyscf_gemm, np.float64),
        Place("pyscf.lib.numpy_helper", "_zgemm"): functools.partial(_pyscf_gemm, np.complex128),
        Place("pyscf.lib.numpy_helper", "_numpy_einsum"): _pyscf_einsum,
    },
    "cupy": {
        Place("cupy", "matmul"): functools.partial(_cupy_product, matmul),
        Place("cupy", "dot"): functools.partial(_cupy_product, dot),
        Place("cupy", "tensordot"): _cupy_tensordot,
        Place("cupy", "einsum"): _cupy_einsum,
        Place("cupy:ndarray", "__matmul__"): functools.partial(_cupy_product, matmul),
        Place("cupy:ndarray", "dot"): functools.partial(_cupy_product, dot),
    },
}

# A patch sets these attributes to None. With TBLIS as its backend, `lib.einsum` would reach none of the
# places above. The switch has two names because PySCF 2.12 renamed it.
SWITCHED_OFF = {
    "pyscf.lib": [Place("pyscf.lib.numpy_helper", name) for name in ("FOUND_TBLIS", "EINSUM_BACKEND")]
}
