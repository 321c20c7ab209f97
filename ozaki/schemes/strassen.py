"""Tables for one level of Strassen's algorithm in Winograd's form: seven products of quadrants, not eight.

The algorithm is exact in modular arithmetic, so it changes no bit of the sums, and the NumPy reference does
without it. The GPU's encode and multiply kernels follow these tables.
"""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

PRODUCTS = 7
# An operand of one of the products is a sum of up to four quadrants, so its integers are this much wider.
EXTRA_BITS = 2


class Link(NamedTuple):
    """One link in the chain that forms a factor's seven operands, each from the one before.

    The operand of product number `product` is `keep` times the previous link's operand, plus `sign` times the
    quadrant in the given halves (0 or 1) of the rows and of k.
    """

    product: int
    keep: int
    sign: int
    row_half: int
    k_half: int


Links: TypeAlias = tuple[Link, ...]

LEFT = (
    Link(6, 0, -1, 1, 1),
    Link(3, -1, 1, 1, 0),
    Link(2, 1, -1, 0, 0),
    Link(4, -1, 1, 0, 1),
    Link(1, 0, 1, 0, 1),
    Link(0, 0, 1, 0, 0),
    Link(5, 1, -1, 1, 0),
)
RIGHT = (
    Link(0, 0, 1, 0, 0),
    Link(3, -1, 1, 1, 0),
    Link(2, -1, 1, 1, 1),
    Link(6, 1, -1, 0, 1),
    Link(1, 0, 1, 0, 1),
    Link(4, 0, 1, 1, 1),
    Link(5, 1, -1, 1, 0),
)


class Slot(IntEnum):
    """A place for a sum of products: a quadrant of the result, or one of two partial sums in registers.

    ZERO stands for nothing to add.
    """

    TOP_LEFT = 0
    TOP_RIGHT = 1
    BOTTOM_LEFT = 2
    BOTTOM_RIGHT = 3
    FIRST = 4
    SECOND = 5
    ZERO = 6


class QuadrantProduct(NamedTuple):
    """What is done with one of the seven products.

    It is added to the accumulator, which is cleared first if `fresh` is set. Then `target` receives the
    accumulator plus `addend`.
    """

    fresh: bool
    addend: Slot
    target: Slot


# The products are made in this order, by which the links number them.
STEPS = (
    QuadrantProduct(True, Slot.ZERO, Slot.FIRST),
    QuadrantProduct(False, Slot.ZERO, Slot.TOP_LEFT),
    QuadrantProduct(True, Slot.FIRST, Slot.FIRST),
    QuadrantProduct(True, Slot.FIRST, Slot.SECOND),
    QuadrantProduct(False, Slot.FIRST, Slot.TOP_RIGHT),
    QuadrantProduct(True, Slot.SECOND, Slot.BOTTOM_RIGHT),
    QuadrantProduct(False, Slot.FIRST, Slot.BOTTOM_LEFT),
)
