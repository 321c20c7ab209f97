"""Allocations and launches, recorded and played again at other addresses.

Python takes longer to work them out than the GPU takes to run a mid-size product. Only that work is
saved: every call still measures its own data and proves its own plan.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from ozaki.cuda.launch import Launch, listener
from ozaki.workspace import Buffer

if TYPE_CHECKING:
    from ozaki.cuda.memory import DeviceWorkspace

MOST_RECORDINGS, MOST_STEPS = 4096, 64

# None stands for work that was seen once. What is never repeated is not worth recording.
known: dict[Hashable, Recording | None] = {}


class Place(NamedTuple):
    """An address, as an offset into one of the workspace's `spans`."""

    span: int
    offset: int


class Recording:
    def __init__(self) -> None:
        self.steps: list[Callable[[DeviceWorkspace], object]] = []
        self.results: list[Place] = []
        self.spoilt = False
        self.lock = threading.Lock()  # playing rewrites the launches' arguments

    def add(self, step: Callable[[DeviceWorkspace], object]) -> None:
        self.steps.append(step)
        self.spoilt |= len(self.steps) > MOST_STEPS

    def add_launch(self, workspace: DeviceWorkspace, launch: Launch) -> None:
        words = [word for word in launch.addresses if launch.words[word]]
        places = [(word, *self.place(workspace, launch.words[word])) for word in words]
        self.add(functools.partial(_launch_again, launch, places))

    def place(self, workspace: DeviceWorkspace, address: int) -> Place:
        for span, (start, size, _) in enumerate(workspace.spans()):
            if 0 <= address - start < size:
                return Place(span, address - start)
        self.spoilt = True
        return Place(0, 0)

    def play(self, workspace: DeviceWorkspace) -> list[Buffer]:
        with self.lock:
            for step in self.steps:
                step(workspace)
        spans = workspace.spans()
        return [spans[span][0] + offset for span, offset in self.results]


def _launch_again(launch: Launch, places: list[tuple[int, int, int]], workspace: DeviceWorkspace) -> None:
    words, spans = launch.words, workspace.spans()
    for word, span, offset in places:
        words[word] = spans[span][0] + offset
    launch.run()


def run(workspace: DeviceWorkspace, key: Hashable, work: Callable[[], list[Buffer]]) -> list[Buffer]:
    """Do `work`, record it the second time, and play it from then on."""
    if recording := known.get(key):
        mark = workspace.mark()
        try:
            return recording.play(workspace)
        except MemoryError:  # the work itself may make do with less
            workspace.release(mark)
            return work()
    if key not in known:
        if len(known) >= MOST_RECORDINGS:
            known.clear()
        known[key] = None
        return work()

    recording = workspace.recording = Recording()
    token = listener.set(functools.partial(recording.add_launch, workspace))
    try:
        buffers = work()
    finally:
        listener.reset(token)
        workspace.recording = None
    recording.results = [recording.place(workspace, buffer) for buffer in buffers]
    if not recording.spoilt:
        known[key] = recording
    return buffers
