"""Runs the proofs entry by entry of one measured job. A proof may be queued before it is asked for."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ozaki.core.context import OutOfMemory
from ozaki.core.job import Job, Levels, Trial
from ozaki.core.stack import Window
from ozaki.engine import build
from ozaki.engine.run import Run
from ozaki.planning.proof import TALLIES

SURE_WORKSPACE = 2**26  # The smallest block of any scheme fits in this many bytes.


class _Queued(NamedTuple):
    """A proof that has been queued: where it leaves the entries' levels, and the wait for its tallies."""

    levels: Levels | None
    wait: Callable[[], bytes]


class EntryProofs:
    """The proofs that one run makes on a job. The memory that they take is named after `name`."""

    def __init__(self, run: Run, job: Job, name: str = "job") -> None:
        self.run = run
        self.job = job
        self.name = name
        self.asked_for: list[Trial] = []
        self._queued: dict[Trial, _Queued] = {}

    def queue(self, trial: Trial) -> Levels | None:
        """Queues a trial's proof, and returns where it leaves the entries' levels.

        They are kept only if memory is plentiful. Otherwise the product finds them again.
        """
        run, shape = self.run, self.job.shape
        levels = None
        size = shape.count * shape.m * shape.n
        if 4 * size + SURE_WORKSPACE <= run.spare:
            floor = "roots" if trial.rooted else "magnitudes" if trial.magnitudes else "moments"
            with contextlib.suppress(OutOfMemory):
                whole = Window(0, shape.batch, range(shape.m), range(shape.n))
                levels = Levels(run.take(f"{self.name} {floor} levels", size), whole)
        run.execute(build.proving, run.card, self.job, trial, levels)
        self._queued[trial] = _Queued(levels, run.posted)
        return levels

    def findings(self, trial: Trial) -> tuple[NDArray[np.int64], Levels | None]:
        """Waits for a trial's proof, which is queued now if need be. Returns its tallies and its levels."""
        if trial not in self._queued:
            self.queue(trial)
        self.asked_for.append(trial)
        levels, wait = self._queued.pop(trial)
        return np.ndarray(TALLIES, np.int64, wait()), levels

    def discard_the_rest(self) -> None:
        """Reads the tallies of any proofs that were queued in vain, which frees their mailboxes."""
        for queued in self._queued.values():
            queued.wait()
