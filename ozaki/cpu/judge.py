"""Judge: the verdict on two summaries. Kernel: judge.cu."""

from __future__ import annotations

import numpy as np

from ozaki.core.site import Frame
from ozaki.core.steps import Judge
from ozaki.planning.rows import Summary
from ozaki.planning.verdict import verdict


def judge(step: Judge, frame: Frame) -> None:
    left, right = (
        Summary._make(frame.records(at, float, (len(Summary._fields),)).tolist()) for at in step[:2]
    )
    level, used = verdict(step.ladder, left, right)
    frame.records(step.verdict, np.int64, ())[...] = level
    frame.verdict = lambda: (level, used, *left, *right)
