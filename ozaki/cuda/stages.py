"""Turns steps into the actions that carry them out on a GPU. cpu/stages.py does so for the reference."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ozaki.core import epilogue, steps
from ozaki.core.context import Action, Frame
from ozaki.cuda import binaries, cublas, int8_calls, structs, transfer
from ozaki.cuda.driver import Launches
from ozaki.cuda.launches import launches
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import Card

_OPERATIONS: dict[type, Callable[..., None]] = {
    steps.Copy: epilogue.copy,
    steps.Finish: epilogue.finish,
    steps.Clear: transfer.clear,
    steps.Post: transfer.post,
    steps.Send: transfer.send,
    steps.Fetch: transfer.fetch,
    steps.Release: transfer.release,
}


def link(
    program: Iterable[steps.Step], card: Card, sequel: Callable[[], Iterable[steps.Step]] = tuple
) -> Iterator[Action]:
    """Yields the actions for these steps, with their kernels loaded. Consecutive kernels make one action.

    The kernels that are not cached are compiled together. Cores that are then idle compile for `sequel`,
    which generates steps that may follow.
    """

    def likely() -> Iterator[Variant]:
        for step in sequel():
            yield from (launch.variant for launch in launches(step, card))

    planned = [(step, list(launches(step, card))) for step in program]
    binaries.obtain((launch.variant for _, own in planned for launch in own), card.architecture, likely())
    for only_kernels, consecutive in itertools.groupby(planned, lambda each: _runs_only_kernels(each[0])):
        if only_kernels:
            yield Launches((launch for _, own in consecutive for launch in own), card)
            continue
        for step, own in consecutive:
            if type(step) is steps.Multiply:
                yield _multiply_by_cublas(step, Launches(own, card))
            elif type(step) is steps.Blas:
                yield cublas.link(step)
            else:
                yield partial(_OPERATIONS[type(step)], step)


def _runs_only_kernels(step: steps.Step) -> bool:
    """Returns whether a step is carried out by our own kernels alone, with no library call or copy."""
    return type(step) in launches.registry and not (type(step) is steps.Multiply and step.left.plain)


def _multiply_by_cublas(step: steps.Multiply, reduce: Launches) -> Action:
    """Returns the action that has cuBLAS compute each plane of sums, and a kernel reduce it."""
    planes = [list(map(cublas.link_int8, gemms)) for gemms in int8_calls.by_plane(step)]
    gate = step.gate

    def multiply(frame: Frame) -> None:
        # cuBLAS cannot look at a gate, so the host does, while the GPU encodes.
        if gate.selection:
            level, *_ = frame.selection()
            if level != gate.level:
                return
        for number, gemms in enumerate(planes):
            for gemm in gemms:
                gemm(frame)
            frame.addresses[structs.PLANE.name] = number
            reduce(frame)

    return multiply
