"""One level of Strassen's algorithm, in Winograd's form: seven products of quadrants in place of eight.

Modulo p it is exact, so it changes no bit of the sums, and the reference has no need of it. The GPU's encode
and multiply kernels are compiled with these tables.
"""

from enum import IntEnum
from typing import NamedTuple, TypeAlias

PRODUCTS = 7
EXTRA_BITS = 2  # an operand is a sum of up to four quadrants


class Link(NamedTuple):
    """The operand of `product` is `keep` times the previous link's, plus `sign` times one quadrant."""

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
    """A quadrant of the result, or one of two partial sums that stay in registers."""

    TOP_LEFT = 0
    TOP_RIGHT = 1
    BOTTOM_LEFT = 2
    BOTTOM_RIGHT = 3
    FIRST = 4
    SECOND = 5
    ZERO = 6


class QuadrantProduct(NamedTuple):
    """A product joins the accumulator, cleared first if `fresh`; then target = accumulator + addend."""

    fresh: bool
    addend: Slot
    target: Slot


STEPS = (
    QuadrantProduct(True, Slot.ZERO, Slot.FIRST),
    QuadrantProduct(False, Slot.ZERO, Slot.TOP_LEFT),
    QuadrantProduct(True, Slot.FIRST, Slot.FIRST),
    QuadrantProduct(True, Slot.FIRST, Slot.SECOND),
    QuadrantProduct(False, Slot.FIRST, Slot.TOP_RIGHT),
    QuadrantProduct(True, Slot.SECOND, Slot.BOTTOM_RIGHT),
    QuadrantProduct(False, Slot.FIRST, Slot.BOTTOM_LEFT),
)
