"""`ozaki run` and `ozaki env`: a program with its products sent to ozaki."""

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

from ozaki.cli import child, summary
from ozaki.cli.tally import Tally
from ozaki.core.settings import Settings
from ozaki.cuda.compiler import cache_directory
from ozaki.hooks.preload import ledger, library
from ozaki.hooks.preload.ledger import Account

_ELF, _INTERPRETER_SEGMENT = "\x7fELF", 3
_UNCAUGHT = "the program's calls cannot be caught"


def run(
    argv: list[str], variables: dict[str, str], settings: Settings, dry: bool, summary_path: str | None
) -> int:
    """`argv` starts with a script, a program, or "-m"; and `variables` hold the options."""
    try:
        command = _command(argv)
        summary_file = None if summary_path is None else summary.start(summary_path)
    except OSError as error:
        return _say(f"cannot open {error.filename!r}: {error.strerror}", 2)

    with contextlib.ExitStack() as stack:
        try:
            preloaded = _library(stack)
            counts, variables[ledger.VARIABLE] = ledger.create()
            variables |= library.python_variables() | {"OZAKI_DRY_RUN": "1" * dry}
            variables |= library.in_front(library.loader_variables(preloaded), os.environ)
        except (library.Unavailable, OSError) as cause:
            counts = None
            _say(f"{_UNCAUGHT}: {cause}")
        began = time.monotonic()
        try:
            status = child.run(command, {**os.environ, **variables})
        except OSError as error:
            return _say(f"cannot run {argv[0]!r}: {error.strerror}", 2)
        try:
            tally = Tally(
                Account([], 0, 0) if counts is None else ledger.read(counts), time.monotonic() - began
            )
            if counts is not None:
                _say(tally.forecast(settings) if dry else str(tally), before="\n")
            if summary_file:
                summary.finish(summary_file, tally)
        except OSError as error:  # which must not take the place of the program's status
            _say(f"the run's counts are lost: {error}")
    return child.end_like(status)


def env(variables: dict[str, str]) -> int:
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


def _library(stack: contextlib.ExitStack) -> Path:
    """Returns the library from the cache, or if that cannot be written, from a folder for this run."""
    try:
        return library.built(cache_directory())
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory
        return library.built(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ozaki-"))))


def _command(argv: list[str]) -> list[str]:
    """A file is a Python script, unless it is machine code or names another interpreter."""
    python = [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]
    path = Path(argv[0])
    is_pipe = path.exists() and not (path.is_file() or path.is_dir())  # which can be read only once
    if argv[0] == "-m" or is_pipe or (path / "__main__.py").exists():
        return python + argv
    found = None if path.is_file() else shutil.which(argv[0])
    with open(found or path, "rb") as file:
        first_line = os.fsdecode(file.readline(256))
        if first_line.startswith(_ELF) and _is_static(file):
            _say(f"{path} is linked statically, so its calls cannot be caught; link it to shared libraries")
    # A command that pip installed names the Python of its own environment.
    is_other = "python" not in first_line or first_line[2:].startswith(f"{path.resolve().parent}/python")
    is_program = first_line.startswith(_ELF) or (first_line.startswith("#!") and is_other)
    if found or (is_program and path.suffix != ".py"):
        return [argv[0] if found or os.sep in argv[0] else os.path.join(os.curdir, argv[0]), *argv[1:]]
    return python + argv


def _is_static(file: BinaryIO) -> bool:
    """Whether a 64-bit ELF file names no dynamic loader."""
    with contextlib.suppress(struct.error, OSError, OverflowError):
        start, size, count = struct.unpack_from("32xQ14xHH", os.pread(file.fileno(), 64, 0))
        kinds = (
            struct.unpack("I", os.pread(file.fileno(), 4, start + size * each))[0] for each in range(count)
        )
        return _INTERPRETER_SEGMENT not in kinds
    return False


def _say(text: str, status: int = 0, before: str = "") -> int:
    with contextlib.suppress(OSError):  # a closed standard error must not change the exit status
        os.write(2, f"{before}ozaki: {text}\n".encode(errors="backslashreplace"))
    return status
