"""The statistics that the measure stage keeps for each row of a factor, and for all its rows together.

A factor's *table* holds a `ROW` record for each row of each matrix, and after those an *occupancy* for each
*slab* of `SLAB` rows. An occupancy is a 64-bit word that tells where along k the slab has nonzeros: bit
c >> shift is set if chunk c has one in a finite row. `occupancy_shift` gives the shift.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.schemes.scheme import CHUNK, Scaling

# The floats of a record are in units of 2^top. A row of zeros, or one with an Inf or NaN, has zero in every
# field but the last. "Row statistics" and "The floor F" in docs/accuracy.md say how they are found.
ROW = np.dtype(
    [
        ("top", "i4"),  # This is the exponent of the largest real or imaginary part.
        ("lowest", "i4"),  # This is the exponent of the lowest set bit.
        ("norm", "f4"),  # This is at least the 2-norm.
        ("total", "f4"),  # This is at least the 1-norm.
        ("mean", "f4"),  # This is at most √k times the mean of the clipped magnitudes.
        ("deviation", "f4"),  # This is at least √k times their standard deviation.
        ("nonfinite", "i8"),  # This is 1 if the row holds an Inf or NaN.
    ]
)
RowRecords: TypeAlias = NDArray[np.void]

# A record's `norm` and `total` are at most this many times the true norms.
NORM_EXCESS = 1.0625
TOTAL_EXCESS = 1.5

# This many rows share an occupancy.
SLAB = 256
# While it runs, the measure stage holds this many bytes for each chunk of a row.
CHUNK_RECORD = 32

# If one factor is triangular, `mean` and `deviation` are taken over runs of columns, as `steps.Support` says.
# There are RUNS runs of whole chunks. One is used only if it has k / LEAST_SHARE columns, and also LEAST_RUN
# columns or all of k.
RUNS = 32
LEAST_SHARE = 16
LEAST_RUN = 256


class Summary(NamedTuple):
    """The largest value of each of several figures over a factor's finite, nonzero rows, or 0 if it has none.

    Most figures are a field of `ROW`, its inverse, or the ratio of two fields, and are named accordingly.

    Attributes:
        nonfinite: 1 if any row at all holds an Inf or NaN.
        width: The number of bits from a row's highest set bit to its lowest.
        span: A row's norm once it is scaled just enough to be all integers. That is the least row range in
            which it is not rounded.
    """

    nonfinite: float
    width: float
    span: float
    norm: float
    inverse_norm: float
    inverse_total: float
    inverse_mean: float
    total_per_norm: float
    norm_per_mean: float
    total_per_mean: float
    deviation_per_mean: float


Summaries: TypeAlias = tuple[Summary, Summary]
# A summary is stored as this many float64 numbers.
FIGURES = len(Summary._fields)


def table_bytes(matrices: int, rows: int) -> int:
    """Returns the size of the table of a factor that has so many matrices, each of so many rows."""
    return occupancies_start(matrices, rows, matrices)


def occupancies_start(matrices: int, rows: int, matrix: int) -> int:
    """Returns how many bytes into a factor's table the occupancies of matrix number `matrix` begin."""
    return matrices * rows * ROW.itemsize + matrix * -(-rows // SLAB) * 8


def spans(rows: RowRecords) -> NDArray[np.float64]:
    """Returns each row's span, the least row range in which it is not rounded. It is capped near 2¹⁰⁰⁰."""
    return np.ldexp(rows["norm"].astype(float), np.minimum(rows["top"] - rows["lowest"], 1000))


def occupancy_shift(k: int) -> int:
    """Returns an s such that a row of k columns needs at most 64 bits, if each bit stands for 2ˢ chunks."""
    chunks = -(-k // CHUNK)
    return max(chunks.bit_length() - 6, 0)


def occupancy_bits(k: int) -> int:
    """Returns how many bits of an occupancy a row of k columns uses."""
    last_chunk = (k - 1) // CHUNK
    return (last_chunk >> occupancy_shift(k)) + 1


def scale_exponents(rows: RowRecords, scaling: Scaling) -> NDArray[np.int64]:
    """Returns the exponent of each row's scale: the largest s for which 2ˢ times its size is within range."""
    size = np.where(scaling.by_norm & (rows["norm"] > 0), rows["norm"], 1).astype(float)
    # The floor of the logarithm of a quotient is the exponent field of the difference of the bit patterns.
    octaves = (np.float64(scaling.row_range).view(np.int64) - size.view(np.int64)) >> 52
    return octaves + scaling.octaves - rows["top"]
