"""Runs trials: the products one after another, and the references on the other cores meanwhile."""

from __future__ import annotations

import functools
import multiprocessing
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeAlias

from validation.decompositions.trials import DecompositionTrial
from validation.device import Device
from validation.judge import judge
from validation.observe import observe
from validation.output import Row
from validation.solvers import SolverTrial
from validation.trial import Trial
from validation.worker import PATIENCE, Worker, on_gpu

AnyTrial: TypeAlias = Trial | SolverTrial | DecompositionTrial


def run(trials: Sequence[AnyTrial], device: Device, processes: int) -> Iterator[Row]:
    """A record for each trial, in order. One that could not be carried out has a "failure"."""
    observed = _observe_all(trials, device)
    if processes == 1 or len(trials) == 1:
        yield from map(_conclude, observed)
        return
    with ProcessPoolExecutor(processes - 1, multiprocessing.get_context("spawn")) as pool:
        waiting: deque[Future[Row]] = deque()
        for seen in observed:
            waiting.append(pool.submit(_conclude, seen))
            while waiting and waiting[0].done():
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _observe_all(trials: Sequence[AnyTrial], device: Device) -> Iterator[Row]:
    if not device.is_gpu or len(trials) == 1:  # a fault cannot spread to other trials
        for trial in trials:
            yield from _observe(trial, device)
        return
    worker = Worker(on_gpu, PATIENCE)
    try:
        for trial in trials:
            yield {"name": trial.name} | worker.run(functools.partial(_observe, trial))
    finally:
        worker.close()


def _observe(trial: AnyTrial, device: Device) -> Iterator[Row]:
    yield {"evidence": observe(trial, device)} if isinstance(trial, Trial) else trial.record(device)


def _conclude(seen: Row) -> Row:
    record = judge(seen.pop("evidence")) if "evidence" in seen else {}
    results = {label: result for each in seen.pop("judges", ()) for label, result in each().items()}
    return {"group": "failed", "results": results} | seen | record
