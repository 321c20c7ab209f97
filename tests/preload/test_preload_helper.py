"""The helper process: its death harms no result, and it does not outlive its program."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXACT = "--accuracy", "exact", "--device", "cpu"
# The program adds a product to c for each line that it reads, and says whether c is still right.
PROGRAM = """
    import os, sys
    import numpy as np
    from scipy.linalg.blas import dgemm

    a = np.random.default_rng(0).integers(-9, 9, (400, 400))
    square, a, c = a @ a, a.astype(float), np.zeros((400, 400), order="F")
    print(os.getpid(), flush=True)
    for count, _ in enumerate(sys.stdin, 1):
        dgemm(1.0, a, a, 1.0, c, overwrite_c=1)
        print((c == count * square).all(), flush=True)
"""


def stat(pid):
    """Returns a process's state and its parent, or None if it is gone."""
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return None
    return None if state == "Z" else (state, int(parent))


def children(pid):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [each for each in pids if (stat(each) or (None, None))[1] == pid]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


class Job:
    def __init__(self, runner):
        (temporary := runner.folder / "temporary").mkdir()
        command = sys.executable, "-m", "ozaki", "run", "--summary", "summary.json", *EXACT
        self.runner, self.temporary = runner, temporary
        self.process = runner.start(*command, runner.script(PROGRAM), TMPDIR=str(temporary))
        self.program = int(self.process.stdout.readline())

    def start_call(self):
        print(file=self.process.stdin, flush=True)

    def finish_call(self):
        assert self.process.stdout.readline() == "True\n"

    def call(self):
        self.start_call()
        self.finish_call()

    def helper(self):
        return wait_for(lambda: [each for keeper in children(self.program) for each in children(keeper)])[0]

    def shared_bytes(self):
        files = (
            path for path in Path(f"/proc/{self.helper()}/fd").iterdir() if "operands" in os.readlink(path)
        )
        return 512 * next(files).stat().st_blocks

    def counts(self):
        self.process.communicate(timeout=60)
        assert self.process.returncode == 0
        counts = self.runner.summary()["routines"]["dgemm"]
        return counts["calls"], counts["emulated"]


@pytest.fixture
def job(runner):
    job = Job(runner)
    yield job
    job.process.kill()
    job.process.communicate()


def test_a_helper_that_is_killed_as_it_starts_or_while_idle(job):
    job.start_call()
    os.kill(job.helper(), signal.SIGKILL)
    job.finish_call()
    job.call()
    os.kill(job.helper(), signal.SIGKILL)
    wait_for(lambda: not children(job.program))
    job.call()
    assert job.counts() == (3, 2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_helper_that_is_killed_or_stopped_during_a_call(job, number):
    job.call()
    helper = job.helper()
    job.start_call()
    wait_for(lambda: stat(helper)[0] == "R")
    os.kill(helper, number)
    job.finish_call()
    job.call()
    calls, emulated = job.counts()
    assert calls == 3 and emulated >= 2


def test_shared_memory_is_given_back_when_idle(job):
    job.call()
    assert job.shared_bytes() >= 2 * 8 * 400**2
    wait_for(lambda: not job.shared_bytes())
    job.call()
    assert job.counts() == (2, 2)


@pytest.mark.parametrize("ending", ["exit", "kill the program", "kill ozaki run"])
def test_nothing_outlives_the_program(job, ending):
    before = set(Path("/dev/shm").iterdir())
    job.call()
    ours = [job.program, *children(job.program), job.helper(), *children(job.process.pid)]
    if ending == "exit":
        job.counts()
        assert not any(map(stat, ours))
    else:
        job.start_call()
        os.kill(job.program if ending == "kill the program" else job.process.pid, signal.SIGKILL)
        wait_for(lambda: not any(map(stat, ours)))
    assert not list(job.temporary.iterdir())
    assert not [path for path in set(Path("/dev/shm").iterdir()) - before if "ozaki" in path.name]


def test_the_helper_holds_nothing_of_the_programs_and_has_no_address(job):
    job.call()
    helper = job.helper()
    targets = sorted(os.readlink(path) for path in Path(f"/proc/{helper}/fd").iterdir())
    (socket,) = (each for each in targets if each.startswith("socket:"))
    assert {*targets} - {socket} == {"/dev/null", "/memfd:ozaki-operands (deleted)"}
    assert os.readlink(f"/proc/{helper}/cwd") == "/" and os.getsid(helper) != os.getsid(job.program)
    (line,) = (
        each for each in Path("/proc/net/unix").read_text().splitlines() if socket[8:-1] in each.split()
    )
    assert len(line.split()) == 7  # An eighth field would be its name.
    if not os.getuid():
        paths = (str(path) for path in Path(f"/proc/{helper}/fd").iterdir())
        as_nobody = subprocess.run(["cat", *paths], user=65534, capture_output=True, text=True, timeout=9)
        assert not as_nobody.stdout and as_nobody.stderr.count("Permission denied") == len(targets)
