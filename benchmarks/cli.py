"""The command line of the benchmarks."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks import tables
from benchmarks.case import Settings
from benchmarks.run import run, select
from benchmarks.suites import SUITES
from validation import cublas_folder, cusolver
from validation.device import NoGpuError
from validation.output import MALFORMED, Row


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times ozaki against native cuBLAS, checks each result, and prints Markdown tables.\n"
        "The exit status is 1 if a result is wrong or a case fails, whatever the speed.",
        epilog="suites:\n" + "\n".join(f"  {name:16}{suite.about}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, usual = parser.add_argument, Settings()
    add("suites", nargs="*", metavar="suite", help="listed below (default: shapes)")
    add("--only", action="append", default=[], metavar="SUBSTRING", help="cases so named; may be repeated")
    add("--seconds", type=float, default=usual.seconds, help="length of a timing (default: %(default)s)")
    add("--shrink", type=int, default=usual.shrink, metavar="N", help="divide every size by N")
    add(
        "--seed",
        type=int,
        default=usual.seed,
        help="picks the dispatch suite's shapes and the real suite's data",
    )
    cublas_folder.add_option(parser)
    cusolver.add_option(parser)
    add("--json", type=Path, metavar="FILE", help="save the results here, row by row")
    add("--load", type=Path, nargs="+", metavar="FILE", help="print saved results instead; needs no GPU")
    add("--plot", type=Path, metavar="IMAGE", help="with --load: draw the shapes and peers suites")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        rows = _show_saved(arguments) if arguments.load else _measure(arguments)
    except NoGpuError as error:
        parser.exit(2, f"The benchmarks need a CUDA GPU: {error}.\n")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return int(any("failure" in row for row in rows))


def _measure(arguments: argparse.Namespace) -> list[Row]:
    if arguments.plot:
        raise ValueError("--plot draws saved results: run with --json FILE, then use --load FILE")
    if not (arguments.seconds > 0 and arguments.shrink > 0 and arguments.seed >= 0):
        raise ValueError("--seconds and --shrink must be positive, and --seed not negative")
    settings = Settings(arguments.seconds, arguments.shrink, arguments.seed)
    chosen = {}
    for suite in arguments.suites or ["shapes"]:
        if suite not in SUITES:
            raise ValueError(f"no suite is called {suite!r}; choose from {', '.join(SUITES)}")
        if cases := select(SUITES[suite].cases(settings), arguments.only):
            chosen[suite] = cases
    if not chosen:
        raise ValueError(f"no case has {' or '.join(map(repr, arguments.only))} in its name")
    return run(chosen, settings, arguments.json)


def _show_saved(arguments: argparse.Namespace) -> list[Row]:
    runs, texts = zip(*map(_load, arguments.load), strict=True)
    if arguments.plot:
        from benchmarks.plot import draw  # only the plot needs matplotlib

        try:
            draw(runs, arguments.plot)
        except (ArithmeticError, KeyError, TypeError):
            names = " or ".join(map(str, arguments.load))
            raise ValueError(f"{names} lacks a time that the plot needs") from None
    print(*texts, sep="", end="")
    return [row for results in runs for row in results["rows"]]


def _load(path: Path) -> tuple[Row, str]:
    """Saved results, and their tables."""
    try:
        results = json.loads(path.read_bytes())
        return results, tables.whole(results)
    except MALFORMED:
        raise ValueError(f"{path} was not written by --json") from None
