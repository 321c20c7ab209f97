"""The products, sums and norms of `Matrix` views that the decompositions are written in.

Products follow the options of their first factor's backend. Short vectors, such as eigenvalues, are NumPy's.
"""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ozaki.api import level3
from ozaki.arrays.adapters import raw_of
from ozaki.core.backend import Backend
from ozaki.core.layout import Array
from ozaki.core.matrix import Matrix
from ozaki.core.sums import Sum
from ozaki.cpu import entrywise as on_host

PROBES = 32  # A check that does not form a whole residual applies it to so many vectors.
PROBE_MARGIN = 2.5  # The norm that the probes find must be so many times under its bound.


def _passes(a: Matrix) -> ModuleType:
    """Returns the module that makes passes over a matrix on its device."""
    return _on_gpu() if a.backend.card else on_host


@functools.cache
def _on_gpu() -> ModuleType:
    """Returns a GPU's passes, whose module needs CuPy."""
    from ozaki.cuda import entrywise

    return entrywise


def product(
    a: Matrix,
    b: Matrix,
    out: Matrix | None = None,
    alpha: float = 1,
    beta: float = 0,
    addend: Matrix | None = None,
) -> Matrix:
    """Returns alpha·a·b + beta·addend, in `out` or in new memory. The addend is `out` by default."""
    out = out or a.backend.empty(a.rows, b.columns, a.members)
    (left, trans_a), (right, trans_b) = a.as_factor(), b.as_factor()
    settings, addend_raw = a.backend.settings, addend and addend.raw
    level3.gemm(alpha, left, right, beta, out.raw, trans_a, trans_b, settings, addend=addend_raw)
    return out


def gram(a: Matrix, out: Matrix | None = None) -> Matrix:
    """Returns the lower triangle of aᴴ·a, in `out` or in new memory. The rest is not written."""
    out, is_complex = out or a.backend.empty(a.columns, a.columns), a.backend.dtype.kind == "c"
    factor, trans = (a.T, 0) if a.conjugate else (a, 1 + is_complex)
    level3.rank_k(1, factor.raw, 0, out.raw, trans, 1, is_complex, a.backend.settings)
    return out


def combine(target: Matrix, *terms: tuple[float, Matrix], **others: Any) -> Matrix:
    """Writes a weighted sum to the target, and returns that. The keywords are the fields of a `Sum`.

    With no terms, the target becomes zero. Weights for rows or columns are added to the first term's own, so
    `combine(X, (0, X), column_weights=w)` multiplies each column of X by its entry of w.
    """
    _passes(target).combine(target, Sum(terms, **others))
    return target


def weighted_sum(*terms: tuple[float, Matrix], **others: Any) -> Matrix:
    """Returns what `combine` computes, in new memory and by columns."""
    like = terms[0][1]
    return combine(like.backend.empty(like.rows, like.columns, like.members), *terms, **others)


def explicit(a: Matrix) -> Matrix:
    """Returns a view, such as an adjoint, as new memory that lies by columns and is not conjugated."""
    return weighted_sum((1, a))


def identity(backend: Backend, rows: int, columns: int) -> Matrix:
    """Returns a new matrix with ones on its diagonal, and zeros everywhere else."""
    return combine(backend.empty(rows, columns), shift=1)


def frobenius(a: Matrix) -> float:
    """Returns the Frobenius norm of one matrix. Its squares must neither overflow nor all underflow."""
    return math.sqrt(_passes(a).sum_squares(a))


def distance_from_identity(lower: Matrix) -> float:
    """Turns the lower triangle of a Hermitian G into the whole of G − I, and returns ‖G − I‖ (Frobenius)."""
    return frobenius(combine(lower, (1, lower), shift=-1, hermitian=True))


def factor_signed(a: Matrix) -> None:
    """Factors a − S = L·U for a small matrix, where each sign on S's diagonal makes its pivot larger."""
    _passes(a).factor_signed(a)


def diagonal(a: Matrix) -> NDArray:
    """Waits for the stored diagonal, and returns a copy of it on the host: one row for each member."""
    return np.array(a.backend.to_host(a.diagonal)[..., 0, :])


def upload(values: NDArray, backend: Backend) -> Matrix:
    """Returns a small matrix, or a batch, that is on the host, as a new one on a backend's device."""
    *members, rows, columns = values.shape
    result = backend.empty(rows, columns, *members)
    backend.context.upload(result.address, values.mT.astype(backend.dtype, order="C"))
    return result


def adopt(array: Array, backend: Backend) -> Matrix:
    """Returns a library's result on the backend's device as a matrix, with no copy if it has the type."""
    raw = raw_of(array)
    matrix = backend.load(raw, raw)
    matrix.owner = matrix.owner, array  # If the matrix is a view of the array, this keeps its memory.
    return matrix


def probes(backend: Backend, rows: int) -> Matrix:
    """Returns fixed columns of noise, scaled so that the Frobenius norm of E·probes estimates that of E.

    The chance that the estimate is too small by `PROBE_MARGIN` is at most about 10⁻⁸.
    """
    return combine(backend.empty(rows, PROBES), noise=math.sqrt(3 / PROBES))
