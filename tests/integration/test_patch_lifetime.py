"""Blocks that meet a fork, or are never left."""

import os

import pytest

FORKS = """
import os, signal, sys, threading, warnings
from scipy.linalg import blas
import ozaki

def work():
    with ozaki.patch(accuracy=20, device="cpu"), ozaki.record() as log:
        ozaki.dgemm(1.0, [[2.0]], [[3.0]])
        return blas.dgemm(1.0, [[2.0]], [[3.0]]) == 6 and log[-1].accuracy == 20

# Stops the other thread before each line of the code under test in turn, and forks there.
def trace(frame, event, argument):
    module = frame.f_globals["__name__"]
    if not module.startswith(("ozaki.hooks", "ozaki.settings", "ozaki.cli")):
        return None
    if (line := (module, frame.f_lineno)) not in seen:
        seen.add(line)
        forked.clear()
        stopped.release()
        forked.wait(0.05)  # a fork may rightly wait until this thread moves on
    return trace

def traced():
    sys.settrace(trace)
    work()

warnings.simplefilter("ignore", DeprecationWarning)
seen, stopped, forked, children = set(), threading.Semaphore(0), threading.Event(), []
thread = threading.Thread(target=traced)
thread.start()
while thread.is_alive():
    if stopped.acquire(timeout=0.1):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(0 if work() else 1)
        forked.set()
        children.append(child)
print(len(children) > 20, {os.waitpid(child, 0)[1] for child in children})
"""

NEVER_LEFT = """
import asyncio, logging, threading
import ozaki

def enter():
    for block in ozaki.patch(), ozaki.options(accuracy=20), ozaki.record():
        block.__enter__()
        blocks.append(block)

async def task():
    enter()

{holder} = []
enter()
asyncio.run(task())
threading.Thread(target=enter).start()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("command", [(), ("-m", "ozaki", "run")], ids=["python", "ozaki run"])
def test_a_child_forked_at_any_moment_can_patch_and_multiply(python, tmp_path, command):
    (tmp_path / "forks.py").write_text(FORKS)
    done = python(*command, "forks.py")
    assert done.stdout == "True {0}\n", done.stderr


@pytest.mark.parametrize("holder", ["blocks", "blocks = logging.blocks"], ids=["script", "older module"])
def test_blocks_never_left_end_in_silence(python, holder):
    done = python("-c", NEVER_LEFT.format(holder=holder))
    assert (done.returncode, done.stderr) == (0, "")
