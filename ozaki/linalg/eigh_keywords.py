"""`eigh`, with SciPy's keywords and errors. The solver behind it is in syevd.py."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, Unpack

import numpy as np
import scipy
from numpy.typing import NDArray

from ozaki.api.frameworks.compilers import compilable
from ozaki.core.layout import Array, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options
from ozaki.linalg import algebra, decomposition_call, syevd, underflow
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import bound
from ozaki.linalg.decomposition_call import Part, Result
from ozaki.linalg.operands import Operands
from ozaki.linalg.syevd import Syevd

LARGEST_WITHOUT_DRIFT = 32  # Up to this order, the Jacobi method stays far within our bounds.
_DRIVERS = "ev", "evd", "evr", "evx", "gv", "gvd", "gvx"


def _task_for(operands: Operands) -> Syevd:
    """Checks the operands of `eigh`, and returns its task."""
    order = syevd.checked_order(operands)
    return Syevd(order, order, operands.lapack_type())


def _check_keywords(driver: str | None, is_generalized: bool, kind: int, has_subset: bool) -> None:
    """Raises SciPy's error if `eigh`'s keywords do not go together."""
    if is_generalized and kind not in (1, 2, 3):
        raise ValueError('"type" keyword only accepts 1, 2, and 3.')
    if driver is None:
        return
    if driver not in _DRIVERS:
        raise ValueError(f'"{driver}" is unknown. Possible values are None and {", ".join(_DRIVERS)}.')
    if driver.startswith("g") and not is_generalized:
        raise ValueError(
            f"{driver} requires input b array to be supplied for generalized eigenvalue problems."
        )
    if driver.startswith("e") and is_generalized:
        raise ValueError(f'"{driver}" does not accept input b array for standard eigenvalue problems.')
    if has_subset and driver[-1] in "vd":
        raise ValueError(f'"{driver}" cannot compute subsets of eigenvalues')


class _Subset(NamedTuple):
    """The eigenvalues that are wanted: those with these indices that are above `low` and up to `high`."""

    indices: range
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(by_index: Sequence[int] | None, by_value: Sequence[float] | None, order: int) -> "_Subset":
        """Returns the subset that SciPy's keywords name, or raises SciPy's error."""
        if by_index is not None and by_value is not None:
            raise ValueError("Either index or value subset can be requested.")
        if by_index is not None and order:
            first, last = map(int, by_index)
            if not 0 <= first <= last < order:
                raise ValueError(
                    f"Requested eigenvalue indices are not valid. Valid range is [0, {order - 1}] and "
                    f"start <= end, but start={first}, end={last} is given"
                )
            return _Subset(range(first, last + 1))
        low, high = (-math.inf, math.inf) if by_value is None else by_value
        if not low < high:
            raise ValueError(
                "Requested eigenvalue bounds are not valid. Valid range is (-inf, inf) and low < high, but "
                f"low={low}, high={high} is given"
            )
        return _Subset(range(order), low, high)

    def among(self, values: NDArray) -> slice:
        """Returns where the wanted ones lie among all the eigenvalues."""
        start = np.searchsorted(values, self.low, "right") if self.low > -math.inf else self.indices.start
        stop = np.searchsorted(values, self.high, "right") if self.high < math.inf else self.indices.stop
        return slice(int(start), int(stop))


def _all_by_library(a: Matrix, lower: bool, vectors: bool) -> Sequence[Array] | None:
    """Returns the library's solution of a standard problem, or None if underflow may have spoiled it."""
    backend = a.backend
    needs_check = backend.card and a.members == 1
    if needs_check and not vectors:  # The check on eigenvalues alone needs both triangles.
        return None
    found = syevd.library_eigh(backend.context.xp, a.values, lower, vectors)
    if needs_check and not underflow.has_unit_norms(algebra.adopt(found[1], backend), backend.dtype):
        return None
    if backend.card and vectors and a.members > 1 and a.rows > LARGEST_WITHOUT_DRIFT:
        return _without_drift(backend.context.xp, *found)
    return found


def _without_drift(xp: ModuleType, values: Array, vectors: Array) -> Sequence[Array]:
    """Returns a batch's eigenpairs with unit vectors, and with the values corrected to match.

    cuSOLVER solves a batch by Jacobi rotations, whose errors add up in the vectors' lengths.
    """
    lengths = xp.linalg.norm(vectors, axis=-2)
    # Only values that are equal to rounding can change places, so their vectors need not follow.
    return xp.sort(values / lengths**2), vectors / lengths[..., None, :]


def _by_scipy(a: Matrix, b: Matrix | None, eigvals_only: bool, **keywords: object) -> Sequence[Array] | None:
    """Returns SciPy's solution of one problem on the host, or None if its vectors break our bound."""
    found = scipy.linalg.eigh(
        a.values, b and b.values, eigvals_only=eigvals_only, check_finite=False, **keywords
    )
    if eigvals_only:
        return (found,)
    values, vectors = found
    if b or not values.size:
        return found
    # LAPACK's routines for subsets can leave close eigenvalues' vectors far from orthogonal.
    loss = algebra.distance_from_identity(algebra.gram(algebra.adopt(vectors, a.backend)))
    return found if loss < bound(a) else None


@compilable
def eigh(
    a: Array,
    b: Array = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    driver: str | None = None,
    refine: bool = False,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]:
    """Return the eigenvalues w and eigenvectors v of a·v = b·v·diag(w), as `scipy.linalg.eigh` does.

    With `refine`, the eigenpairs are right to their last bit or two, or there is a warning.
    """

    def carefully(a: Matrix, b: Matrix | None = None) -> Sequence[Part]:
        a, b = (a, b) if lower else (a.H, b and b.H)
        values, X = syevd.decompose(a, not eigvals_only, b, type, refine)
        wanted = subset.among(values)
        return (values[wanted], X[:, wanted]) if X else (values[wanted],)

    def plainly(a: Matrix, b: Matrix | None = None) -> Sequence[Part] | None:
        if refine:
            return None
        if not (b or has_subset or driver):
            return _all_by_library(a, lower, not eigvals_only)
        if a.backend.card or a.members > 1:
            return None
        return _by_scipy(
            a,
            b,
            lower=lower,
            eigvals_only=eigvals_only,
            type=type,
            subset_by_index=None if subset_by_index is None else (subset.indices[0], subset.indices[-1]),
            subset_by_value=subset_by_value,
            driver=driver,
        )

    has_subset = subset_by_index is not None or subset_by_value is not None
    _check_keywords(driver, b is not None, type, has_subset)
    if refine and b is not None:
        raise ValueError("refine=True is for the standard problem, and does not take b")
    call = SolverCall(_task_for, options, a=a) if b is None else SolverCall(_task_for, options, a=a, b=b)
    if subset_by_value is not None and call.operands.batch:
        raise ValueError(
            "subset_by_value takes no batch, whose members could have different numbers of values"
        )
    order, dtype = call.task.order, call.task.dtype
    subset = _Subset.of(subset_by_index, subset_by_value, order)
    results = [Result((len(subset.indices),), real_type(dtype)), Result((order, len(subset.indices)), dtype)]
    found = decomposition_call.run(
        call, results[: 1 if eigvals_only else 2], check_finite, carefully, plainly
    )
    return found[0] if eigvals_only else (found[0], found[1])
