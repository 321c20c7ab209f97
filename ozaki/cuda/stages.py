"""Each kind of step, as a GPU carries it out. cpu/stages.py has the twin's."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ozaki.core import epilogue, steps
from ozaki.core.site import Action
from ozaki.cuda import cublas, transfer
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
    for are_kernels, run in itertools.groupby(program, lambda step: type(step) in launches.registry):
        if are_kernels:
            yield Launches((launch for step in run for launch in launches(step, card)), card)
            continue
        for step in run:
            yield cublas.link(step) if type(step) is steps.Blas else partial(_OPERATIONS[type(step)], step)
