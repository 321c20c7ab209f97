import os
import subprocess
import sys
from pathlib import Path

import pytest

import ozaki


@pytest.fixture
def python(tmp_path):
    """Runs a fresh interpreter in an empty folder, with this ozaki importable."""

    def run(*arguments, **variables):
        folders = [str(Path(ozaki.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), **variables}
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            encoding="utf-8",
            timeout=300,
        )

    return run
