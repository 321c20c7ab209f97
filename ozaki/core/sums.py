"""A weighted sum of matrices, which a device computes in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.typing import NDArray

from ozaki.core.matrix import Matrix

MOST_TERMS = 4
LARGEST_SIGNED_LU = 64  # A device's `factor_signed` takes matrices up to this order.


class Sum(NamedTuple):
    """The sum of some weighted matrices, of `shift` times the identity, and of `noise` times fixed noise.

    The noise is real and uniform in [−1, 1), and an entry's depends only on its row and column.
    """

    terms: Sequence[tuple[float, Matrix]]
    shift: float = 0
    noise: float = 0
    # These are added to the first term's weight. They have a number for each row, or column, of each member.
    row_weights: NDArray | None = None
    column_weights: NDArray | None = None
    hermitian: bool = False  # This says that only the lower triangle is computed, and is then mirrored.
