"""Programs that know nothing of ozaki, run alone and under `ozaki run`.

Each takes a size and the seconds of one timing. It prints a line for each case: its name, the seconds of one
call, and an entry of the result, apart by tabs.
"""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import columns
from benchmarks.case import Case, Settings, Suite
from validation.device import Device
from validation.output import Row

HERE = Path(__file__).parent
SIZE = 8192
TOLERANCE = 1e-9  # between the two runs' entries, which are of order 1 or more
GOALS: dict[str, dict[str, float | None]] = {
    "pytorch.py": {
        "PyTorch a @ b, real": 1.5,
        "PyTorch a @ b, complex": 3,
        "PyTorch nn.Linear, forward and backward": 1.45,
        "PyTorch bmm, four of half the size": 1.35,
        "PyTorch cholesky, complex, twice the size": 1.5,
        "PyTorch a @ b, 64": None,
        "PyTorch a @ b, 1024": None,
    },
    "jax_calls.py": dict.fromkeys(
        ("JAX a @ a, 64", "JAX a @ a, 1024", "JAX jitted gradient of a Cholesky, 256"), 0.95
    ),
    "zgemm.c": {"C cublasZgemm": 3},
    "numpy_calls.py": {"NumPy a @ b": 15, "NumPy solve": 30, "NumPy a @ b, 8": None},
}


def measure(program: str, name: str, settings: Settings, device: Device) -> Iterator[Row]:
    alone, ours, routines = both_runs(program, settings)
    (native_seconds, right), (seconds, entry) = alone[name], ours[name]
    yield {"native_seconds": native_seconds, "seconds": seconds, "routines": routines}
    if not abs(entry - right) <= TOLERANCE * max(abs(right), 1):
        yield {"failure": f"an entry is {entry!r}, but {right!r} without ozaki"}


@functools.cache
def both_runs(program: str, settings: Settings) -> tuple[Row, Row, Row]:
    with tempfile.TemporaryDirectory() as folder:
        python = [sys.executable] * program.endswith(".py")
        command = [str(HERE / program) if python else _compiled(program, folder)]
        command += str(settings.size(SIZE)), str(settings.seconds)
        summary = Path(folder, "summary.json")
        launcher = [sys.executable, "-m", "ozaki", "run", "--summary", str(summary)]
        alone, ours = _cases(python + command), _cases(launcher + command)
        return alone, ours, json.loads(summary.read_bytes())["routines"]


def _cases(command: list[str]) -> Row:
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, encoding="utf-8").stdout
    lines = (line.split("\t") for line in output.splitlines())
    return {name: (float(seconds), float(entry)) for name, seconds, entry in lines}


def _compiled(source: str, folder: str) -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    libraries = [load_nvidia_dynamic_lib(name).abs_path for name in ("cublas", "cudart")]
    search = [f"-Wl,-rpath,{Path(path).parent}" for path in libraries]
    subprocess.run(
        ["cc", "-O2", HERE / source, "-o", program := f"{folder}/program", *libraries, *search], check=True
    )
    return program


def cases(settings: Settings) -> list[Case]:
    return [
        Case(name, functools.partial(measure, program, name, settings), goal)
        for program, goals in GOALS.items()
        for name, goal in goals.items()
    ]


SUITE = Suite(
    f"unchanged programs under `ozaki run`, at size {SIZE}",
    cases,
    {
        "alone, ms": lambda row: f"{row['native_seconds'] * 1e3:.4g}",
        "with ozaki, ms": lambda row: f"{row['seconds'] * 1e3:.4g}",
        "speed-up": columns.SPEED["speed-up"],
        **columns.GOAL,
    },
)
