"""The options, output and exit status that the applications have in common."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ozaki
from apps.common import plot
from apps.common.comparison import Json, Setting, compared_settings
from apps.common.device import Device, select_device
from apps.common.errors import AppError

APPS_EXTRA = {"pyscf", "ase", "matplotlib", "webencodings"}


@dataclass(frozen=True)
class Outcome:
    result: Json
    summary: str  # the result in words
    failure: str | None = None  # the result is still shown, but the exit status is not zero


Calculation = Callable[[argparse.Namespace, Device, Sequence[Setting]], Outcome]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above zero, not {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a number above zero, not {text!r}")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("arithmetic and output")
    group.add_argument("--method", help="auto (the default), ozaki2, ozaki1 or native")
    group.add_argument(
        "--accuracy",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="entrywise (the default), normwise, exact, or a number of bits",
    )
    group.add_argument("--device", help="auto (the default: a GPU if there is one), cpu, cuda or cuda:N")
    group.add_argument("--compare", action="store_true", help="run native, the default, normwise and 32 bits")
    group.add_argument("--json", action="store_true", help="print the result as one JSON object")
    group.add_argument("--plot", type=Path, metavar="FILE", help="with --compare, draw the comparison")


def run(parser: argparse.ArgumentParser, calculate: Calculation, argv: Sequence[str] | None) -> int:
    """Parses the command line, calculates and prints. Returns the exit status."""
    arguments = parser.parse_args(argv)
    try:
        settings = _settings(arguments)
        if arguments.plot:
            plot.check_destination(arguments.plot)
        device = select_device(arguments.device or os.environ.get("OZAKI_DEVICE") or "auto")
        with ozaki.options(device=device.name):
            outcome = calculate(arguments, device, settings)
        result = {"device": device.name, "hardware": device.hardware} | outcome.result
        print(json.dumps(result, indent=2) if arguments.json else outcome.summary, flush=True)
        if arguments.plot:
            plot.draw_comparison(result, arguments.plot)
        failure = outcome.failure
    except (AppError, OSError, ozaki.FallbackError) as error:
        failure = str(error)
    except MemoryError as error:
        failure = f"the calculation does not fit in memory: {error}"
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in APPS_EXTRA:
            raise
        failure = f"{package} is not installed: run pip install '.[apps]' in ozaki's folder"
    if failure:
        progress(f"error: {failure}")
    return 1 if failure else 0


def _settings(arguments: argparse.Namespace) -> list[Setting]:
    if arguments.compare:
        if arguments.accuracy is not None or arguments.method == "native":
            raise AppError("--compare runs native and three accuracies: drop --accuracy and --method native")
        settings = compared_settings(arguments.method or "auto")
    elif arguments.plot:
        raise AppError("--plot draws a comparison: add --compare")
    else:
        # What is not given is left to ozaki, which then reads OZAKI_METHOD and OZAKI_ACCURACY.
        given = {"method": arguments.method, "accuracy": arguments.accuracy}
        settings = [Setting("", {name: value for name, value in given.items() if value is not None})]
    for setting in settings:
        _check_options(setting)
    return settings


def _check_options(setting: Setting) -> None:
    """Has ozaki refuse bad options now, and not after the set-up."""
    one = np.ones((1, 1))
    try:
        with ozaki.options(device="cpu", **setting.options):
            ozaki.explain(one, one)
    except ValueError as error:
        raise AppError(str(error)) from error
