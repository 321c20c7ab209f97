"""Sizes off the tile grid and transposed operands, each beside its nearest tidy neighbour."""

from __future__ import annotations

import functools
import itertools

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from benchmarks.job import gemm_job
from benchmarks.measure import against_native
from validation.random_matrices import DTYPES

ALIGNED_NEIGHBOURS = {5000: 5120, 7777: 8192, 10001: 10240}
TRANSPOSED_SIZE = 8192
TRANSPOSITIONS = {"real": "NT", "complex": "NTC"}


def cases(settings: Settings) -> list[Case]:
    def case(kind: str, full_size: int, letters: str = "NN", beside: str | None = None) -> Case:
        size = settings.size(full_size)
        trans_a, trans_b = map("NTC".index, letters)
        build = functools.partial(gemm_job, dtype=DTYPES[kind], size=size, trans_a=trans_a, trans_b=trans_b)
        return against_native(f"{kind} {size} {letters}", build, settings, beside=beside)

    found = []
    for kind, letters in TRANSPOSITIONS.items():
        for ragged, aligned in ALIGNED_NEIGHBOURS.items():
            neighbour = case(kind, aligned)
            found += [neighbour, case(kind, ragged, beside=neighbour.name)]
            if aligned == TRANSPOSED_SIZE:
                pairs = map("".join, itertools.product(letters, repeat=2))
                found += [case(kind, aligned, pair, neighbour.name) for pair in pairs if pair != "NN"]
    return found


SUITE = Suite(
    "sizes off the tile grid and every transposition",
    cases,
    columns.SPEED
    | {"time per flop over neighbour": columns.extra_time}
    | columns.PLAN
    | columns.TIME_BY_STAGE
    | columns.ERROR,
)
