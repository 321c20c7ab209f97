"""Strassen's tables, and when they are used. tests/gpu/test_strassen_kernels.py runs their kernels."""

import numpy as np
import pytest

from ozaki.core.stack import Shape
from ozaki.planning import tiling
from ozaki.schemes import strassen
from ozaki.schemes.strassen import Slot

FOOTPRINT = tiling.Footprint(14, 14, 14, longest_k=130944, may_strassen=True)


def operands(matrix, links):
    """Returns the matrix's operands of the seven products, as the links form them from its quadrants."""
    quadrants = [np.hsplit(half, 2) for half in np.vsplit(matrix, 2)]
    found = {}
    total = 0
    for link in links:
        total = found[link.product] = link.keep * total + link.sign * quadrants[link.row_half][link.k_half]
    return [found[product] for product in range(strassen.PRODUCTS)]


def test_the_tables_multiply():
    rng = np.random.default_rng(1)
    a, b = rng.integers(-999, 999, (6, 10)), rng.integers(-999, 999, (8, 10))
    slots = {Slot.ZERO: 0}
    accumulator = None
    for step, left, right in zip(
        strassen.STEPS, operands(a, strassen.LEFT), operands(b, strassen.RIGHT), strict=True
    ):
        accumulator = left @ right.T + (0 if step.fresh else accumulator)
        slots[step.target] = accumulator + slots[step.addend]
    top = [slots[Slot.TOP_LEFT], slots[Slot.TOP_RIGHT]]
    bottom = [slots[Slot.BOTTOM_LEFT], slots[Slot.BOTTOM_RIGHT]]
    np.testing.assert_array_equal(np.block([top, bottom]), a @ b.T)


@pytest.mark.parametrize("links", [strassen.LEFT, strassen.RIGHT])
def test_operands_fit_their_extra_bits(links):
    weights = [operands(unit.reshape(2, 2), links) for unit in np.eye(4)]
    assert np.abs(weights).sum(axis=0).max() == 2**strassen.EXTRA_BITS


@pytest.mark.parametrize(
    ("shape", "gibibytes", "taken"),
    [
        ((16384, 16384, 16384), 24, True),
        ((16384, 16384, 16384), 14, True),
        ((16384, 16384, 16384), 1, False),
        ((4096, 4096, 4096), 24, False),
        ((16384, 16384, 1024), 24, False),
        ((2048, 2048, 65536), 24, False),
        ((16384, 16384, 140000), 200, False),
    ],
)
def test_only_large_blocks_take_it_and_within_the_cap(shape, gibibytes, taken):
    chosen = tiling.fitting(Shape(*shape), FOOTPRINT, gibibytes * 2**30, False)
    assert chosen.strassen == taken
    assert sum(chosen.buffers(FOOTPRINT)) <= gibibytes * 2**30
