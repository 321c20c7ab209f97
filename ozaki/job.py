"""One product in progress, and the records that its stages hand to one another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ozaki.operand import Epilogue, Shape, Stack, Triangle, Window
from ozaki.planning.rows import Summary
from ozaki.schemes.scheme import Budget, Encoding, Kinds, Scaling
from ozaki.schemes.strassen import Link
from ozaki.workspace import Buffer, Workspace

REPAIR_TILE = 32  # repair looks at squares of this side
FEW_REPAIRS = 12  # up to so many entries of a square get a dot product each; more cost the whole square


class Planes(NamedTuple):
    """An encoded window of a factor."""

    buffer: Buffer
    window: Window
    encoding: Encoding
    scaling: Scaling
    links: tuple[Link, ...] = ()  # if the planes are the operands of Strassen's products


@dataclass(slots=True)
class Factor:
    """An operand, and what has been learnt of it."""

    stack: Stack
    rows: Buffer = None  # a planning.rows.ROW for each row
    host_rows: Any = None  # the same as a NumPy array, once someone has asked
    summary: Summary | None = None
    shifts: Buffer = None  # if balanced, an int32 for each column: it counts 2^shift times
    planes: Planes | None = None  # if prepared
    budget: Budget | None = None  # what those planes were made for


@dataclass(slots=True)
class Job:
    left: Factor
    right: Factor  # the very same as `left` but for conjugation, if there is a triangle
    shape: Shape
    dtype: np.dtype[Any]
    triangle: Triangle | None
    stages: ModuleType  # ozaki.cpu or ozaki.cuda
    workspace: Workspace
    least_k: int  # below shape.k only in a group of products

    @property
    def kinds(self) -> Kinds:
        return self.left.stack.dtype.kind == "c", self.right.stack.dtype.kind == "c"

    @property
    def summaries(self) -> tuple[Summary, Summary]:
        assert self.left.summary
        assert self.right.summary
        return self.left.summary, self.right.summary

    @property
    def entries(self) -> int:
        shape = self.shape
        return shape.count * (shape.m * (shape.m + 1) // 2 if self.triangle else shape.m * shape.n)

    @contextmanager
    def sampled(self, rows: int) -> Iterator[Job]:
        """The product of about so many rows of each factor. Its buffers last as long as the block."""
        with self.workspace.scope():
            left, right = (
                Factor(self.workspace.readable(factor.stack.sampled(rows), is_factor=True))
                for factor in (self.left, self.right)
            )
            shape = self.shape._replace(m=left.stack.rows, n=right.stack.rows)
            yield replace(self, left=left, right=right, shape=shape)


class Levels(NamedTuple):
    """For each entry of a window of the result, a byte: the first level of the ladder that proves it."""

    buffer: Buffer
    window: Window


class Trial(NamedTuple):
    """What the prove stage needs to find those levels."""

    left: Buffer  # a planning.proof.TERMS for each row
    right: Buffer
    factors: Any  # float32, level × side
    magnitudes: bool  # whether the floor uses the product of magnitudes too


class Target(NamedTuple):
    """Where decode and repair write, and which of them writes what."""

    out: Stack
    epilogue: Epilogue
    hermitian: bool
    fused: bool  # alpha and beta go in before the one rounding
    levels: Levels | None = None
    level: int = 0  # entries above it are repaired


class Plan(NamedTuple):
    """How a product will be emulated."""

    budget: Budget
    reason: str
    bound: float | None = None
    failing: int | None = 0  # entries left to repair; None if only the device knows
    repair: float = 0  # what they cost, in INT8 products
    proof_gemms: int = 0
    trial: Trial | None = None  # set if the failing entries are not just the non-finite ones
    level: int = 0
    levels: Levels | None = None  # the trial's outcome, if there was room to keep it

    @property
    def retrial(self) -> Trial | None:
        """The trial, if it must be made again block by block."""
        return self.trial if self.levels is None else None


class Native(NamedTuple):
    """Why a product will not be emulated."""

    reason: str
    unproved: bool = False
    proof_gemms: int = 0
