"""Implements `ozaki run` and `ozaki env`, which send an unchanged program's products to ozaki."""

import contextlib
import os
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from ozaki.cli import child, head_start, summary
from ozaki.cli.forecast import Forecast
from ozaki.cli.tally import Tally
from ozaki.core.settings import Settings
from ozaki.cuda.compiler import cache_directory
from ozaki.hooks.preload import ledger, library
from ozaki.hooks.preload.ledger import Account

_ELF = "\x7fELF"
_INTERPRETER_SEGMENT = 3  # This is PT_INTERP, the type of the segment that names the dynamic loader.
_UNCAUGHT = "the program's calls cannot be caught"


def run(
    argv: list[str], variables: dict[str, str], settings: Settings, dry: bool, summary_path: str | None
) -> int:
    """Runs a program with the library preloaded, prints the closing table, and ends as the program did.

    `argv` starts with a script, a program or "-m". `variables` hold the options as OZAKI_* variables.
    """
    try:
        command = _command_for(argv)
        summary_file = None if summary_path is None else summary.start(summary_path)
    except OSError as error:
        return _say(f"cannot open {error.filename!r}: {error.strerror}", 2)

    with contextlib.ExitStack() as stack:
        if not dry:
            stack.enter_context(head_start.compiling(settings, {**os.environ, **variables}))
        try:
            preloaded = _built_library(stack)
            ledger_file, variables[ledger.VARIABLE] = ledger.create(with_samples=dry)
            variables |= library.python_variables() | {"OZAKI_DRY_RUN": "1" if dry else ""}
            variables |= library.prepended(library.loader_variables(preloaded), os.environ)
        except (library.Unavailable, OSError) as cause:
            ledger_file = None
            _say(f"{_UNCAUGHT}: {cause}")
        began = time.monotonic()
        try:
            status = child.run(command, {**os.environ, **variables})
        except OSError as error:
            return _say(f"cannot run {argv[0]!r}: {error.strerror}", 2)
        seconds = time.monotonic() - began
        try:
            account = Account([], processes=0, seconds=0) if ledger_file is None else ledger.read(ledger_file)
            tally = Tally(account, seconds, Forecast(account, settings, seconds) if dry else None)
            if ledger_file is not None:
                _say(str(tally), before="\n")
            if summary_file:
                summary.finish(summary_file, tally)
        except Exception as error:  # This must not take the place of the program's exit status.
            _say(f"the run's counts are lost: {error}")
    return child.end_like(status)


def env(variables: dict[str, str]) -> int:
    """Prints the `export` lines that preload the library and set `variables`. Returns the exit status."""
    try:
        loader = library.loader_variables(library.built(cache_directory()))
    except (library.Unavailable, OSError, RuntimeError) as cause:
        return _say(f"{_UNCAUGHT}: {cause}", 1)
    if not library.libpython():
        _say("with no shared libpython, only Python programs will gain on GPU arrays; install libpython3")
    variables |= library.python_variables()
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [f'export {name}={shlex.quote(value)}"${{{name}:+:${name}}}"' for name, value in loader.items()]
    sys.stdout.buffer.write(os.fsencode("\n".join(lines) + "\n"))
    return 0


def _built_library(stack: contextlib.ExitStack) -> Path:
    """Returns the library from the cache, or if that cannot be written, from a folder for this run."""
    try:
        return library.built(cache_directory())
    except (OSError, RuntimeError):  # The second means that there is no home directory.
        return library.built(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ozaki-"))))


def _command_for(argv: list[str]) -> list[str]:
    """Returns the command line that starts the program, with this Python in front if it is a script.

    A file is taken for a Python script, unless it is machine code or names another interpreter.
    """
    python = [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]
    path = Path(argv[0])
    is_pipe = path.exists() and not (path.is_file() or path.is_dir())  # A pipe can be read only once.
    if argv[0] == "-m" or is_pipe or (path / "__main__.py").exists():
        return python + argv
    found = None if path.is_file() else shutil.which(argv[0])
    with open(found or path, "rb") as file:
        first_line = os.fsdecode(file.readline(256))
        if first_line.startswith(_ELF) and _is_static(file):
            _say(f"{path} is linked statically, so its calls cannot be caught; link it to shared libraries")
    # A command that pip installed names the Python of its own environment.
    names_other_interpreter = first_line.startswith("#!") and (
        "python" not in first_line or first_line.startswith(f"#!{path.resolve().parent}/python")
    )
    is_program = first_line.startswith(_ELF) or names_other_interpreter
    if found or (is_program and path.suffix != ".py"):
        name, *arguments = argv
        return [name if found or os.sep in name else os.path.join(os.curdir, name), *arguments]
    return python + argv


def _is_static(file: BinaryIO) -> bool:
    """Returns whether a 64-bit ELF file is linked statically, which shows in its naming no dynamic loader."""
    with contextlib.suppress(struct.error, OSError, OverflowError):
        header = os.pread(file.fileno(), 64, 0)
        table_offset, entry_size, entry_count = struct.unpack_from("32xQ14xHH", header)
        for index in range(entry_count):
            entry = os.pread(file.fileno(), 4, table_offset + entry_size * index)
            (segment_type,) = struct.unpack("I", entry)
            if segment_type == _INTERPRETER_SEGMENT:
                return False
        return True
    return False


def _say(text: str, status: int = 0, before: str = "") -> int:
    """Writes a message to standard error, and returns `status` for the caller to exit with."""
    with contextlib.suppress(OSError):  # A closed standard error must not change the exit status.
        os.write(2, f"{before}ozaki: {text}\n".encode(errors="backslashreplace"))
    return status
