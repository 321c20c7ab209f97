"""`ozaki run`: a script under the patch, and a table of its products when it ends."""

import atexit
import builtins
import os
import sys
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import ozaki
from ozaki.cli.stopwatch import Stopwatch
from ozaki.cli.tally import Tally
from ozaki.core.settings import Options, process_wide
from ozaki.hooks.redirection import redirected
from ozaki.hooks.routes import PRODUCTS


def run(script_argv: list[str], options: Options) -> int:
    """Turn this process into `python script [args]`, patched until it exits."""
    path = Path(script_argv[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        print(f"ozaki: cannot open {script_argv[0]!r}: {error.strerror}", file=sys.stderr)
        return 2

    # The script's threads and exit handlers outlive its last line, so the patch and the table wait for
    # them: exit handlers run after the threads have ended, the first registered last.
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    tally = Tally()
    stopwatch = Stopwatch(tally.add)
    until_exit.callback(_print_table, stopwatch, tally, os.getpid())
    until_exit.enter_context(process_wide(options))
    until_exit.enter_context(redirected())
    for name in [*PRODUCTS, "grouped_matmul"]:
        PRODUCTS[name] = timed = stopwatch.timed(getattr(ozaki, name))
        timed.__module__ = "ozaki"  # where pickle must look for it
        setattr(ozaki, name, timed)

    sys.argv = script_argv
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    return _execute_as_main(source, str(path))


def _execute_as_main(source: bytes, path: str) -> int:
    # Unlike runpy's, this __main__ stays in place after the last line, for pickle and multiprocessing.
    module = sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, under which spawned children know the script
        sys.modules["__mp_main__"] = module
    vars(module).update(
        __file__=path, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        script_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(script_frames), script_frames)
        return 1
    return 0


def _print_table(stopwatch: Stopwatch, tally: Tally, process: int) -> None:
    if os.getpid() == process:  # not in a forked child
        stopwatch.finish()
        for stream in sys.stdout, sys.stderr:
            with suppress(AttributeError, ValueError):  # the script may have replaced or closed it
                stream.flush()  # so that the table comes last
        with open(2, "w", encoding="utf-8", closefd=False) as errors:  # sys.stderr is the script's to set
            print(f"\n{tally}", file=errors)
