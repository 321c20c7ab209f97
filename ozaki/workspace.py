"""Scratch memory for one product: held under the caller's cap, and counted."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.operand import Stack, Triangle

Buffer: TypeAlias = Any  # bytes in a NumPy array, or the address of bytes on a GPU
Span: TypeAlias = tuple[Buffer, int, object]  # a buffer, its size, and what keeps it

ALIGNMENT = 512  # that of CuPy's pool, so that the count is the pool's own


class Workspace:
    """A stack of buffers in host memory; cuda/memory.py has the GPU's.

    A cap that proves too small is overstepped until `check`, so that the error can name the least that
    would do for every stage.
    """

    def __init__(self, cap: int | None, usual: int = 2**29) -> None:
        self.cap = cap
        self.usual = usual  # the most to use when there is no cap
        self.held = self.peak = self.least = 0
        self._taken: list[Span] = []
        self.operands: tuple[Hashable, tuple[Stack | None, ...]] | None = None  # see `repeatable`

    def __enter__(self) -> Self:
        self._quiet = np.errstate(all="ignore")  # like the BLAS, we give Inf and NaN without a word
        self._quiet.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._quiet.__exit__(*error)
        self.release()

    def take(self, size: int) -> Buffer:
        if not size:
            return None
        size = -(-size // ALIGNMENT) * ALIGNMENT
        owner, buffer = self._allocate(size)
        self._taken.append((buffer, size, owner))
        self.held += size
        self.peak = max(self.peak, self.held)
        return buffer

    def owners(self) -> list[object]:
        """Whoever keeps these keeps the buffers taken so far."""
        return [owner for _, _, owner in self._taken]

    def mark(self) -> tuple[int, int]:
        return self.held, len(self._taken)

    def release(self, mark: tuple[int, int] = (0, 0)) -> None:
        """Give back all that was taken since `mark`."""
        self.held, count = mark
        del self._taken[count:]

    @contextmanager
    def scope(self) -> Iterator[None]:
        mark = self.mark()
        try:
            yield
        finally:
            self.release(mark)

    @property
    def spare(self) -> int:
        return self.usual if self.cap is None else self.cap - self.held

    def room(self, least: int) -> int:
        """How much a stage may take, given that it cannot work in less than `least`."""
        self.least = max(self.least, self.held + least)
        return self.spare if self.spare >= least else max(least, 2**28)

    def check(self) -> None:
        if self.cap is not None and self.least > self.cap:
            raise ValueError(
                f"a workspace of {self.cap} bytes is too small: at least {self.least} bytes are needed"
            )

    def _allocate(self, size: int) -> tuple[Any, Buffer]:
        buffer = np.empty(size, np.uint8)
        return buffer, buffer

    def zeros(self, size: int) -> Buffer:
        buffer = self.take(size)
        buffer.fill(0)
        return buffer

    def upload(self, array: NDArray[Any]) -> Buffer:
        buffer = self.take(array.nbytes)
        typed(buffer, array.dtype, array.shape)[...] = array
        return buffer

    def download(
        self, buffer: Buffer, dtype: Any, shape: tuple[int, ...], meanwhile: Callable[[], None] | None = None
    ) -> NDArray[Any]:
        """A copy on the host. If that takes a wait, `meanwhile` queues work for the GPU to go on with."""
        return typed(buffer, dtype, shape).copy()

    def repeatable(self, name: Hashable, work: Callable[[], list[Buffer]]) -> list[Buffer]:
        """Do `work`, which takes buffers, runs stages and returns the buffers that its caller needs.

        A GPU may play a recording instead. So `work` must depend on nothing but `name` and `operands`,
        which holds the product's options and stacks, and must take its buffers before it writes a result.
        """
        return work()

    def readable(self, stack: Stack, is_factor: bool) -> Stack:
        """The stack as the stages can reach it."""
        return stack

    def writable(self, out: Stack, triangle: Triangle | None) -> Stack:
        return out

    def deliver(self) -> None:
        """Called when a block of a `writable` stack is complete."""

    def finish(self) -> None:
        """Called when all blocks are."""


def typed(buffer: NDArray[np.uint8], dtype: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.ndarray(shape, dtype, buffer)
