"""What QR, the SVD, `eigh` and the matrix functions share: tasks, checks, and the way to a library.

Each has a method made of products, which checks its own result and hands over to the library if that fails.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.context import KernelError
from ozaki.core.layout import Array, DType, Layout, Sizes, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.observers import observed
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.linalg import algebra
from ozaki.linalg import task as tasks
from ozaki.linalg.call import Operands, SolverCall
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.task import LEAST_FORCED, Task, must_emulate
from ozaki.planning.dispatch import Card

BOUND = 10  # This is c in the promised bounds, c·n·u.
MOST_BOUND = 0.1
MOST_FROBENIUS = 900  # A residual may be so many u of the matrix in the Frobenius norm, which is 10⁻¹³.
NARROWING = 4  # Norms up to the fourth root of the greatest number need no scaling.

Found = TypeVar("Found")
# A part of a result is a matrix on the device, or an array there or on the host.
Part: TypeAlias = Matrix | Array


class HandOver(Exception):
    """A method cannot vouch for its result on this matrix, so a library should take it."""


class NotFinite(HandOver):
    """The matrix holds an Inf or a NaN."""


class Decomposition(Task):
    """A routine on an m × n matrix that has a method of ours, made of products, beside the library's."""

    least_order: ClassVar[int]  # From this order, our method beats a GPU's library.
    least_entries: ClassVar[int] = 0  # It also needs so many entries in the matrix's first m × order block.

    def gains_on(self, card: Card) -> bool:
        """Returns whether our method beats the library on this card. In single precision it is not tried."""
        is_large = self.order >= self.least_order and self.m * self.order >= self.least_entries
        return is_large and self.dtype.char in "dD"

    def leaf_order(self, card: Card | None, settings: Settings) -> int | None:
        """Returns the order up to which blocks go to the library, or None if the whole matrix does."""
        if settings.method == "native" or self.members > 1 or (card and card.obstacle):
            return None
        if must_emulate(self.dtype, settings):
            return max(self.order // 4, LEAST_FORCED // 2) if self.order >= LEAST_FORCED else None
        return self.least_order if card and self.gains_on(card) else None

    def update_settings(self, settings: Settings) -> Settings:
        """Returns the options with the default accuracy replaced by "normwise", which the bounds allow."""
        return settings._replace(accuracy="normwise") if settings.accuracy == "entrywise" else settings

    def leaf_on(self, backend: Backend) -> int | None:
        """Returns `leaf_order` for a backend's card and options."""
        return cached(type(self).leaf_order, self, backend.card, backend.settings.without_address())

    def attempt(
        self, a: Matrix, ours: Callable[[Matrix], Found], library: Callable[[Matrix], Found]
    ) -> Found:
        """Returns what our method finds, or the library if ours would lose, fails or lacks memory."""
        backend = a.backend
        with observed(self, backend.context, backend.settings):
            is_short = False
            if self.leaf_on(backend):
                try:
                    return ours(a.on(backend.using(self.update_settings(backend.settings))))
                except HandOver:
                    pass
                except MemoryError:
                    is_short = True
                except KernelError:
                    if must_emulate(self.dtype, backend.settings):
                        raise
            if is_short:  # The method's memory is free only now that its error is gone.
                backend.context.release()
            return library(a)


def roundoff(backend: Backend) -> float:
    """Returns u: that of the type, or a larger one if the options ask for few bits."""
    bits = backend.settings.accuracy
    return max(float(np.finfo(backend.dtype).eps) / 2, 2.0 ** (1 - bits) if isinstance(bits, int) else 0)


def bound(a: Matrix) -> float:
    """Returns c·n·u for a matrix. It is never so large that it would let a meaningless result pass."""
    return min(BOUND * max(a.rows, a.columns, LEAST_FORCED) * roundoff(a.backend), MOST_BOUND)


def is_small(residual: float, a: Matrix, two_norm: float, frobenius: float) -> bool:
    """Returns whether a residual's Frobenius norm keeps both promises, for a matrix of these norms.

    Some room is left for the rounding errors of the residual itself.
    """
    return residual <= 0.8 * min(bound(a) * two_norm, MOST_FROBENIUS * roundoff(a.backend) * frobenius)


def require(holds: bool) -> None:
    """Hands over unless a check holds. Write it so that a NaN fails."""
    if not holds:
        raise HandOver


def require_orthonormal(Q: Matrix) -> None:
    """Hands over unless the columns are as orthonormal as promised."""
    require(is_small(algebra.distance_from_identity(algebra.gram(Q)), Q, 1, math.sqrt(Q.columns)))


def unit_factors(norms: Array, dtype: DType) -> Array:
    """Returns the powers of four that bring norms near 1, as far as such powers lie within the range."""
    limits = np.finfo(dtype)
    exponents = np.frexp(np.clip(norms, limits.tiny, limits.max))[1]
    return np.ldexp(1.0, -2 * np.clip(exponents // 2, 4 - limits.maxexp // 2, limits.maxexp // 2 - 4))


def moderated(a: Matrix) -> tuple[Matrix, float]:
    """Returns a matrix, or if it is tiny or huge a scaled copy, and the factor. It raises `NotFinite`."""
    norm, moderate = a.backend.one_norm(a), Moderate.of(a.backend.dtype, 2 * NARROWING)
    if math.isnan(norm):
        raise NotFinite
    if not norm or moderate.least <= norm <= moderate.greatest:
        return a, 1
    factor = float(unit_factors(norm, a.backend.dtype))
    scaled, further = moderated(algebra.weighted_sum((factor, a)))
    return scaled, factor * further


def unscale(a: Matrix, factor: float) -> None:
    """Undoes the scaling of `moderated` in a result that is proportional to the matrix."""
    if factor != 1:
        algebra.combine(a, (1 / factor, a))


@np.errstate(all="ignore")
def unscaled(values: NDArray, factors: Sequence[float], dtype: DType) -> NDArray:
    """Returns eigenvalues or singular values divided by these powers of two, in a type's precision."""
    exponent = sum(math.frexp(factor)[1] - 1 for factor in factors)
    return np.ldexp(values.astype(float), -exponent).astype(real_type(dtype))


def matrix_shape(operands: Operands, name: str = "a") -> tuple[int, int]:
    """Returns an operand's rows and columns, or raises SciPy's error if it is not a matrix or a batch."""
    shape = operands.shape(name)
    if len(shape) < 2:
        raise ValueError(f"expected a matrix, a 2-D array, but {name} has shape {shape}")
    return shape[-2], shape[-1]


class Result(NamedTuple):
    """One of a function's results, for one member of a batch."""

    shape: Sizes
    dtype: DType
    is_unitary: bool = False  # For an empty matrix, such a result is the identity, and any other is zero.


def run(
    call: SolverCall,
    results: Sequence[Result],
    check_finite: bool,
    carefully: Callable[..., Sequence[Part]],
    plainly: Callable[..., Sequence[Part] | None],
    in_batches: bool = True,
    columns_matter: bool = False,
) -> list[Array]:
    """Computes a public function's results, and returns them as the caller's kind of array.

    Both functions get the operands as matrices, which they must not change. `plainly` calls the library, also
    for a batch of small matrices, or returns None if it cannot. It gets only operands that need no scaling,
    as a whole or, if `columns_matter`, in any column. `carefully` takes any one member.
    """
    task, moderate = call.task, Moderate.of(call.task.dtype, NARROWING)
    assert isinstance(task, Decomposition)

    def parts_for(backend: Backend, operands: Sequence[Raw], is_short: bool = False) -> Sequence[Part] | None:
        if not task.order:
            return [_filled(result, 0) for result in results]
        matrices, is_plain = [backend.view(raw) or backend.load(raw) for raw in operands], True
        for matrix in matrices:
            norms = backend.start_norm_range(matrix)()
            if check_finite and math.isnan(norms.greatest):
                raise ValueError("array must not contain infs or NaNs")
            each_matters = columns_matter or matrix.members > 1
            is_plain &= moderate.holds(norms if each_matters else norms._replace(least=norms.greatest))
        if is_plain and (is_short or not task.leaf_on(backend)):
            with observed(task, backend.context, backend.settings), backend.context.operations():
                if (parts := plainly(*matrices)) is not None:
                    return parts
        try:
            return carefully(*matrices) if matrices[0].members == 1 else None
        except NotFinite:
            return [_filled(result, np.nan) for result in results]

    def for_batch(backend: Backend, *raws: Raw) -> None:
        parts = parts_for(backend, raws[len(results) :])
        if parts is None:
            for number in range(raws[0].shape[0]):
                for_batch(backend, *(raw.member(number) for raw in raws))
        else:
            for part, home in zip(parts, raws, strict=False):
                _store(backend, part, home)

    def for_one(backend: Backend) -> None:
        def compute(is_short: bool) -> list[Array]:
            parts = parts_for(backend, [*call.inputs.values()], is_short)
            return [_delivered(call, backend, part) for part in parts or ()]

        with contextlib.suppress(MemoryError):
            delivered[:] = compute(is_short=False)
        if not delivered:  # The library alone needs no copy of the operands or of the results.
            backend.context.release()
            delivered[:] = compute(is_short=True)

    if call.operands.batch:
        for result in results:
            call.add_result(result.shape, result.dtype)
        return call.run(for_batch, in_batches and bool(task.order))
    delivered: list[Array] = []
    tasks.run(task, call.library, call.context, call.settings, for_one)
    return delivered


def _filled(result: Result, value: float) -> Array:
    """Returns a result on the host that holds only NaN, or that is right for an empty matrix."""
    if result.is_unitary and not value:
        return np.eye(*result.shape, dtype=result.dtype)
    if result.dtype.kind == "i":  # These are pivots, which then move nothing.
        return np.arange(*result.shape, dtype=result.dtype)
    return np.full(result.shape, value, result.dtype)


def _store(backend: Backend, part: Part, home: Raw) -> None:
    """Writes a part to the memory of its result, in which a vector counts as a column."""
    if not home.layout.size:
        return
    if isinstance(part, Matrix):
        backend.store(algebra.explicit(part) if part.conjugate else part, home)
        return
    array = part if part.ndim == len(home.shape) else part[..., None]
    if target := backend.view(home):
        backend.assign(target, algebra.raw_of(array))
    else:
        backend.copy_array(algebra.raw_of(array), home)


def _delivered(call: SolverCall, backend: Backend, part: Part) -> Array:
    """Returns a part as the caller's kind of array. A library's own result of that kind is not copied."""
    library, device = call.library, call.context.device
    if isinstance(part, Matrix):
        shape, dtype = (part.rows, part.columns), backend.dtype
    elif library.namespace is None and isinstance(part, np.ndarray) == (device is None):
        return part
    else:
        shape, dtype = part.shape, part.dtype
    order = "C" if library.row_major else "F"
    layout = Layout.packed(shape, dtype, device, order)
    address, array = library.empty(layout, order)
    _store(backend, part, Raw(address, Layout.packed((*shape, 1)[:2], dtype, device, order), library))
    return library.deliver(array, layout)
