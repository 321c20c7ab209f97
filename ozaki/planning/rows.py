"""What measuring tells about each row of an operand, and about all of them together."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.schemes.scheme import CHUNK, Scaling

# A row of zeros, or one with an Inf or NaN, has zero in every field but the last.
ROW = np.dtype(
    [
        ("top", "i4"),  # the exponent of the largest part; the floats below are in units of 2^top
        ("lowest", "i4"),  # the exponent of the lowest set bit
        ("norm", "f4"),  # ≥ the 2-norm
        ("total", "f4"),  # ≥ the 1-norm
        ("mean", "f4"),  # ≤ √k times the mean of the clipped magnitudes
        ("deviation", "f4"),  # ≥ √k times their standard deviation
        ("nonfinite", "i8"),
    ]
)
# After a factor's rows come the 64-bit occupancies of their slabs. Bit c >> shift is set if chunk c has a
# nonzero in a finite row of the slab.
SLAB = 256
# Beside a triangular factor, `mean` and `deviation` are over runs of columns: see steps.Support. There are so
# many RUNS, of whole chunks, and those that count have at least a share of k and a number of columns.
RUNS, LEAST_SHARE, LEAST_RUN = 32, 16, 256
CHUNK_RECORD = 32  # bytes that measuring holds for each chunk of a row
NORM_EXCESS, TOTAL_EXCESS = 1.0625, 1.5  # `norm` and `total` are at most this many times the truth


class Summary(NamedTuple):
    """The largest value of each figure over the finite, nonzero rows; zero if there are none."""

    nonfinite: float  # 1 if any row holds an Inf or NaN
    width: float  # bits from the highest set one to the lowest
    span: float  # the room in which a row rounds exactly
    norm: float
    inverse_norm: float
    inverse_total: float
    inverse_mean: float
    total_per_norm: float
    norm_per_mean: float
    total_per_mean: float
    deviation_per_mean: float


Summaries: TypeAlias = tuple[Summary, Summary]
FIGURES = len(Summary._fields)


def table_bytes(matrices: int, rows: int) -> int:
    return occupancies_start(matrices, rows, matrices)


def occupancies_start(matrices: int, rows: int, matrix: int) -> int:
    """How many bytes into a factor's table those of this matrix lie."""
    return matrices * rows * ROW.itemsize + matrix * -(-rows // SLAB) * 8


def spans(rows: NDArray[np.void]) -> NDArray[np.float64]:
    return np.ldexp(rows["norm"].astype(float), np.minimum(rows["top"] - rows["lowest"], 1000))


def occupancy_shift(k: int) -> int:
    return max((-(-k // CHUNK)).bit_length() - 6, 0)


def occupancy_bits(k: int) -> int:
    return ((k - 1) // CHUNK >> occupancy_shift(k)) + 1


def scale_exponents(rows: NDArray[np.void], scaling: Scaling) -> NDArray[np.int64]:
    """For each row, the largest s with 2ˢ · size ≤ room."""
    size = np.where(scaling.by_norm & (rows["norm"] > 0), rows["norm"], 1).astype(float)
    # The floor of the logarithm of a quotient is the exponent field of the difference of the bit patterns.
    octaves = (np.float64(scaling.row_range).view(np.int64) - size.view(np.int64)) >> 52
    return octaves + scaling.octaves - rows["top"]
