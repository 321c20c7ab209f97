"""The function that carries out each kind of step on the host. cuda/stages.py has the same for a GPU."""

import functools
from collections.abc import Callable

import numpy as np

from ozaki.core import epilogue, steps
from ozaki.core.context import Action, Frame
from ozaki.cpu import blas, decode, encode, measure, multiply, panels, prove, repair, screen, selection


def _clear(step: steps.Clear, frame: Frame) -> None:
    """Fills the step's bytes with zeros."""
    frame.records(step.at, np.uint8, (step.size,)).fill(0)


def _post(step: steps.Post, frame: Frame) -> None:
    """Keeps a copy of the step's bytes, since later steps may reuse their memory."""
    frame.posted = frame.records(step.at, np.uint8, (step.size,)).copy().tobytes


_STAGES: dict[type, Callable[..., None]] = {
    steps.Screen: screen.screen,
    steps.Measure: measure.measure,
    steps.SelectPrecision: selection.select_precision,
    steps.Prove: prove.prove,
    steps.Encode: encode.encode,
    steps.Multiply: multiply.multiply,
    steps.Decode: decode.decode,
    steps.Repair: repair.repair,
    steps.Copy: epilogue.copy,
    steps.Finish: epilogue.finish,
    steps.Clear: _clear,
    steps.Post: _post,
}


def link(step: steps.Step) -> Action:
    """Returns a function of a call's frame that carries out the step on the host, if its gate is open."""
    action = blas.link(step) if isinstance(step, steps.Blas) else functools.partial(_STAGES[type(step)], step)
    # Like the BLAS, the steps give Inf and NaN without a warning.
    action = np.errstate(all="ignore")(action)
    gate = getattr(step, "gate", None)
    if not gate:
        return action

    def if_open(frame: Frame) -> None:
        if panels.is_open(gate, frame):
            action(frame)

    return if_open
