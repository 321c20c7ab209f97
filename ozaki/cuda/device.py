"""What is known about each GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import cupy

from ozaki.planning import dispatch


@dataclass(slots=True)
class Card:
    index: int
    name: str
    capability: tuple[int, int]
    memory: int
    profile: dispatch.Profile
    architecture: str
    gemm: str  # the source file of its INT8 kernel

    @property
    def obstacle(self) -> str | None:
        """Why this card cannot emulate, if it cannot."""
        if self.capability >= (8, 0):
            return None
        return f"there is no INT8 kernel for {self.name} ({self.architecture}); the oldest is for sm_80"


@functools.cache
def card(index: int) -> Card:
    properties, attributes = cupy.cuda.runtime.getDeviceProperties(index), cupy.cuda.Device(index).attributes
    major, minor = capability = properties["major"], properties["minor"]
    bandwidth = 2e3 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8
    profile = dispatch.profile(
        capability, properties["multiProcessorCount"], 1e3 * attributes["ClockRate"], bandwidth
    )
    hopper = capability == (9, 0)
    return Card(
        index,
        properties["name"].decode(),
        capability,
        properties["totalGlobalMem"],
        profile,
        architecture="sm_90a" if hopper else f"sm_{major}{minor}",
        gemm="multiply_hopper" if hopper else "multiply_ampere",
    )


def current() -> Card:
    return card(cupy.cuda.runtime.getDevice())
