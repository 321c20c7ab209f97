"""What a suite is made of: named cases, each of which measures one row of its table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from validation.device import Device
from validation.output import Row

Column: TypeAlias = Callable[[Row], str]


@dataclass(frozen=True)
class Settings:
    seconds: float = 0.7  # the length of one sustained timing
    shrink: int = 1
    seed: int = 0

    def size(self, full: int) -> int:
        return max(1, full // self.shrink)


@dataclass(frozen=True)
class Case:
    name: str
    # Yields the row piece by piece, so that a failure keeps what was measured before it.
    measure: Callable[[Device], Iterator[Row]]
    goal: float | None = None  # the speed-up aimed for on an H200
    beside: str | None = None  # an earlier case, whose rate this one's is compared with


@dataclass(frozen=True)
class Suite:
    about: str
    cases: Callable[[Settings], list[Case]]
    columns: Mapping[str, Column]
    summary: Callable[[Sequence[Row]], str] | None = None
