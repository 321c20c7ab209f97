"""The steps that programs are made of, and the records that they carry.

A step is plain data. cpu/ carries it out in NumPy, and cuda/ on a GPU. The kernels' structs have the same
fields as several of these records, in the same order.
"""

import struct
from typing import NamedTuple, TypeAlias

from ozaki.core.job import OPEN, Epilogue, Gate, Levels, Planes, Trial
from ozaki.core.stack import Address, Block, Stack, Triangle, View
from ozaki.schemes.scheme import Budget, Scheme

# SelectPrecision leaves its answer for the host in this format. `planning.selection.Selection.of` reads it.
SELECTION = struct.Struct("qd22dd2dq")

# On the device, the selected level is followed by three things, at these offsets in bytes: a count of the
# thread blocks of Measure that have finished, both factors' summaries, and the votes.
FINISHED = 8
SUMMARIES = 16
VOTES = 192

# This stands in place of a level if the summaries settle on no budget, so that the host must search for one.
UNSETTLED = -1
# This stands in place of a level if the sample shows that the native product will be faster.
HOPELESS = -2


class Table(NamedTuple):
    """Where the statistics of a window of a factor are stored. planning/rows.py describes them.

    Attributes:
        first: The address of the record of the window's first row.
        slabs: The address of the occupancies of the window's first matrix.
        pitch: The number of rows in a whole matrix.
        first_row: The number of the window's first row within its matrix.
        shift: One bit of an occupancy stands for 2^shift chunks.
    """

    first: Address
    slabs: Address
    pitch: int
    first_row: int
    shift: int


class Panel(NamedTuple):
    """A window of a factor, with the records of its rows and any balancing shifts of its columns."""

    view: View
    rows: Table
    shifts: Address | None


class Result(NamedTuple):
    """Where the entries of one block go, and whether Decode or Repair writes each.

    Repair writes an entry if its row or column holds an Inf or NaN, as `left_rows` and `right_rows` tell, or
    if its byte in `levels` is above `level`. Decode writes the others. Neither writes outside `triangle`.
    """

    block: Block
    out: View
    addend: View | None
    bias: View | None
    epilogue: Epilogue
    triangle: Triangle | None
    left_rows: Table
    right_rows: Table
    levels: Levels | None = None
    level: int = 0


class Reach(NamedTuple):
    """How hard a sampled entry may be, for each way of proving it, if emulation is still to beat native.

    Attributes:
        moments: The largest need that the rows' moments can prove in time. planning/screening.py defines it.
        magnitudes: The largest need that a product of magnitudes can prove in time.
        spans: The largest product of the two rows' spans for which rounding nothing is fast enough.
    """

    moments: float
    magnitudes: float
    spans: float


class Sampling(NamedTuple):
    """Which entries Screen samples, and what it compares them with. planning/screening.py chooses this.

    Attributes:
        blocks: The number of thread blocks, each of which samples four entries.
        chunk_step: One chunk of a row in every so many is read.
        hard_from: The need above which an entry is hard.
        reaches: One `Reach` for each fill in `planning.screening.FILLS`.
        limits: The `most_expensive`, `least_graded` and `most_hard` of the `Votes`.
    """

    blocks: int
    chunk_step: int
    hard_from: float
    reaches: tuple[Reach, ...]
    limits: tuple[int, int, int]


class Screen(NamedTuple):
    """Estimates how hard a sample of entries would be to emulate, and writes the counts to `votes`."""

    left: View
    right: View
    block: Block
    sampling: Sampling
    votes: Address


class Votes(NamedTuple):
    """The counts that Screen leaves, and the limits by which later steps tell that a product is hopeless.

    planning/screening.py says what is counted.

    Attributes:
        words: The address of a `screening.VOTE` for each thread block, or None if there was no sample.
        blocks: The number of those blocks.
        most_expensive: With more expensive entries than this, the product is hopeless, but for two cases.
        least_graded: With this many graded entries, balancing may save it.
        most_hard: With no more hard entries than this, and few strays, repairing them may save it.
    """

    words: Address | None = None
    blocks: int = 0
    most_expensive: int = 0
    least_graded: int = 0
    most_hard: int = 0


class Rung(NamedTuple):
    """One budget of a ladder, reduced to the numbers with which SelectPrecision tests it.

    `left` and `right` are the error factors of the inequality in planning/proof.py. If an operand's span is
    at most `least_span`, a cheaper budget may exist, and the choice is left to the host.
    """

    left: float
    right: float
    least_span: float


class Ladder(NamedTuple):
    """The budgets that SelectPrecision chooses among, cheapest first. planning/selection.py has the test.

    Attributes:
        accuracy: "entrywise", "normwise" or "bits".
        margins: For each factor, the least weight of a row over its 2-norm. With "bits", it is the most that
            rounding can add to the norm.
        rungs: One for each budget.
    """

    accuracy: str
    margins: tuple[float, float]
    rungs: tuple[Rung, ...]


class MeasuredSide(NamedTuple):
    """What SelectPrecision reads of one factor: its summary, its rows' records and its number of matrices."""

    summary: Address
    rows: Table
    matrices: int


class SelectPrecision(NamedTuple):
    """Finds the first level of the ladder that both factors' summaries prove, and stores it at `selection`.

    If `awaited` is set, the host is sent that level too, with the statistics that it needs to plan further.
    `occupancy_bits` is the number of bits that a slab without zeros sets in its occupancy.
    """

    sides: tuple[MeasuredSide, ...]
    votes: Votes
    selection: Address
    awaited: bool
    occupancy_bits: int
    ladder: Ladder


class Support(NamedTuple):
    """The columns over which Measure takes a row's moments, where one factor is triangular.

    Each sum of such a product runs from one end of k to the triangle's diagonal, so the moments are taken
    over runs of columns that start at that end.

    Attributes:
        direction: 1 if the runs share the last column, -1 if the first, and 0 if no factor is triangular.
        own: Whether this is the triangular factor, each of whose rows uses its own run. The other factor's
            rows use the worst of all runs.
    """

    direction: int = 0
    own: bool = False


class MeasureInput(NamedTuple):
    """One factor's part in a Measure step.

    Attributes:
        panel: The rows to measure, and the table that receives their records.
        chunks: Scratch memory for the statistics of each chunk.
        summary: The address of the factor's summary.
        first: Whether this is the factor's first panel, with which the summary starts afresh.
        support: The columns over which the moments are taken.
    """

    panel: Panel
    chunks: Address
    summary: Address
    first: bool
    support: Support = Support()


class Measure(NamedTuple):
    """Computes the statistics of each row of one or two panels, and takes their maxima into the summaries.

    It measures nothing if the votes show that the product is hopeless. A `selector` runs afterwards in any
    case, in the same launch.
    """

    sides: tuple[MeasureInput, ...]
    votes: Votes = Votes()
    selector: SelectPrecision | None = None


class Prove(NamedTuple):
    """Finds, for each entry of a block, the first level of the trial's ladder that keeps the promise.

    `magnitudes` holds the block's product of magnitudes, if the trial uses one. The step stores what it finds
    in `levels`, and adds to `tallies` what each level would leave to repair. Either may be None.
    """

    trial: Trial
    block: Block
    triangle: Triangle | None
    left: Table
    right: Table
    magnitudes: Address | None
    levels: Levels | None
    tallies: Address | None


class Clear(NamedTuple):
    """Writes so many zero bytes."""

    at: Address
    size: int


class Post(NamedTuple):
    """Starts to copy a few bytes to the host. `Frame.posted` later waits for them and returns them."""

    at: Address
    size: int


class Encode(NamedTuple):
    """Scales and rounds one or two panels, and writes their planes.

    Unless `complete` is set, blocks of zeros may be left unwritten, because Multiply skips them.
    """

    sides: tuple[tuple[Panel, Planes], ...]
    gate: Gate = OPEN
    complete: bool = False


class Multiply(NamedTuple):
    """Makes the scheme's INT8 products over the block's part of k, and adds them to `sums`.

    The part that begins at column 0 starts the sums afresh. `tables` tell where the factors have blocks of
    zeros.
    """

    scheme: Scheme
    left: Planes
    right: Planes
    block: Block
    triangle: Triangle | None
    sums: Address
    tables: tuple[Table, Table]
    gate: Gate = OPEN


class Decode(NamedTuple):
    """Rebuilds each proved entry from `sums`, rounds it once, applies the epilogue and stores it."""

    budget: Budget
    sums: Address
    result: Result
    gate: Gate = OPEN


class Repair(NamedTuple):
    """Computes in floating point the entries that Decode left out.

    `triangles` gives each factor's nonzero triangle, if it is triangular. The terms outside it are skipped,
    so that its zeros never meet an Inf or NaN.
    """

    left: View
    right: View
    result: Result
    triangles: tuple[Triangle | None, ...]


class Blas(NamedTuple):
    """Computes out = alpha · left · rightᵀ + beta · out with the native BLAS.

    `routine` is a name without its type letter, such as "gemm". Each stack has one axis of rows and one of
    columns. The `epilogue` matters only if it is mirrored.
    """

    routine: str
    left: Stack
    right: Stack
    out: Stack
    triangle: Triangle | None
    epilogue: Epilogue


class Finish(NamedTuple):
    """Adds the bias to a native result, and applies the activation.

    If `product` is false, no Blas step came before, so this one first multiplies `out` by beta.
    """

    out: Stack
    bias: Stack | None
    epilogue: Epilogue
    triangle: Triangle | None
    product: bool


class Copy(NamedTuple):
    """Copies one stack to another on the same device.

    It casts, broadcasts over the batch, and conjugates if just one of the two is marked as conjugate.
    """

    source: Stack
    target: Stack


class Send(NamedTuple):
    """Copies a window of a host stack to the GPU, where it is stored in C order."""

    source: View
    target: Address


class Fetch(NamedTuple):
    """Copies a block in C order from the GPU into a window of a host stack, or into one triangle of it."""

    source: Address
    target: View
    triangle: Triangle | None


class Release(NamedTuple):
    """Marks the end of the work on a staging slot. Its next Send or Fetch need not wait for later steps."""

    slot: Address


# The stages are the steps of emulation. Each has a kernel and a reference.
Stage: TypeAlias = Screen | Measure | SelectPrecision | Prove | Encode | Multiply | Decode | Repair
Step: TypeAlias = Stage | Blas | Finish | Copy | Clear | Post | Send | Fetch | Release
