"""Gives the results of QR, the SVD and the symmetric eigenproblem in the formats of LAPACK and cuSOLVER.

Each public function but `carry_out` is the `adapter` of some rows of routines.py. It gets a backend, and then
by name the row's flags and the operands that it reads. It changes none of them, and returns its results by
the operands' names. So until it has returned, the original routine can still run.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.backend import Backend
from ozaki.core.context import OutOfMemory
from ozaki.core.matrix import Matrix
from ozaki.core.raw import Raw
from ozaki.core.stack import Triangle
from ozaki.hooks.preload.arguments import Arguments
from ozaki.hooks.preload.routines import WORKSPACE_LENGTHS, Subset, SvdJob
from ozaki.linalg import geqrf, gesvd, potrf, syevd
from ozaki.linalg.algebra import explicit
from ozaki.linalg.decomposition import HandOver, NotFinite

Results: TypeAlias = dict[str, Matrix | NDArray[np.generic]]


def carry_out(arguments: Arguments, adapter: Callable[..., Results], backend: Backend) -> None:
    """Does a caught decomposition. Unless `arguments.is_written_to` is then true, a failure wrote nothing."""
    request, arrays = arguments.request, arguments.arrays
    if not (backend.card or request.forced or request.has_no_original):
        raise OutOfMemory("the GPU cannot hold the matrix, and on the CPU the original routine is faster")
    inputs = {name: raw for name, raw in arrays.items() if arguments.operands[name].is_read}
    results = adapter(backend, **inputs, **arguments.flags())
    for name, result in results.items():
        if isinstance(result, Matrix) and result.conjugate:
            results[name] = explicit(result)
    if isinstance(values := results.get("s"), np.ndarray):
        arguments.decades = _decades(values)
    results["info"] = np.array(0)
    for name, length in WORKSPACE_LENGTHS.items():
        if name in arrays:
            results[name] = _at_least(getattr(request, length), arrays[name])

    arguments.is_written_to = True
    for name, result in results.items():
        if name not in arrays:
            continue
        if isinstance(result, Matrix):
            # Singular vectors may fill only a part of the matrix that they replace.
            target = arrays[name].block(range(result.rows), range(result.columns))
            backend.store(result, target, arguments.triangle_of(name))
        else:
            backend.store_integers(result, arrays[name])


def _decades(singular_values: NDArray[np.generic]) -> int:
    """Returns how many decades the singular values span, down to the rounding errors of the largest."""
    largest, least = singular_values.max().item(), singular_values.min().item()
    ratio = least / largest if 0 < largest < math.inf else 1
    return round(-math.log10(max(ratio, np.spacing(singular_values.dtype.type(1)).item())))


def _at_least(length: int, workspace: Raw) -> NDArray[np.generic]:
    """Returns a length that has sufficed, as the first entry of its workspace. It is never rounded down."""
    entry = np.array(length, workspace.layout.dtype).real
    return entry if int(entry) >= length else np.nextafter(entry, np.inf, dtype=entry.dtype)


def _unchanged(backend: Backend, operand: Raw, triangle: Triangle | None = None) -> Matrix:
    """Returns an operand as a matrix that must only be read, since it may be the caller's own memory."""
    return backend.load(operand, operand, by_columns=True, triangle=triangle)


def reflectors(backend: Backend, a: Raw) -> Results:
    """Does geqrf."""
    factored = backend.load(a)
    return {"tau": geqrf.factor(factored), "a": factored}


def explicit_q(backend: Backend, a: Raw, tau: Raw) -> Results:
    """Does orgqr. The columns beyond the reflectors may hold anything."""
    (rows, columns), (count, _) = a.shape, tau.shape
    vectors = _unchanged(backend, a.block(range(rows), range(count)))
    scalars = backend.to_host(_unchanged(backend, tau))[:, 0]
    if not (backend.are_finite(vectors) and np.isfinite(scalars).all()):
        raise NotFinite
    return {"a": geqrf.form_q(vectors, scalars, columns)}


def svd_by_one_job(backend: Backend, a: Raw, job: int) -> Results:
    """Does gesdd, which overwrites a with the singular vectors of its longer side if it is asked to."""
    rows, columns = a.shape
    of_shorter_side = SvdJob.SOME if job == SvdJob.OVERWRITES else job
    jobs = (job, of_shorter_side) if rows >= columns else (of_shorter_side, job)
    return _svd(_unchanged(backend, a), *jobs)


def svd_by_two_jobs(backend: Backend, a: Raw, job: int, job_v: int) -> Results:
    """Does gesvd, unless the matrix is graded and the accuracy is one that keeps small entries' digits."""
    matrix = _unchanged(backend, a)
    if backend.settings.accuracy in ("entrywise", "exact") and not gesvd.has_alike_norms(matrix):
        raise HandOver("the matrix is graded, and the original may find its small singular values better")
    return _svd(matrix, job, job_v)


def _svd(a: Matrix, job_u: int, job_v: int) -> Results:
    """Returns the singular values, and U and Vᴴ under the names of the operands that their jobs choose."""
    is_full = (job_u if a.rows >= a.columns else job_v) == SvdJob.ALL
    u, s, v = gesvd.decompose(a, is_full, bool(job_u or job_v))
    results: Results = {"s": s}
    if u and job_u:
        results["a" if job_u == SvdJob.OVERWRITES else "u"] = u
    if v and job_v:
        results["a" if job_v == SvdJob.OVERWRITES else "v"] = v.H
    return results


def svd_with_plain_v(backend: Backend, a: Raw, vectors: int, econ: int) -> Results:
    """Does cuSOLVER's gesvdj, which gives V where the others give Vᴴ."""
    u, s, v = gesvd.decompose(_unchanged(backend, a), not econ, bool(vectors))
    return {"s": s, "u": u, "v": v} if u and v else {"s": s}


def eigenpairs(
    backend: Backend,
    a: Raw,
    vectors: int,
    lower: int,
    b: Raw | None = None,
    kind: int = 1,
    subset: int | None = None,
    first: int = 0,
    last: int = 0,
) -> Results:
    """Does a symmetric eigensolver. One that has a `subset` gives its vectors in z, and the others in a."""
    triangle: Triangle = "lower" if lower else "upper"

    def with_lower_triangle(operand: Raw) -> Matrix:
        matrix = _unchanged(backend, operand, triangle)
        return matrix if lower else matrix.H

    results: Results = {}
    if b:  # The routine leaves b's Cholesky factor in its place.
        results["b"] = factor = backend.load(b, triangle=triangle)
        if potrf.factor(factor if lower else factor.T).any():
            raise HandOver("b is not positive definite")
    w, x = syevd.decompose(with_lower_triangle(a), bool(vectors), b and with_lower_triangle(b), kind)
    wanted = slice(first - 1, last) if subset == Subset.BY_INDEX else slice(None)
    count = len(w[wanted])
    if x:
        results["a" if subset is None else "z"] = x[:, wanted]
    # Every vector has converged, and may be nonzero from its first row to its last.
    supports = np.repeat([[1], [len(w)]], count, axis=1)
    return results | {
        "w": w[wanted],
        "found": np.array(count),
        "supports": supports,
        "failures": np.zeros(count),
    }
