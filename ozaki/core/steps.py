"""The steps that programs are made of. cpu/ and cuda/ each carry out every one of them."""

import struct
from typing import NamedTuple, TypeAlias

from ozaki.core.job import OPEN, Epilogue, Gate, Levels, Planes, Trial
from ozaki.core.stack import Address, Block, Stack, Triangle, View
from ozaki.schemes.scheme import Budget, Scheme

SELECTION = struct.Struct(
    "qd22dd2dq"
)  # what SelectPrecision leaves for the host: planning/selection.py's Selection
# On the device, so many bytes after the level: a count of Measure's blocks, both summaries, and the votes.
FINISHED, SUMMARIES, VOTES = 8, 16, 192
UNSETTLED, HOPELESS = -1, -2  # selections that are no level


class Table(NamedTuple):
    """A record for each row of a window, and an occupancy for each slab: see planning/rows.py."""

    first: Address
    slabs: Address
    pitch: int  # the rows of a whole matrix
    first_row: int
    shift: int


class Panel(NamedTuple):
    """A window of a factor, with the records of its rows and the shifts of its columns."""

    view: View
    rows: Table
    shifts: Address | None


class Result(NamedTuple):
    """Where a block's entries go, and whether decode or repair writes each."""

    block: Block
    out: View
    addend: View | None
    bias: View | None
    epilogue: Epilogue
    triangle: Triangle | None
    left_rows: Table
    right_rows: Table
    levels: Levels | None = None
    level: int = 0  # entries above it are repaired


class Reach(NamedTuple):
    """The most that an entry may need, by each way of proving it, for emulation to win."""

    moments: float
    magnitudes: float
    spans: float


class Sampling(NamedTuple):
    """From planning/screening.py."""

    blocks: int
    chunk_step: int
    hard_from: float
    reaches: tuple[Reach, ...]
    limits: tuple[int, int, int]  # of the Votes


class Screen(NamedTuple):
    """Vote on whether a sample of entries could be emulated in time."""

    left: View
    right: View
    block: Block
    sampling: Sampling
    votes: Address


class Votes(NamedTuple):
    words: Address | None = None
    blocks: int = 0
    most_expensive: int = 0
    least_graded: int = 0
    most_hard: int = 0


class Rung(NamedTuple):
    """A budget as SelectPrecision tests it; planning/selection.py has the test."""

    left: float
    right: float
    least_span: float


class Ladder(NamedTuple):
    accuracy: str  # "entrywise", "normwise" or "bits"
    margins: tuple[float, float]
    rungs: tuple[Rung, ...]


class MeasuredSide(NamedTuple):
    summary: Address
    rows: Table
    matrices: int


class SelectPrecision(NamedTuple):
    """Reduce two summaries to the first level that they prove. It goes to `selection`, and if `awaited`
    to the host."""

    sides: tuple[MeasuredSide, ...]
    votes: Votes
    selection: Address
    awaited: bool
    occupancy_bits: int
    ladder: Ladder


class Support(NamedTuple):
    """Where one factor is triangular, each sum runs from one end of k to its diagonal. The moments are then
    taken over such runs: that factor's over each row's own, and the other's over the worst."""

    direction: int = 0  # 1 if the runs share the last column, -1 if the first; 0 if no factor is triangular
    own: bool = False


class Measured(NamedTuple):
    panel: Panel
    chunks: Address  # scratch
    summary: Address
    first: bool  # whether the summary starts afresh
    support: Support = Support()


class Measure(NamedTuple):
    """Unless the votes find it hopeless, fill in one or two panels' tables and raise their summaries."""

    sides: tuple[Measured, ...]
    votes: Votes = Votes()
    selector: SelectPrecision | None = None  # which follows in the same launch


class Prove(NamedTuple):
    """Find each entry's first sufficient level, and add to the tallies what each level would leave."""

    trial: Trial
    block: Block
    triangle: Triangle | None
    left: Table
    right: Table
    magnitudes: Address | None
    levels: Levels | None
    tallies: Address | None


class Encode(NamedTuple):
    """Unless the planes must be `complete`, blocks of zeros may be left out, as Multiply skips them."""

    sides: tuple[tuple[Panel, Planes], ...]
    gate: Gate = OPEN
    complete: bool = False


class Multiply(NamedTuple):
    """Add the products over the block's part of k to the sums; the first part starts them afresh."""

    scheme: Scheme
    left: Planes
    right: Planes
    block: Block
    triangle: Triangle | None
    sums: Address
    tables: tuple[Table, Table]
    gate: Gate = OPEN


class Decode(NamedTuple):
    budget: Budget
    sums: Address
    result: Result
    gate: Gate = OPEN


class Repair(NamedTuple):
    left: View
    right: View
    result: Result
    triangles: tuple[Triangle | None, ...]  # of the factors. The zeros outside them must meet no Inf or NaN


class Blas(NamedTuple):
    """out = alpha · left · rightᵀ + beta · out, natively. Each stack has one axis of rows and of columns."""

    routine: str  # of the BLAS, without its letter
    left: Stack
    right: Stack
    out: Stack
    triangle: Triangle | None
    epilogue: Epilogue  # only for whether it is mirrored


class Finish(NamedTuple):
    """Add the bias and apply the activation. Without a `product`, first make `out` beta times itself."""

    out: Stack
    bias: Stack | None
    epilogue: Epilogue
    triangle: Triangle | None
    product: bool


class Copy(NamedTuple):
    """On one device. It casts, broadcasts over the batch, and conjugates if just one stack says so."""

    source: Stack
    target: Stack


class Send(NamedTuple):
    """Copy a window of a host stack to the GPU, in C order."""

    source: View
    target: Address


class Fetch(NamedTuple):
    source: Address
    target: View
    triangle: Triangle | None


class Release(NamedTuple):
    """The next Send or Fetch at this address need not wait for later steps."""

    slot: Address


Stage: TypeAlias = Screen | Measure | SelectPrecision | Prove | Encode | Multiply | Decode | Repair
Step: TypeAlias = Stage | Blas | Finish | Copy | Send | Fetch | Release
