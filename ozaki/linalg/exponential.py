"""The matrix exponential, by scaling, a Taylor polynomial and squaring, so that it needs only products.

The polynomial is evaluated as Paterson and Stockmeyer do (SIAM J. Comput. 2, 1973). The scaling follows from
the norms of powers, as in Al-Mohy and Higham (SIAM J. Matrix Anal. Appl. 31, 2009). Scaling too far usually
loses digits, because the diagonal is then nearly 1. So those ones are kept apart for as long as that helps.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np
import scipy
from numpy.linalg import LinAlgError
from numpy.typing import NDArray

from ozaki.api.frameworks.compilers import compilable
from ozaki.arrays.adapters import raw_of
from ozaki.core.layout import Array
from ozaki.core.matrix import Matrix
from ozaki.core.settings import Options, Settings
from ozaki.linalg import algebra, decomposition_call, entries
from ozaki.linalg.algebra import combine, product
from ozaki.linalg.call import SolverCall
from ozaki.linalg.decomposition import NARROWING, Decomposition, NotFinite, roundoff
from ozaki.linalg.decomposition_call import Part, Result
from ozaki.linalg.operands import Operands
from ozaki.linalg.scaling import Moderate

POWERS = 4  # The polynomial is one in A⁴, whose coefficients are sums of lower powers.
HARMLESS_SQUARINGS = 3  # So few squarings cannot magnify the errors much, and need no care.
DEGREES = 8, 12, 16  # Each takes one more product. Beyond these, a squaring gains more.


class Expm(Decomposition):
    """The exponential of a matrix of order m."""

    name, least_order = "expm", 257

    @property
    def multiply_adds(self) -> float:
        return 8 * self.m**3

    def update_settings(self, settings: Settings) -> Settings:
        """Returns the options as they are. Normwise products would lose a block beside a larger one."""
        return settings


def _reach(degree: int, u: float) -> float:
    """Returns the norm up to which Taylor's polynomial is the exponential of a matrix that is within u."""
    return 0.95 * (u * math.factorial(degree + 1)) ** (1 / degree)


def exponential(A: Matrix) -> Matrix:
    """Returns the exponential of a finite matrix, or of a batch, whose members are then all scaled alike."""
    backend, u, squarings = A.backend, min(roundoff(A.backend), 2.0**-24), 0
    given, moderate = A, Moderate.of(backend.dtype, NARROWING)
    while (norm := backend.one_norm(A)) > moderate.bounds.greatest:  # The powers would overflow.
        halvings = min(math.frexp(norm)[1] - moderate.limit if norm < math.inf else 64, 64)
        A, squarings = algebra.weighted_sum((2.0**-halvings, A)), squarings + halvings
    square = product(A, A)
    powers = A, square, product(square, A), product(square, square)
    third, fourth = [backend.start_norm_range(each) for each in powers[2:]]
    size = max(math.cbrt(third().greatest), fourth().greatest ** 0.25)
    degree = next((each for each in DEGREES if size <= _reach(each, u)), DEGREES[-1])
    halvings = math.ceil(math.log2(max(size / _reach(degree, u), 1)))
    F = _taylor_less_one(powers, degree, 2.0**-halvings)
    del A, square, powers
    squarings += halvings
    if squarings > HARMLESS_SQUARINGS:
        return _squared(F, squarings, _eigenvalues_if_triangular(given))
    X = combine(F, (1, F), shift=1)
    for _ in range(squarings):
        X = product(X, X)
    return X


def _eigenvalues_if_triangular(A: Matrix) -> NDArray | None:
    """Returns each member's diagonal as a row if all of them are triangular, and otherwise None."""
    are_triangular = entries.are_lower(A) | entries.are_lower(A.T)
    return np.array(A.backend.to_host(A.diagonal)) if are_triangular.all() else None


def _taylor_less_one(powers: Sequence[Matrix], degree: int, scale: float) -> Matrix:
    """Returns Taylor's polynomial of scale·A less the identity, given A, A², A³ and A⁴. It spoils A⁴."""

    def coefficients(first: int, count: int) -> Matrix:
        terms = [(scale**j / math.factorial(first + j), powers[j - 1]) for j in range(1, count + 1)]
        return algebra.weighted_sum(*terms, shift=1 / math.factorial(first) if first else 0)

    if scale < 1:  # Scaling the fourth power itself keeps its products within the range.
        combine(powers[-1], (scale**POWERS, powers[-1]))
    last = degree - POWERS
    total = coefficients(last, POWERS - 1)
    combine(total, (1, total), (1 / math.factorial(degree), powers[-1]))
    for first in reversed(range(0, last, POWERS)):
        total = product(powers[-1], total, coefficients(first, POWERS - 1), beta=1)
    return total


def _squared(F: Matrix, times: int, eigenvalues: NDArray | None) -> Matrix:
    """Returns I + F squared so many times, and spoils F. A triangle's `eigenvalues` keep its diagonal exact.

    The matrix is held as D + F, where D is a diagonal of ones and zeros. A one moves into F once its entry
    has shrunk, since the two would cancel from then on.
    """
    backend, other = F.backend, F.backend.empty(F.rows, F.rows, F.members)
    are_apart = np.ones((F.members, 1, F.rows) if F.members > 1 else (1, F.rows), bool)
    for left in range(times, -1, -1):
        if eigenvalues is not None:
            exponents = eigenvalues.astype(complex if backend.dtype.kind == "c" else float) * 2.0**-left
            are_apart &= abs(np.exp(exponents)) >= 0.5 if left else False
            exact = np.where(are_apart, np.expm1(exponents), np.exp(exponents))
            combine(F.diagonal, (1, algebra.upload(exact, backend)))
        elif are_apart.any():
            moving = are_apart & (abs(1 + backend.to_host(F.diagonal)) < 0.5 if left else True)
            if moving.any():
                combine(F.diagonal, (1, F.diagonal), (1, algebra.upload(moving, backend)))
                are_apart &= ~moving
        if left:
            if are_apart.all():  # (D + F)² = D + (D·F + F·D + F²)
                combine(other, (2, F))
            elif are_apart.any():
                combine(other, (0, F), row_weights=are_apart, column_weights=are_apart)
            F, other = product(F, F, other, beta=int(are_apart.any())), F
    return F


def _by_scipy(a: Matrix) -> Matrix:
    """Returns SciPy's exponential of a matrix or a batch, which is computed on the host."""
    values = scipy.linalg.expm(a.backend.to_host(a))
    return a.backend.load(raw_of(values))


def _on_gpu(a: Matrix) -> Matrix:
    """Stands in for the exponential that a GPU's libraries lack. With too little memory, SciPy does it."""
    with contextlib.suppress(MemoryError):
        return exponential(a)
    a.backend.context.release()
    return _by_scipy(a)


def _task_for(operands: Operands) -> Expm:
    """Checks the operand of `expm`, and returns its task. As in SciPy, all integers give float64."""
    shape, layout = operands.shape("a"), operands.layouts["a"]
    if len(shape) < 2 and layout.size != 1:
        raise LinAlgError("The input array must be at least two-dimensional")
    if layout.shape[-1] != layout.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    dtype = operands.lapack_type() if layout.dtype.kind in "fc" else np.dtype(float)
    return Expm(layout.shape[-1], layout.shape[-1], dtype)


@compilable
def expm(a: Array, **options: Unpack[Options]) -> Array:
    """Return the exponential of a matrix, as `scipy.linalg.expm` does. Inf or NaN in it gives all NaN."""

    def carefully(a: Matrix) -> Sequence[Part]:
        if math.isnan(a.backend.one_norm(a)):
            raise NotFinite
        instead = _on_gpu if a.backend.card and not task.leaf_on(a.backend) else _by_scipy
        return (task.attempt(a, exponential, instead),)

    def plainly(a: Matrix) -> Sequence[Part]:
        return (_on_gpu(a) if a.backend.card else scipy.linalg.expm(a.values),)

    call = SolverCall(_task_for, options, a=a)
    task = Expm(call.task.m, call.task.m, call.task.dtype)
    return decomposition_call.run(call, [Result((task.m, task.m), task.dtype)], False, carefully, plainly)[0]
