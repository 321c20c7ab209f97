"""Host stacks that the GPU sees one window at a time.

Each has two slots of device memory, so that one window can cross the link while the other is in use.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ozaki import layout
from ozaki.cuda.courier import Courier, device_array
from ozaki.operand import Stack, Triangle, Window


def now() -> Any:
    """An event that passes when the work queued so far is done."""
    return cupy.cuda.get_current_stream().record()


@dataclass
class Slot:
    address: int
    idle: Any  # an event, after which no kernel uses the contents
    source: object = None  # what it holds
    array: Any = None


class Staged(Stack, abc.ABC):
    def __init__(self, stack: Stack, courier: Courier, slots: list[Slot], capacity: float) -> None:
        super().__init__(stack.array, stack.batch_ndim, stack.row_ndim, stack.conjugate)
        self.courier, self.slots, self.capacity = courier, slots, capacity

    @abc.abstractmethod
    def on_device(self, window: Window) -> tuple[Stack, Window]:
        """A stack on the device, and the window of it that holds this one's `window`."""


class Incoming(Staged):
    def on_device(self, window: Window) -> tuple[Stack, Window]:
        source = self.array.shape, self.array.strides, window.slices
        if self.slots[0].source != source:
            self.slots[0].idle = now()
            self.slots.reverse()
            slot = self.slots[0]
            slot.source, slot.array = (
                source,
                self.courier.upload(layout.read(self, window), slot.address, slot.idle),
            )
        stack = Stack(self.slots[0].array, 1, 1, self.conjugate)
        return stack, stack.whole


class IncomingFactor(Incoming):
    """Its rows come with all of k, however the product is cut."""

    def on_device(self, window: Window) -> tuple[Stack, Window]:
        stack, local = super().on_device(window._replace(columns=range(self.columns)))
        return stack, local._replace(columns=window.columns)

    def transposed(self) -> Stack:
        return IncomingFactor(super().transposed(), self.courier, self.slots, self.capacity)


class Outgoing(Staged):
    triangle: Triangle | None = None

    def on_device(self, window: Window) -> tuple[Stack, Window]:
        self.slots[0].source = window
        stack = Stack(device_array(self.slots[0].address, window.shape, self.dtype), 1, 1)
        return stack, stack.whole

    def deliver(self) -> None:
        """Leave the newest block to the GPU, and meanwhile bring home the one before."""
        self.slots[0].idle = now()
        self.slots.reverse()
        slot = self.slots[0]
        if not isinstance(window := slot.source, Window):
            return
        slot.source = None
        if self.triangle is None and layout.is_flat(self):
            self.courier.download(slot.address, layout.read(self, window), slot.idle)
        else:
            values = np.empty(window.shape, self.dtype)
            self.courier.download(slot.address, values, slot.idle)
            layout.write(self, window, values, layout.in_triangle(window, self.triangle))
