"""A product as the stages see it: its factors, what has been learnt of them, and where its result goes."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ozaki.core.layout import Array, DType
from ozaki.core.stack import Address, Shape, Stack, Triangle, Window
from ozaki.schemes.scheme import MAGNITUDES, ROOTS, Budget, Encoding, Kinds, Scaling
from ozaki.schemes.strassen import Links

Activation: TypeAlias = Literal["relu", "gelu"]


class Planes(NamedTuple):
    """An encoded window of a factor."""

    at: Address
    window: Window
    encoding: Encoding
    scaling: Scaling
    links: Links = ()  # if the planes are the operands of Strassen's products
    plain: bool = False  # on a GPU: row by row, for cuBLAS, and not in the order of our own kernels

    def __repr__(self) -> str:
        return f"{self.at}[{self.encoding.planes} planes]"


class Factor(NamedTuple):
    stack: Stack
    rows: Address | None = None  # once measured, a planning.rows.ROW for each row
    summary: Address | None = None  # and their maxima, a planning.rows.Summary
    shifts: Address | None = None  # if balanced, an int32 for each column: it counts 2^shift times
    planes: Planes | None = None  # if prepared
    budget: Budget | None = None  # what those planes were made for


class Job(NamedTuple):
    left: Factor
    right: Factor
    shape: Shape
    dtype: DType
    triangle: Triangle | None = None  # all that is computed
    gram: bool = False  # with a triangle: both factors are one array, but for conjugation
    fold: Triangle | None = None  # all is computed, and the mirror image is added to this triangle

    @property
    def written(self) -> Triangle | None:
        return self.triangle or self.fold

    @property
    def triangular(self) -> Triangle | None:
        """The triangle of a factor that is zero outside it."""
        return self.left.stack.nonzero_triangle or self.right.stack.nonzero_triangle

    @property
    def kinds(self) -> Kinds:
        return self.left.stack.dtype.kind == "c", self.right.stack.dtype.kind == "c"

    @property
    def entries(self) -> int:
        shape = self.shape
        return shape.count * (shape.m * (shape.m + 1) // 2 if self.triangle else shape.m * shape.n)

    def entries_among(self, rows: Array, columns: Array) -> int:
        """How many lie in the rows and columns that two masks pick, each shaped batch × lines."""
        if not self.triangle:
            return int(np.sum(rows.sum(axis=-1) * columns.sum(axis=-1)))
        earlier, later = (rows, columns) if self.triangle == "upper" else (columns, rows)
        return int(np.sum(earlier.cumsum(axis=-1) * later))


class Epilogue(NamedTuple):
    """activation((alpha·product + beta·addend) + bias), but for the stacks and the scalars' values."""

    scaled: bool = False  # alpha is not 1
    fused: bool = False  # alpha and beta are powers of two, and go in before the one rounding
    activation: Activation | None = None
    hermitian: bool = False  # the diagonal is made real
    mirrored: bool = (
        False  # for the second half of a fold: beta is 1, and if Hermitian the rest is conjugated
    )


class Target(NamedTuple):
    """`addend` and `bias` have the result's shape, if need be through strides of zero."""

    out: Stack
    addend: Stack | None = None
    bias: Stack | None = None
    epilogue: Epilogue = Epilogue()


class Levels(NamedTuple):
    """For each entry of a window of the result, a byte: the first level of the ladder that proves it."""

    at: Address
    window: Window


class Gate(NamedTuple):
    """A step behind a gate does nothing unless the selection is this level."""

    selection: Address | None = None  # the gate is always open without one
    level: int = 0


OPEN = Gate()


class Trial(NamedTuple):
    """What the prove stage needs to find those levels. planning/proof.py makes it."""

    ladder: tuple[tuple[float, ...], ...]  # for each level, both factors and both rooms
    by_norm: bool  # as under Ozaki-II
    least_weight: float
    unit: float  # from a sum of magnitudes to a floor: times this, less `excess`
    excess: float
    magnitudes: Gate | None  # if the floor uses their product too, the gate behind which that is made
    rooted: bool = False  # whether both sides of the inequality are fourth roots, which reach further down

    @property
    def budget(self) -> Budget:
        """Of the product of magnitudes."""
        return ROOTS if self.rooted else MAGNITUDES


class Repairs(NamedTuple):
    """The entries above `level` are computed natively, besides those that meet an Inf or NaN."""

    trial: Trial
    level: int
    levels: Levels | None  # the trial's outcome, if there was room to keep it


def precision(dtype: DType) -> int:
    return np.finfo(dtype).nmant + 1
