"""What QR, the SVD, `eigh` and the matrix functions share: their tasks, checks and scaling.

Each has a method made of products, which checks its own result and hands over to the library if that fails.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.context import KernelError
from ozaki.core.layout import Array, DType, real_type
from ozaki.core.matrix import Matrix
from ozaki.core.observers import observed
from ozaki.core.settings import Settings
from ozaki.engine import outcomes
from ozaki.linalg import algebra
from ozaki.linalg.scaling import Moderate
from ozaki.linalg.task import LEAST_FORCED, Task, must_emulate
from ozaki.planning.dispatch import Card

BOUND = 10  # This is c in the promised bounds, c·n·u.
MOST_BOUND = 0.1  # However few the bits, a result with a larger error fails its check.
MOST_FROBENIUS = 900  # A residual may be so many u of the matrix in the Frobenius norm, which is 10⁻¹³.
NARROWING = 4  # Norms up to the fourth root of the greatest number need no scaling.

Parameters = ParamSpec("Parameters")
Found = TypeVar("Found")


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
            lacks_memory = False
            if self.leaf_on(backend):
                try:
                    return ours(a.on(backend.using(self.update_settings(backend.settings))))
                except HandOver:
                    pass
                except MemoryError:
                    lacks_memory = True
                except KernelError as error:
                    if must_emulate(self.dtype, backend.settings):
                        raise
                    outcomes.obstacle(error)  # This warns, once.
            if lacks_memory:  # The method's memory is free only now that its error is gone.
                backend.context.release()
            return library(a)


def ignoring_flags(function: Callable[Parameters, Found]) -> Callable[Parameters, Found]:
    """Decorates a function so that it overflows and underflows in silence, as LAPACK does.

    With `np.errstate` as the decorator, our warnings would name NumPy as their caller.
    """

    @functools.wraps(function)
    def silent(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Found:
        with np.errstate(all="ignore"):
            return function(*arguments, **keywords)

    return silent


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
    """Returns a matrix and 1, or if it is tiny or huge a scaled copy and its factor.

    An Inf or a NaN in the matrix raises `NotFinite`.
    """
    norm, moderate = a.backend.one_norm(a), Moderate.of(a.backend.dtype, 2 * NARROWING)
    if math.isnan(norm):
        raise NotFinite
    if not norm or moderate.bounds.least <= norm <= moderate.bounds.greatest:
        return a, 1
    factor = float(unit_factors(norm, a.backend.dtype))
    scaled, further = moderated(algebra.weighted_sum((factor, a)))
    return scaled, factor * further


def unscale(a: Matrix, factor: float) -> None:
    """Undoes the scaling of `moderated` in a result that is proportional to the matrix."""
    if factor != 1:
        algebra.combine(a, (1 / factor, a))


def unscaled(values: NDArray, factors: Sequence[float], dtype: DType) -> NDArray:
    """Returns eigenvalues or singular values divided by these powers of two, in a type's precision."""
    exponent = sum(math.frexp(factor)[1] - 1 for factor in factors)
    return np.ldexp(values.astype(float), -exponent).astype(real_type(dtype))
