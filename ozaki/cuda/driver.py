"""Loads kernels, and makes a launch into an action that needs only a run's addresses."""

from __future__ import annotations

import functools
import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cupy
from cuda.bindings import driver

from ozaki.core.site import Action, Frame, KernelError
from ozaki.core.stack import Address
from ozaki.cuda import compiler, structs
from ozaki.cuda.launches import SHARED_BYTES, Launch
from ozaki.cuda.site import out_of_memory_as_such
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import Card

_MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute

_timeline: ContextVar[list[tuple[str, Any, Any]] | None] = ContextVar("ozaki_timeline", default=None)


@functools.cache
def _module(variant: Variant, card: Card) -> Any:
    """Or the error, since NVRTC takes seconds to give it again."""
    try:
        binary = compiler.cubin(*variant, card.architecture)
        with out_of_memory_as_such():
            module = cupy.cuda.Module()
            module.load(binary)
    except RuntimeError as error:  # the compiler's, or that of a driver that is too old for it
        return KernelError(
            f"{error}"
            if isinstance(error, KernelError)
            else "NVRTC {}.{}: {}".format(*compiler.nvrtc_version(), error)
        )
    return module


class Launcher:
    """A launch's argument, packed but for the words that each run fills in."""

    def __init__(self, launch: Launch, card: Card) -> None:
        module, self.shared = _module(launch.variant, card), SHARED_BYTES.get(launch.variant.source, 0)
        if isinstance(module, KernelError):
            raise KernelError(*module.args)
        with out_of_memory_as_such():
            self.function = module.get_function(launch.kernel)  # which keeps its module loaded
        if self.shared:
            cupy.cuda.driver.funcSetAttribute(self.function.ptr, _MAX_DYNAMIC_SHARED_SIZE, self.shared)
        self.handle, self.overlaps = driver.CUfunction(self.function.ptr), card.capability >= (9, 0)
        self.kernel, self.blocks, self.threads = launch.kernel, launch.blocks, launch.threads
        self.words = array("q", [0])  # the driver's list of parameters, and then the only one
        self.pointers: list[tuple[int, str, int]] = []
        self.scalars = 0  # where alpha and beta go
        self._pack(launch.argument)
        self.latest: tuple[Any, Any] = None, None

    def _pack(self, field: Any) -> None:
        if isinstance(field, int):
            self.words.append(field)
        elif isinstance(field, Address):
            self.pointers.append((len(self.words), *field))
            self.words.append(0)
        elif isinstance(field, bytes | float | None):
            self.scalars = 8 * len(self.words) if field is structs.ALPHA else self.scalars
            self.words.frombytes(field if isinstance(field, bytes) else struct.pack("d", field or 0))
        else:
            for _, each in structs.fields(field):
                self._pack(each)

    def __call__(self, frame: Frame) -> None:
        words, addresses, site = self.words[:], frame.addresses, frame.site
        for index, name, offset in self.pointers:
            words[index] = addresses[name] + offset
        if self.scalars:
            alpha, beta = frame.alpha, frame.beta
            struct.pack_into("4d", words, self.scalars, alpha.real, alpha.imag, beta.real, beta.imag)
        start = words.buffer_info()[0]
        words[0] = start + 8
        key, config = self.latest
        if key != (site.stream, site.capturing):
            _, config = self.latest = (site.stream, site.capturing), self._config(site.stream, site.capturing)
        if status := driver.cuLaunchKernelEx(config, self.handle, start, 0)[0]:
            raise cupy.cuda.driver.CUDADriverError(status)

    def _config(self, stream: int, capturing: bool) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.shared, driver.CUstream(stream)
        if self.overlaps and not capturing:  # see await_previous_kernel; older drivers cannot capture it
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        return config


def in_turn(launchers: list[Launcher]) -> Action:
    def run(frame: Frame) -> None:
        timeline = _timeline.get()
        for launcher in launchers:
            start = timeline is not None and frame.site.record(cupy.cuda.Event())
            launcher(frame)
            if timeline is not None:
                timeline.append(
                    (launcher.kernel.partition("_")[0], start, frame.site.record(cupy.cuda.Event()))
                )

    return run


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
