"""Writes the file of `ozaki run --summary`. The ranks of `mpirun ozaki run` each add their counts to it."""

import contextlib
import json
import os
from collections import Counter
from typing import NotRequired, TextIO, TypedDict

from ozaki.cli.tally import Tally

VERSION = 1


class _Summary(TypedDict):
    """Describes the JSON object in the file."""

    version: int
    processes: int
    seconds: float
    saved_seconds: NotRequired[float]  # Release 0.2.0 wrote neither this nor the next.
    compile_seconds: NotRequired[float]
    forecast: NotRequired[dict[str, float]]
    routines: dict[str, Counter[str]]


def start(path: str) -> TextIO:
    """Opens the summary file before the run, and empties it unless it is a stream such as /dev/stdout."""
    is_stream = os.path.exists(path) and (path.startswith("/dev/std") or not os.path.isfile(path))
    return open(path, "a" if is_stream else "w+", encoding="utf-8")


def finish(file: TextIO, tally: Tally) -> None:
    """Adds this run's counts to any that other ranks have written to the file, and closes it."""
    with file:
        earlier = _Summary(version=VERSION, processes=0, seconds=0, routines={})
        if file.readable():
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                os.lockf(file.fileno(), os.F_LOCK, 0)
            with contextlib.suppress(ValueError):  # The first rank to end finds the file empty.
                earlier = json.load(file)
            file.seek(0)
            file.truncate()
        routines = {name: Counter(counts) for name, counts in earlier["routines"].items()}
        for name, counts in tally.by_routine().items():
            routines.setdefault(name, Counter()).update(counts)
        summary = _Summary(
            version=VERSION,
            processes=earlier["processes"] + tally.processes,
            seconds=max(earlier["seconds"], tally.wall_seconds),
            saved_seconds=earlier.get("saved_seconds", 0) + tally.saved_seconds,
            compile_seconds=earlier.get("compile_seconds", 0) + tally.compile_seconds,
            routines=routines,
        )
        if tally.forecast:
            before = earlier.get("forecast", {})
            saved = tally.forecast.saved.items()
            summary["forecast"] = {str(each): before.get(str(each), 0.0) + seconds for each, seconds in saved}
        file.write(json.dumps(summary, indent=1) + "\n")
