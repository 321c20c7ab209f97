"""Which device computes a product."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ozaki.cpu import stages as cpu_stages
from ozaki.cuda import availability
from ozaki.operand import Array, on_gpu
from ozaki.planning import dispatch
from ozaki.settings import Settings
from ozaki.workspace import Workspace

if TYPE_CHECKING:
    from ozaki.cuda.device import Card


class Place(NamedTuple):
    stages: ModuleType
    card: Card | None
    why: str = ""  # for the CPU

    def workspace(self, given: int | Array | None) -> Workspace:
        if self.card is None:
            return Workspace(given)
        return _device_workspace()(self.card, given)


def place(arrays: Iterable[Array], work: dispatch.Work, settings: Settings, emulated: bool) -> Place:
    """Device arrays decide; for host arrays `device` does. `emulated` says that the BLAS will not do."""
    given: tuple[Array, ...] = (*arrays, settings.workspace)
    indices = {array.device.id for array in given if on_gpu(array)}
    if len(indices) > 1:
        raise ValueError(f"the arrays are on GPUs {sorted(indices)}: move them to one")
    if indices:
        return _gpu(indices.pop())
    if settings.device == "cpu":
        return Place(cpu_stages, None, 'device="cpu"')
    if settings.device != "auto":
        number = settings.device.partition(":")[2]
        return _gpu(int(number) if number else _current_gpu())
    # Asked first of the fastest card, so that small products never start CUDA.
    if dispatch.worth_a_gpu(dispatch.H200, work, emulated):
        if missing := availability.missing():
            return Place(cpu_stages, None, missing)
        gpu = _gpu(_current_gpu())
        if (
            gpu.card
            and not (emulated and gpu.card.obstacle)
            and dispatch.worth_a_gpu(gpu.card.profile, work, emulated)
        ):
            return gpu
    return Place(cpu_stages, None, "copies to a GPU would cost more than it saves")


def _require_gpu() -> None:
    if missing := availability.missing():
        raise RuntimeError(f"ozaki cannot use a GPU: {missing}")


def _current_gpu() -> int:
    _require_gpu()
    import cupy

    return cupy.cuda.runtime.getDevice()


@functools.cache
def _gpu(index: int) -> Place:
    _require_gpu()
    import cupy

    from ozaki.cuda import device, stages

    if index >= (count := cupy.cuda.runtime.getDeviceCount()):
        raise ValueError(
            f'device="cuda:{index}" does not exist: {count} GPU{"s are" if count > 1 else " is"} visible'
        )
    return Place(stages, device.card(index))


@functools.cache
def _device_workspace() -> type:
    from ozaki.cuda.memory import DeviceWorkspace

    return DeviceWorkspace
