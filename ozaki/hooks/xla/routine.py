"""Describes one operation of a JAX program as a call of ozaki. Each primitive that is taken has a subclass.

An operation has *operands* and *results*, as JAX defines them. Its callback has *inputs* and *outputs*, which
hold the same values as ozaki's routine wants them.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from ozaki.arrays.jax_interception import Operation
from ozaki.core.cache import cached
from ozaki.core.context import Context
from ozaki.core.layout import Device, DType
from ozaki.core.library import Library
from ozaki.core.profile import Profile
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.hooks.preload import estimates
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.structs import SAMPLE_COLUMNS, SAMPLE_ROWS, SAMPLED_SLAB

TYPES = "fdFD"


@dataclass
class Buffers:
    """Holds the memory of one callback."""

    inputs: Sequence[Raw]
    outputs: Sequence[Raw]
    library: Library
    context: Context  # This has the device, the stream and the scratch.
    is_spoiled: bool = False  # Once an input has been written to, the call cannot start again.


class XlaRoutine(abc.ABC):
    """One operation of a JAX program, as a call of ozaki."""

    call: Call  # This is what the closing table shows.
    outputs: list[jax.ShapeDtypeStruct]
    overwritten: ClassVar[int | None] = None  # The input of this number shares the first output's memory.

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    @property
    def library_calls(self) -> tuple[int, Call]:
        """How often JAX would call its library, and the call that it would make."""
        return 1, self.call

    def library_seconds(self, profile: Profile) -> float:
        """Returns JAX's estimated time on such a card."""
        count, call = self.library_calls
        return count * cached(estimates.library_seconds, call, profile)

    @staticmethod
    def accepts(operation: Operation) -> bool:
        """Returns whether ozaki has this form of the operation."""
        return all(each.dtype == operation.operands[0].dtype for each in operation.operands)

    @abc.abstractmethod
    def why_passed_on(self, device: Device, settings: Settings) -> str | None:
        """Returns why JAX should compute the call whatever its data, or None if ozaki should."""

    @abc.abstractmethod
    def to_inputs(self, *operands: jax.Array) -> list[jax.Array]:
        """Returns the callback's inputs."""

    @abc.abstractmethod
    def to_results(self, *outputs: jax.Array) -> list[jax.Array]:
        """Returns the operation's results, given the callback's outputs."""

    @abc.abstractmethod
    def run(self, buffers: Buffers, settings: Settings) -> None:
        """Computes the outputs."""

    def sample(self, operands: Sequence[jax.Array], results: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Returns a few rows of both factors of the largest product, if the call's speed depends on them."""
        return ()


def call_of(routine: str, dtype: DType, m: int, n: int, k: int, batch: int, multiply_adds: float) -> Call:
    """Returns the call with these sizes, and so many multiply-adds of its own type in each member."""
    return Call(routine, dtype, m, n, k, batch, batch * multiply_adds * (4 if dtype.kind == "c" else 1))


def some_rows(factor: jax.Array) -> jax.Array:
    """Returns a dry run's sample of a factor, as c/samples.c would take it.

    Each pair of rows comes from one slab in its own band of the factor. Long rows are thinned by an odd step.
    """
    (rows, columns), pairs = factor.shape, SAMPLE_ROWS // 2
    step = -(-columns // SAMPLE_COLUMNS) | 1
    chosen: list[int] = []
    for band, jitter in enumerate(np.random.default_rng(0).integers(rows, size=pairs).tolist()):
        first = (band * rows + jitter) // pairs
        top = first - first % SAMPLED_SLAB
        height = min(rows - top, SAMPLED_SLAB)
        chosen += first, top + (first - top + height * 3 // 8) % height
    return factor[np.array(chosen)][:, ::step]
