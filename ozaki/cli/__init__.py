"""Parses the `ozaki` command line, and starts the subcommand that it names."""

import argparse
import os
import sys
from collections.abc import Sequence

import ozaki
from ozaki.cli import run
from ozaki.cli.calibrate import calibrate
from ozaki.cli.check import check
from ozaki.cli.compile import compile_ahead
from ozaki.core.settings import Settings, parsed, resolve


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `ozaki` command, and returns its exit status."""
    parser = _parser()
    own_arguments, program = _split_off_program(list(sys.argv[1:] if argv is None else argv))
    arguments = vars(parser.parse_args(own_arguments))
    command = arguments["command"]
    options = {name: arguments[name] for name in Settings._fields if arguments.get(name) is not None}
    if command == "calibrate":  # This is how a user replaces a bad profile, so one must not stop it.
        os.environ.pop("OZAKI_PROFILE", None)
    try:
        settings = resolve(options)
    except ValueError as error:
        parser.exit(2, f"ozaki: {error}\n")
    if command in ("check", "calibrate", "compile"):
        sys.__stdout__.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        if command == "calibrate":
            return calibrate(settings.device, arguments["file"])
        if command == "compile":
            return compile_ahead(settings, is_for_named_card="profile" in options)
        with ozaki.options(**options):
            return check(settings.device, arguments["size"])

    variables = {f"OZAKI_{name.upper()}": str(value) for name, value in options.items()}
    profile = variables.get("OZAKI_PROFILE", os.environ.get("OZAKI_PROFILE", ""))
    if os.path.isfile(profile):
        variables["OZAKI_PROFILE"] = os.path.abspath(profile)  # The program may change its folder.
    if command == "env":
        return run.env(variables)
    if program in ([], ["-m"]):
        parser.exit(2, "ozaki: run needs a script, a module or a program, as in `ozaki run script.py`\n")
    return run.run(program, variables, settings, arguments["dry_run"], arguments["summary"])


def _split_off_program(argv: list[str]) -> tuple[list[str], list[str]]:
    """Returns ozaki's own arguments, and apart from them the program of `ozaki run` with its arguments.

    argparse would read the program's options as abbreviations of ours.
    """
    if argv[:1] != ["run"]:
        return argv, []
    end = 1
    while end < len(argv) and argv[end].startswith("-") and argv[end] not in ("-m", "--"):
        is_switch = len(argv[end]) > 3 and "--dry-run".startswith(argv[end])
        end += 1 if is_switch or "=" in argv[end] else 2
    own_arguments, program = argv[:end], argv[end:]
    if program[:1] == ["--"]:
        del program[0]
    return own_arguments, program


def _parser() -> argparse.ArgumentParser:
    """Returns the parser for every subcommand and its options."""
    parser = argparse.ArgumentParser(prog="ozaki", description=ozaki.__doc__)
    parser.add_argument("--version", action="version", version=f"ozaki {ozaki.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, about: str, usage: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about, usage=usage)

    checking = add_command(
        "check", "Test this installation: a real and a complex product, emulated and native."
    )
    checking.add_argument("--size", type=_parse_size, help="m = n = k (default: to suit the device)")

    compiling = add_command(
        "compile", "Compile the kernels that most programs need, so that no first call waits for them."
    )
    compiling.add_argument("--profile", metavar="CARD", help="compile for this card, which need not be here")

    running = add_command(
        "run",
        "Run a program with its matrix products sent to ozaki, then list them.",
        usage="%(prog)s [options] (script.py | -m module | program) [args ...]",
    )
    running.add_argument("--dry-run", action="store_true", help="change nothing, and estimate the saving")
    running.add_argument("--summary", metavar="FILE", help="write each routine's counts there, as JSON")
    exporting = add_command(
        "env", "Print the lines for a job script that send its programs' products to ozaki."
    )

    calibrating = add_command(
        "calibrate", "Measure this GPU's rates, and write a profile for the option `profile`."
    )
    calibrating.add_argument(
        "file", nargs="?", metavar="FILE", help="where to write it (default: standard output)"
    )

    for command in running, exporting:
        command.add_argument("--accuracy", type=parsed, help="entrywise (default), normwise, exact, or bits")
        command.add_argument("--method", help="auto (default), ozaki2, ozaki1 or native")
        command.add_argument("--fallback", help="native (default), warn or raise")
    for command in checking, running, exporting:
        command.add_argument("--profile", help="plan for this card, or by this file from `ozaki calibrate`")
    for command in checking, compiling, running, exporting, calibrating:
        command.add_argument("--device", help="auto (default), cpu, cuda or cuda:N")
    return parser


def _parse_size(text: str) -> int:
    """Returns the value of `ozaki check --size`."""
    if not text.isdecimal() or int(text) < 16:
        raise argparse.ArgumentTypeError(f"must be a whole number from 16 up, not {text!r}")
    return int(text)
