"""The particle ladder, Σ t[i,c,j,d] (ac|bd), which is most of an iteration's arithmetic.

The four-virtual integrals are built for one block of a ≥ b at a time, used and dropped. With
x±[cd] = x[cd] ± x[dc], the sum splits into two over i ≥ j, a ≥ b and c ≥ d, a quarter of the work:

    σ±[ij,ab] = Σ w[cd] t±[ij,cd] (ac|bd)±,    w = ½, or ¼ where c = d
    ladder[i,a,j,b] = σ₊ + σ₋,    ladder[i,b,j,a] = σ₊ − σ₋
"""

import math
from types import ModuleType

import numpy as np

from apps.ccsd.amplitudes import from_pairs
from apps.ccsd.halves import split_halves
from apps.common.device import Array, namespace
from ozaki import einsum

# A tall block makes large products, but a square on the diagonal is built whole, and half of it is waste.
TALLEST_BLOCK = 16
CPU_BLOCK_BYTES = 2**28
# A block takes this share of a card's memory. Its halves and ozaki's workspace take three times as much.
GPU_BLOCK_SHARE = 1 / 16


def particle_ladder(t2: Array, b_vv: Array) -> Array:
    """[i,a,j,b] = Σ t2[i,c,j,d] b_vv[a,c,Q] b_vv[b,d,Q]."""
    xp = namespace(t2)
    occupied, virtual = t2.shape[:2]
    b_vv = xp.ascontiguousarray(b_vv)
    c, d = np.tril_indices(virtual)
    i, j = np.tril_indices(occupied)
    unequal = xp.asarray(np.flatnonzero(i != j))  # The antisymmetric half is zero where i = j.
    t_halves = split_halves(t2, i, j)
    t_halves[:, :, : len(c)] *= xp.asarray(np.where(c == d, 0.25, 0.5))
    t_plus, t_minus = t_halves[0].copy(), t_halves[1][unequal]
    del t_halves

    pairs = xp.empty((len(i), virtual, virtual))
    for rows, columns in blocks(virtual, _block_bytes(xp)):
        a, b = np.nonzero(np.r_[rows][:, None] >= np.r_[columns])
        plus, minus = split_halves(einsum("acQ,bdQ->acbd", b_vv[rows], b_vv[columns]), a, b)
        symmetric = einsum("xk,yk->xy", t_plus, plus)
        antisymmetric = xp.zeros_like(symmetric)
        antisymmetric[unequal] = einsum("xk,yk->xy", t_minus, minus)
        del plus, minus  # Otherwise two blocks would be alive at once.
        a, b = xp.asarray(a + rows.start), xp.asarray(b + columns.start)
        pairs[:, a, b] = symmetric + antisymmetric
        pairs[:, b, a] = symmetric - antisymmetric
    return from_pairs(pairs, occupied)


def blocks(virtual: int, limit: int) -> list[tuple[slice, slice]]:
    """Returns ranges of a and of b that cover a ≥ b. Each block's integrals take at most `limit` bytes.

    Blocks are made of whole squares, but for those at the edge, since cuBLAS is slower on uneven sizes.
    """
    most_pairs = max(limit // (8 * virtual**2), 1)
    side = max(min(TALLEST_BLOCK, virtual // 4, math.isqrt(most_pairs)), 1)
    found = []
    for squares, top in enumerate(range(0, virtual, side), start=1):
        bottom = min(top + side, virtual)
        count = math.ceil(squares / (most_pairs // side**2))
        width = side * math.ceil(squares / count)
        found += [(slice(top, bottom), slice(b, min(b + width, bottom))) for b in range(0, bottom, width)]
    # The largest comes first, so that a memory pool serves all the others from its memory.
    return sorted(found, key=lambda block: math.prod(each.stop - each.start for each in block), reverse=True)


def _block_bytes(xp: ModuleType) -> int:
    # This follows the card's total and not what is free, so that every run makes the same products.
    return CPU_BLOCK_BYTES if xp is np else int(GPU_BLOCK_SHARE * xp.cuda.runtime.memGetInfo()[1])
