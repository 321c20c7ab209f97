"""`qr`, which takes Cholesky QR where that gives Q directly, and otherwise Householder's."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import scipy

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.layout import Array
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options
from ozaki.linalg import algebra, cholesky_qr, decomposition_call, geqrf, underflow
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import NotFinite
from ozaki.linalg.decomposition_call import Part, Result, matrix_shape
from ozaki.linalg.geqrf import Geqrf
from ozaki.linalg.operands import Operands

_MODES = "full", "qr", "r", "economic", "raw"


class DirectQr(Geqrf):
    """The QR factorization of a matrix that is not wide, with a Q of its shape. It needs no reflectors."""

    least_entries = 2**20

    def pays_with_strong_fp64(self) -> bool:
        return True


def decompose(a: Matrix, columns: int) -> tuple[Matrix, Matrix]:
    """Returns so many columns of Q and as many rows of R, where `columns` is at least min(m, n)."""
    scaled, factors = geqrf.with_moderate_columns(a)
    is_direct = columns == a.columns

    def by_reflectors(A: Matrix) -> tuple[Matrix, Matrix]:
        reflectors = algebra.explicit(A)
        tau = geqrf.factor_moderate(reflectors, tries_cholesky=not is_direct)
        return geqrf.form_q(reflectors, tau, columns), _upper(reflectors, columns)

    task = DirectQr(a.rows, a.columns, a.backend.dtype)
    Q, R = task.attempt(scaled, cholesky_qr.factor, by_reflectors) if is_direct else by_reflectors(scaled)
    return Q, R if factors is None else algebra.combine(R, (0, R), column_weights=1 / factors)


def _upper(a: Matrix, rows: int) -> Matrix:
    """Returns a copy of so many rows, with zeros below the diagonal."""
    R = algebra.combine(a.backend.empty(rows, a.columns))
    a.backend.copy(a[:rows, :].T, R.T, lower_only=True)
    return R


def _task_for(operands: Operands, mode: str) -> Geqrf:
    """Checks the operand of `qr`, and returns its task."""
    m, n = matrix_shape(operands)
    is_direct = m >= n if mode == "economic" else m == n and mode not in ("r", "raw")
    return (DirectQr if is_direct else Geqrf)(m, n, operands.lapack_type())


@compilable
def qr(
    a: Array,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
    **options: Unpack[Options],
) -> tuple[Array, ...]:
    """Return Q and R of a = Q·R, as `scipy.linalg.qr` does. With `pivoting`, LAPACK does it on the host."""

    def carefully(a: Matrix) -> Sequence[Part]:
        if pivoting:
            if not a.backend.are_finite(a):
                raise NotFinite
            return by_scipy(a)
        if has_q:
            return decompose(a, rows)
        reflectors = a.copy()
        tau = geqrf.factor(reflectors)
        return (reflectors, tau, _upper(reflectors, rows)) if mode == "raw" else (_upper(reflectors, rows),)

    def plainly(a: Matrix) -> Sequence[Part] | None:
        if a.members == 1 and not a.backend.card:
            return by_scipy(a)
        if pivoting or not has_q:
            return None
        q, r = a.backend.context.xp.linalg.qr(a.values, "reduced" if rows < m else "complete")
        diagonal = a.backend.start_norm_range(algebra.adopt(r, a.backend).diagonal)()
        return (q, r) if diagonal.least >= underflow.least_safe(dtype) else None

    def by_scipy(a: Matrix) -> Sequence[Part]:
        values = a.backend.to_host(a)
        first, *others = scipy.linalg.qr(values, mode=mode, pivoting=pivoting, check_finite=False)
        return (*first, *others) if mode == "raw" else (first, *others)

    if mode not in _MODES:
        raise ValueError("Mode argument should be one of ['full', 'r', 'economic', 'raw']")
    call = SolverCall(_task_for, options, mode, a=a)
    m, n, dtype, has_q = call.task.m, call.task.n, call.task.dtype, mode not in ("r", "raw")
    rows = min(m, n) if mode in ("economic", "raw") else m
    results = [Result((m, rows), dtype, is_unitary=True)] if has_q else []
    results += [Result((m, n), dtype), Result((rows,), dtype)] if mode == "raw" else []
    results += [Result((rows, n), dtype)]
    if pivoting:
        results += [Result((n,), np.dtype(np.int32))]
        call.settings = call.settings._replace(method="native", accuracy="entrywise", device="cpu")
    found = decomposition_call.run(call, results, check_finite, carefully, plainly, columns_matter=True)
    return ((found[0], found[1]), *found[2:]) if mode == "raw" else tuple(found)
