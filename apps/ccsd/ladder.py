"""The particle ladder, Σ t[i,c,j,d] (ac|bd), which is most of an iteration's arithmetic.

The four-virtual integrals are built for a strip of a at a time, with b ≤ a, used and dropped. With
x±[cd] = x[cd] ± x[dc], the sum splits into two over i ≥ j, a ≥ b and c ≥ d, a quarter of the work:

    σ±[ij,ab] = Σ w[cd] t±[ij,cd] (ac|bd)±,    w = ½, or ¼ where c = d
    ladder[i,a,j,b] = σ₊ + σ₋,    ladder[i,b,j,a] = σ₊ − σ₋
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from apps.ccsd.amplitudes import from_pairs
from apps.ccsd.halves import split_halves
from apps.common.device import Array, namespace
from ozaki import einsum

# A tall strip makes large products, but its square on the diagonal is built whole, and half of it is waste.
TALLEST_STRIP = 16
CPU_STRIP_BYTES = 2**28
GPU_STRIP_SHARE = 1 / 12  # of the card's memory; its halves and their encoding take three times as much again


def particle_ladder(t2: Array, b_vv: Array) -> Array:
    """[i,a,j,b] = Σ t2[i,c,j,d] b_vv[a,c,Q] b_vv[b,d,Q]."""
    xp = namespace(t2)
    occupied, virtual = t2.shape[:2]
    b_vv = xp.ascontiguousarray(b_vv)
    c, d = np.tril_indices(virtual)
    t_halves = split_halves(t2, *np.tril_indices(occupied))
    t_halves[:, :, : len(c)] *= xp.asarray(np.where(c == d, 0.25, 0.5))

    pairs = xp.empty((t_halves.shape[1], virtual, virtual))
    for start, stop in strips(virtual, _strip_bytes(xp)):
        a, b = np.nonzero(np.arange(start, stop)[:, None] >= np.arange(stop))
        integral_halves = split_halves(einsum("acQ,bdQ->acbd", b_vv[start:stop], b_vv[:stop]), a, b)
        symmetric, antisymmetric = einsum("sxk,syk->sxy", t_halves, integral_halves)
        del integral_halves  # or two strips would be alive at once
        a, b = xp.asarray(a + start), xp.asarray(b)
        pairs[:, a, b] = symmetric + antisymmetric
        pairs[:, b, a] = symmetric - antisymmetric
    return from_pairs(pairs, occupied)


def strips(virtual: int, limit: int) -> list[tuple[int, int]]:
    """Ranges of a whose integrals take at most `limit` bytes, if a single a does."""

    def downwards() -> Iterator[tuple[int, int]]:
        stop = virtual
        while stop:
            height = max(1, min(limit // (8 * stop * virtual**2), TALLEST_STRIP, virtual // 4, stop))
            yield stop - height, stop
            stop -= height

    # Largest first, so that a memory pool serves every strip from the blocks of the first.
    return sorted(downwards(), key=lambda strip: (strip[1] - strip[0]) * strip[1], reverse=True)


def _strip_bytes(xp: Any) -> int:
    # From the card's total and not from what is free, so that every run makes the same products.
    return CPU_STRIP_BYTES if xp is np else int(GPU_STRIP_SHARE * xp.cuda.runtime.memGetInfo()[1])
