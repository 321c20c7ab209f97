"""A product as the stages see it: its factors, what has been learnt of them, and where its result goes."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.core.layout import DType
from ozaki.core.stack import Address, Shape, Stack, Triangle, Window
from ozaki.schemes.scheme import MAGNITUDES, ROOTS, Budget, Encoding, Kinds, Scaling
from ozaki.schemes.strassen import Links

Activation: TypeAlias = Literal["relu", "gelu"]


class Planes(NamedTuple):
    """A window of a factor that has been scaled, rounded and encoded as matrices of bytes.

    Attributes:
        at: Where the planes are stored.
        window: The part of the factor that they hold.
        encoding: Which planes there are.
        scaling: How the rows were scaled.
        links: If the planes hold the operands of Strassen's seven products, the table that forms those.
        plain: Whether a GPU stores them row by row, for cuBLAS, and not in the order of our own kernels.
    """

    at: Address
    window: Window
    encoding: Encoding
    scaling: Scaling
    links: Links = ()
    plain: bool = False

    def __repr__(self) -> str:
        return f"{self.at}[{self.encoding.planes} planes]"


class Factor(NamedTuple):
    """One operand of a product, with whatever has been computed from it so far.

    Attributes:
        stack: Its entries.
        rows: Once it is measured, the address of a `planning.rows.ROW` record for each row.
        summary: Once it is measured, the address of its `planning.rows.Summary`.
        shifts: If it is balanced, the address of an int32 for each column, which is read times 2^shift.
        planes: If it is prepared, its encoding.
        budget: The budget that those planes were made for.
    """

    stack: Stack
    rows: Address | None = None
    summary: Address | None = None
    shifts: Address | None = None
    planes: Planes | None = None
    budget: Budget | None = None


class Job(NamedTuple):
    """The product left · rightᵀ that the stages are to compute.

    Attributes:
        left: The factor whose rows give the rows of the result.
        right: The factor whose rows give the columns of the result.
        shape: The sizes of the product.
        dtype: The type that the result is rounded to.
        triangle: If set, only this triangle of the result is computed.
        gram: Whether there is a triangle, and both factors are the same array apart from conjugation.
        fold: If set, the whole product is computed, and this triangle of the result receives the product
            plus its mirror image across the diagonal. That is a rank-2k update.
    """

    left: Factor
    right: Factor
    shape: Shape
    dtype: DType
    triangle: Triangle | None = None
    gram: bool = False
    fold: Triangle | None = None

    @property
    def written(self) -> Triangle | None:
        """Returns the triangle of the result that is written, or None if all of it is."""
        return self.triangle or self.fold

    @property
    def triangular(self) -> Triangle | None:
        """Returns the triangle that holds a triangular factor's nonzeros, or None if neither is one."""
        return self.left.stack.nonzero_triangle or self.right.stack.nonzero_triangle

    @property
    def kinds(self) -> Kinds:
        """Returns whether the left factor is complex, and whether the right one is."""
        return self.left.stack.dtype.kind == "c", self.right.stack.dtype.kind == "c"

    @property
    def entries(self) -> int:
        """Returns how many entries are computed, over the whole batch."""
        shape = self.shape
        return shape.count * (shape.m * (shape.m + 1) // 2 if self.triangle else shape.m * shape.n)

    def entries_among(self, rows: NDArray[np.bool_], columns: NDArray[np.bool_]) -> int:
        """Returns how many computed entries lie in both a marked row and a marked column of the result.

        The masks have the shapes batch × m and batch × n.
        """
        if not self.triangle:
            return int(np.sum(rows.sum(axis=-1) * columns.sum(axis=-1)))
        earlier, later = (rows, columns) if self.triangle == "upper" else (columns, rows)
        return int(np.sum(earlier.cumsum(axis=-1) * later))


class Epilogue(NamedTuple):
    """How an entry is finished, as activation((alpha·product + beta·addend) + bias).

    It holds only the choices. The stacks are in the `Target`, and each call supplies the scalars.

    Attributes:
        scaled: Whether alpha differs from 1.
        fused: Whether alpha and beta are 0 or ± a power of two, and are applied before the one rounding.
        activation: The function that is applied last, if any.
        hermitian: Whether the result is Hermitian, so that its diagonal is made real.
        mirrored: Whether this adds the second term of a rank-2k update. Then beta is 1, and alpha·product is
            conjugated if the result is Hermitian.
    """

    scaled: bool = False
    fused: bool = False
    activation: Activation | None = None
    hermitian: bool = False
    mirrored: bool = False


class Target(NamedTuple):
    """Where a product's result goes, and what is added to it on the way.

    `addend` is the matrix that beta multiplies. It and `bias` have the shape of `out`, if need be through
    strides of zero.
    """

    out: Stack
    addend: Stack | None = None
    bias: Stack | None = None
    epilogue: Epilogue = Epilogue()


class Levels(NamedTuple):
    """A stored byte for each entry in a window of the result, which holds the first level that proves it.

    A *ladder* is a list of ever larger budgets, and a *level* is an index into it.
    """

    at: Address
    window: Window


class Gate(NamedTuple):
    """A condition on a step: it does nothing unless the level stored at `selection` equals `level`.

    So a step can be queued before the selection is known. A gate without an address is always open.
    """

    selection: Address | None = None
    level: int = 0


OPEN = Gate()


class Trial(NamedTuple):
    """The constants with which the prove stage tests every entry against a ladder of budgets.

    planning/proof.py states the inequality, and its `trial` computes these.

    Attributes:
        ladder: For each level, the inequality's two error factors and then the two row ranges.
        by_norm: Whether rows are scaled by their norms, as under Ozaki-II. If not, the row ranges are 0.
        least_weight: If `by_norm`, the least ratio of a row's weight to its 2-norm. If not, the weight.
        unit: A sum S from the product of magnitudes gives the floor S·unit − excess.
        excess: See `unit`.
        magnitudes: The gate behind which that product is made, or None if only the moments give the floor.
        rooted: Whether the test is made between fourth roots, which can prove far smaller entries.
    """

    ladder: tuple[tuple[float, ...], ...]
    by_norm: bool
    least_weight: float
    unit: float
    excess: float
    magnitudes: Gate | None
    rooted: bool = False

    @property
    def budget(self) -> Budget:
        """Returns the budget of the product of magnitudes that this trial uses."""
        return ROOTS if self.rooted else MAGNITUDES


class Repairs(NamedTuple):
    """The entries that are computed natively because `trial` does not prove them at `level`.

    `levels` holds the trial's outcome. It is None if memory was too short to keep that, and then the trial is
    made again for each block. Entries that meet an Inf or NaN are computed natively in any case.
    """

    trial: Trial
    level: int
    levels: Levels | None


def precision(dtype: DType) -> int:
    """Returns the bits in the type's significand: 53 for double precision and 24 for single."""
    return np.finfo(dtype).nmant + 1
