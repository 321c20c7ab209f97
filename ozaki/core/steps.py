"""The steps that programs are made of. cpu/ and cuda/ each carry out every one of them."""

import struct
from typing import NamedTuple, TypeAlias

from ozaki.core.job import Epilogue, Levels, Planes, Trial
from ozaki.core.stack import Address, Block, Stack, Triangle, View
from ozaki.schemes.scheme import Budget, Scheme

# What Judge leaves for the host: the level or −1, the share of the tolerance used, and both summaries.
VERDICT = struct.Struct("qd11d11d")


class Table(NamedTuple):
    """A record for each row of a window. `pitch` counts the records from one matrix to the next."""

    first: Address
    pitch: int


class Panel(NamedTuple):
    """A window of a factor, with the records of its rows and the shifts of its columns."""

    view: View
    rows: Table
    shifts: Address | None


class Gate(NamedTuple):
    """A step behind a gate does nothing unless the verdict is this level."""

    verdict: Address | None = None  # the gate is always open without one
    level: int = 0


OPEN = Gate()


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


class Measured(NamedTuple):
    panel: Panel
    chunks: Address  # scratch
    summary: Address
    first: bool  # whether the summary starts afresh


class Measure(NamedTuple):
    """Fill in the records of one or two panels, and raise their summaries to the rows' maxima."""

    sides: tuple[Measured, ...]


class Rung(NamedTuple):
    """A budget as Judge tests it; planning/verdict.py has the test."""

    left: float
    right: float
    least_span: float


class Ladder(NamedTuple):
    accuracy: str  # "entrywise", "normwise" or "bits"
    margins: tuple[float, float]
    rungs: tuple[Rung, ...]


class Judge(NamedTuple):
    """Reduce two summaries to the first level that they prove. It goes to `verdict`, and to the host."""

    left: Address
    right: Address
    ladder: Ladder
    verdict: Address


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
    sides: tuple[tuple[Panel, Planes], ...]
    gate: Gate = OPEN


class Multiply(NamedTuple):
    """Add the products over the block's part of k to the sums; the first part starts them afresh."""

    scheme: Scheme
    left: Planes
    right: Planes
    block: Block
    triangle: Triangle | None
    sums: Address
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


class Blas(NamedTuple):
    """out = alpha · left · rightᵀ + beta · out, natively. Each stack has one axis of rows and of columns."""

    left: Stack
    right: Stack
    out: Stack
    triangle: Triangle | None
    hermitian: bool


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


Stage: TypeAlias = Measure | Judge | Prove | Encode | Multiply | Decode | Repair
Step: TypeAlias = Stage | Blas | Finish | Copy | Send | Fetch | Release
