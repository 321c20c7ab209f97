"""Loads and launches kernels, on the current device and stream."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cupy
import numpy as np

from ozaki.cuda import compiler, device
from ozaki.cuda.variants import GEMM_SHARED_BYTES, Variant

_MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute

_timeline: ContextVar[list[tuple[str, Any, Any]] | None] = ContextVar("ozaki_timeline", default=None)


@functools.lru_cache(maxsize=4096)
def integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


@functools.cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size))


@functools.cache
def _module(variant: Variant, index: int) -> Any:
    module = cupy.cuda.Module()
    module.load(compiler.cubin(*variant, device.card(index).architecture))
    return module


@functools.cache
def _function(variant: Variant, name: str, index: int) -> tuple[Any, int]:
    function, shared = _module(variant, index).get_function(name), GEMM_SHARED_BYTES.get(variant.source, 0)
    if shared:
        cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE, shared)
    return function, shared


def launch(variant: Variant, name: str, blocks: int, threads: int, *arguments: int | bytes) -> None:
    """An int is passed as 64 bits, which serves for pointers too, and bytes as a struct by value."""
    function, shared = _function(variant, name, cupy.cuda.runtime.getDevice())
    values = tuple([np.frombuffer(x, _opaque(len(x))) if type(x) is bytes else x for x in arguments])
    timeline = _timeline.get()
    if timeline is None:
        function((blocks,), (threads,), values, shared)
        return
    stream = cupy.cuda.get_current_stream()
    start = stream.record(cupy.cuda.Event())
    function((blocks,), (threads,), values, shared)
    timeline.append((name.partition("_")[0], start, stream.record(cupy.cuda.Event())))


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
