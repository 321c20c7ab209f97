"""A case that fails, kills its process or hangs costs one row, and keeps what it had measured."""

import os
import time

import pytest

from validation.worker import Worker


def perform(task):
    yield {"process": os.getpid()}
    if task == "raise":
        raise RuntimeError("illegal address")
    if task == "die":
        os._exit(1)
    if task == "hang":
        time.sleep(600)
    yield {"done": True}


@pytest.mark.parametrize(
    ("task", "failure"), [("raise", "illegal address"), ("die", "died"), ("hang", "no answer")]
)
def test_the_next_case_runs_in_a_new_process(task, failure):
    worker = Worker(perform, patience=120)
    try:
        first = worker.run("fine")
        worker.patience = 0.5 if task == "hang" else 120
        failed = worker.run(task)
        worker.patience = 120
        last = worker.run("fine")
    finally:
        worker.close()
    assert failure in failed["failure"]
    assert first["process"] == failed["process"] != last["process"]
    assert last.keys() == {"process", "done"}
