"""Each kind of step, as a GPU carries it out. cpu/stages.py has the reference's."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ozaki.core import epilogue, steps
from ozaki.core.context import Action, Frame
from ozaki.cuda import cublas, int8_calls, structs, transfer
from ozaki.cuda.driver import Launches
from ozaki.cuda.launches import launches
from ozaki.planning.dispatch import Card

_OPERATIONS: dict[type, Callable[..., Any]] = {
    steps.Copy: epilogue.copy,
    steps.Finish: epilogue.finish,
    steps.Send: transfer.send,
    steps.Fetch: transfer.fetch,
    steps.Release: transfer.release,
}


def link(program: Iterable[steps.Step], card: Card) -> Iterator[Action]:
    """Kernels that follow one another make one action."""
    for are_kernels, run in itertools.groupby(program, _is_kernels):
        if are_kernels:
            yield Launches((launch for step in run for launch in launches(step, card)), card)
            continue
        for step in run:
            if type(step) is steps.Multiply:
                yield _multiply_by_cublas(step, card)
            else:
                yield (
                    cublas.link(step) if type(step) is steps.Blas else partial(_OPERATIONS[type(step)], step)
                )


def _is_kernels(step: steps.Step) -> bool:
    return type(step) in launches.registry and not (type(step) is steps.Multiply and step.left.plain)


def _multiply_by_cublas(step: steps.Multiply, card: Card) -> Action:
    planes = [list(map(cublas.link_int8, gemms)) for gemms in int8_calls.by_plane(step)]
    reduce, gate = Launches(launches(step, card), card), step.gate

    def multiply(frame: Frame) -> None:
        # cuBLAS cannot look at a gate, so the host does, while the GPU encodes.
        if gate.selection and frame.selection()[0] != gate.level:
            return
        for number, gemms in enumerate(planes):
            for gemm in gemms:
                gemm(frame)
            frame.addresses[structs.PLANE.name] = number
            reduce(frame)

    return multiply
