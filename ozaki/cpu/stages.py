"""Each kind of step, as the twin carries it out. cuda/stages.py has the GPU's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ozaki.core import epilogue, steps
from ozaki.core.site import Action
from ozaki.cpu import blas, decode, encode, measure, multiply, prove, repair

_STAGES: dict[type, Callable[..., Any]] = {
    steps.Measure: measure.measure,
    steps.Judge: measure.judge,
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
    verdict, level = getattr(step, "gate", steps.OPEN)
    if verdict is None:
        return action
    return lambda frame: frame.records(verdict, np.int64, ()) == level and action(frame)
