"""Each kind of step, as the reference carries it out. cuda/stages.py has the GPU's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ozaki.core import epilogue, steps
from ozaki.core.context import Action
from ozaki.cpu import blas, decode, encode, measure, multiply, panels, prove, repair, screen, selection

_STAGES: dict[type, Callable[..., Any]] = {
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
}


def link(step: steps.Step) -> Action:
    action = blas.link(step) if isinstance(step, steps.Blas) else functools.partial(_STAGES[type(step)], step)
    action = np.errstate(all="ignore")(action)  # like the BLAS, we give Inf and NaN without a word
    gate = getattr(step, "gate", None)
    return (lambda frame: panels.opens(gate, frame) and action(frame)) if gate else action
