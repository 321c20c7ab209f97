import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ozaki

PROGRAMS = Path(__file__).parent / "programs"
EXACT = "--accuracy", "exact", "--device", "cpu"


class Runner:
    """Builds and runs programs in an empty folder, with this ozaki importable."""

    def __init__(self, folder):
        self.folder = folder
        paths = [str(Path(ozaki.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        self.flags = []

    def start(self, *command, **variables):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = self.environment | variables
        return subprocess.Popen(command, cwd=self.folder, env=environment, encoding="utf-8", **streams)

    def plain(self, *command, stdin="", **variables):
        with self.start(*command, **variables) as process:
            try:
                process.output, process.errors = process.communicate(stdin, timeout=120)
            finally:
                process.kill()
        return process

    def run(self, *arguments, status=0, **variables):
        done = self.plain(
            sys.executable, "-m", "ozaki", "run", "--summary", "summary.json", *arguments, **variables
        )
        assert done.returncode == status, done.output + done.errors
        done.warnings = [line for line in done.errors.splitlines() if line.startswith("ozaki: warning")]
        done.summary = self.summary()
        done.counts = {name: (x["calls"], x["emulated"]) for name, x in done.summary["routines"].items()}
        return done

    def run_alike(self, *command, options=EXACT, **variables):
        """Runs a program alone and under `ozaki run`, where it must print and end in the same way."""
        alone = self.plain(*command, **variables)
        assert alone.output, alone.errors
        done = self.run(*options, *command, status=alone.returncode, **variables)
        assert done.output == alone.output
        return done

    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def script(self, source):
        (self.folder / "script.py").write_text(textwrap.dedent(source))
        return "script.py"

    def build(self, name, source, *flags, compiler="cc"):
        shared = ["-shared", "-fPIC"] * name.endswith(".so")
        command = (
            compiler,
            PROGRAMS / source,
            "-o",
            name,
            *shared,
            *self.flags,
            *flags,
            "-L.",
            "-Wl,-rpath,$ORIGIN",
        )
        done = self.plain(*command)
        assert done.returncode == 0, done.errors
        return f"./{name}"


@pytest.fixture
def runner(tmp_path):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    return Runner(tmp_path)


def sanitize(runner, tmp_path_factory, sanitizers):
    """Its library and its programs get the sanitizers, and compile only if there is no warning."""
    runner.flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    shared = (
        tmp_path_factory.getbasetemp().parent
        if "PYTEST_XDIST_WORKER" in os.environ
        else tmp_path_factory.getbasetemp()
    )
    runner.environment |= {
        "CC": f"cc -Wall -Wextra -Wshadow -Werror {' '.join(runner.flags)}",
        "OZAKI_CACHE_DIR": str(shared / f"sanitized-{sanitizers}"),
    }
    return runner


@pytest.fixture
def sanitized(runner, tmp_path_factory):
    return sanitize(runner, tmp_path_factory, "address,undefined")


@pytest.fixture
def thread_sanitized(runner, tmp_path_factory):
    return sanitize(runner, tmp_path_factory, "thread")


@pytest.fixture
def system_library(runner):
    def find(name):
        if "/" not in runner.plain("cc", f"-print-file-name=lib{name}.so").output:
            pytest.skip(f"needs lib{name}")
        return f"-l{name}"

    return find
