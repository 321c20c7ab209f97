"""Loads and launches kernels, on the current device and stream."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import cupy
from cupy.cuda import driver

from ozaki.cuda import compiler, device
from ozaki.cuda.variants import GEMM_SHARED_BYTES, Variant

# An int is an address or null, and nothing in the bytes is one: a recording must know which words to move.
Field: TypeAlias = int | bytes
Struct: TypeAlias = tuple[Field, ...]

_MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute

listener: ContextVar[Callable[[Launch], None] | None] = ContextVar("ozaki_listener", default=None)
_timeline: ContextVar[list[tuple[str, Any, Any]] | None] = ContextVar("ozaki_timeline", default=None)


@functools.lru_cache(maxsize=4096)
def integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


@functools.cache
def _module(variant: Variant, index: int) -> Any:
    module = cupy.cuda.Module()
    module.load(compiler.cubin(*variant, device.card(index).architecture))
    return module


@functools.cache
def _function(variant: Variant, name: str, index: int) -> tuple[Any, int]:
    function, shared = _module(variant, index).get_function(name), GEMM_SHARED_BYTES.get(variant.source, 0)
    if shared:
        driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE, shared)
    return function, shared


class Launch:
    """A kernel and its arguments, laid out as the driver takes them."""

    def __init__(
        self, variant: Variant, name: str, blocks: int, threads: int, arguments: list[Struct]
    ) -> None:
        function, shared = _function(variant, name, cupy.cuda.runtime.getDevice())
        self.function = function  # keeps its module loaded, should a racing thread replace the cached one
        self.name, self.kernel = name, (function.ptr, blocks, 1, 1, threads, 1, 1, shared)
        self.words, self.addresses, starts = array("q"), [], []
        for argument in arguments:
            starts.append(len(self.words))
            for field in argument:
                if isinstance(field, bytes):
                    self.words.frombytes(field)
                else:
                    self.addresses.append(len(self.words))
                    self.words.append(field)
        first, _ = self.words.buffer_info()
        self.pointers = array("Q", [first + 8 * start for start in starts])

    def run(self) -> None:
        """The driver copies the arguments, so `words` may change as soon as this returns."""
        stream, timeline = cupy.cuda.get_current_stream(), _timeline.get()
        start = None if timeline is None else stream.record(cupy.cuda.Event())
        driver.launchKernel(*self.kernel, stream.ptr, self.pointers.buffer_info()[0], 0)
        if timeline is not None:
            timeline.append((self.name.partition("_")[0], start, stream.record(cupy.cuda.Event())))


def launch(variant: Variant, name: str, blocks: int, threads: int, *arguments: Field | Struct) -> None:
    """Each argument is passed by value, in whole 64-bit words."""
    structs = [each if isinstance(each, tuple) else (each,) for each in arguments]
    ready = Launch(variant, name, blocks, threads, structs)
    ready.run()
    if notify := listener.get():
        notify(ready)


@contextmanager
def timed_stages() -> Iterator[dict[str, float]]:
    """After the block, the dictionary holds the seconds that each stage's kernels took in it."""
    seconds: dict[str, float] = {}
    timeline: list[tuple[str, Any, Any]] = []
    token = _timeline.set(timeline)
    try:
        yield seconds
    finally:
        _timeline.reset(token)
    for stage, start, end in timeline:
        end.synchronize()
        seconds[stage] = seconds.get(stage, 0) + cupy.cuda.get_elapsed_time(start, end) / 1e3
