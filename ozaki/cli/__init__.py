"""The `ozaki` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import ozaki
from ozaki.cli.check import check
from ozaki.cli.run import run
from ozaki.core.settings import Settings, parsed, resolve


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = vars(parser.parse_args(argv))
    options: Any = {name: arguments[name] for name in Settings._fields if arguments.get(name) is not None}
    try:
        settings = resolve(options)
    except ValueError as error:
        parser.exit(2, f"ozaki: {error}\n")
    if arguments["command"] == "check":
        sys.__stdout__.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        return check(settings.device, arguments["size"])
    script_argv = arguments["script"][1:] if arguments["script"][:1] == ["--"] else arguments["script"]
    if not script_argv:
        parser.exit(2, "ozaki: run needs a script, as in `ozaki run script.py [args]`\n")
    return run(script_argv, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ozaki", description=ozaki.__doc__)
    parser.add_argument("--version", action="version", version=f"ozaki {ozaki.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Test this installation: a real and a complex product, emulated and native."
    checking = commands.add_parser("check", help=about, description=about)
    checking.add_argument("--size", type=_size, help="m = n = k (default: to suit the device)")

    about = "Run a Python script with its SciPy, PySCF and CuPy products sent to ozaki, then list them."
    running = commands.add_parser(
        "run", help=about, description=about, usage="%(prog)s [options] script.py [args ...]"
    )
    running.add_argument("--accuracy", type=parsed, help="entrywise (default), normwise, exact, or bits")
    running.add_argument("--method", help="auto (default), ozaki2, ozaki1 or native")
    running.add_argument("--fallback", help="native (default), warn or raise")
    running.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")

    for command in (checking, running):
        command.add_argument("--device", help="auto (default), cpu, cuda or cuda:N")
    return parser


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < 16:
        raise argparse.ArgumentTypeError(f"must be a whole number from 16 up, not {text!r}")
    return int(text)
