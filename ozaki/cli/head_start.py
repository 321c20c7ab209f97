"""Compiles the usual kernels beside the program of `ozaki run`, while that is still starting.

A process of its own does it, since that can be ended at once when the program ends. It runs at the lowest
priority, on half of the cores, and makes no CUDA context. The program shares nothing with it but the cache.
"""

import contextlib
import hashlib
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import ozaki
from ozaki.cli.compile import affordable_threads, present_card
from ozaki.cli.usual_kernels import usual_variants
from ozaki.core.settings import Settings, resolve
from ozaki.cuda import binaries, compiler
from ozaki.cuda.claims import claimed
from ozaki.hooks.preload import library

_DRIVER_FILES = "/dev/nvidiactl", "/dev/dxg"  # The second is that of Windows's subsystem for Linux.
_LOWEST_PRIORITY = 19
_REAPING_SECONDS = 0.05


@contextlib.contextmanager
def compiling(settings: Settings, environment: Mapping[str, str]) -> Iterator[None]:
    """Has the usual kernels compiled during a block, unless that is done, in hand elsewhere or of no use.

    `environment` holds the options as OZAKI_* variables.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):  # Without a cache, there is nothing to fill.
            if _may_need_kernels(settings):
                marker = _marker(settings)
                # Of the ranks on one node, only the one that gets the claim starts a process.
                if stack.enter_context(claimed(marker, patience=0)) and not marker.read_bytes():
                    stack.enter_context(_compiler_process(marker, environment))
        yield


def _may_need_kernels(settings: Settings) -> bool:
    """Returns whether a GPU may emulate and there are cores to spare, without loading anything of CUDA's."""
    return (
        settings.device != "cpu"
        and settings.method != "native"
        and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        and any(map(os.path.exists, _DRIVER_FILES))
        and importlib.util.find_spec("cupy") is not None
        and binaries.usable_cores() > 1
    )


def _marker(settings: Settings) -> Path:
    """Returns the file that is empty until the kernels for this machine and these options are compiled.

    If it is out of date, as after a change of card or of NVRTC, kernels are only compiled later.
    """
    installation = ozaki.__version__, compiler.sources_digest(), sys.executable, os.uname().nodename
    options = settings.accuracy, settings.method, settings.device, settings.profile
    key = hashlib.sha256(repr((installation, options)).encode()).hexdigest()
    return compiler.cache_directory() / f"usual-{key[:32]}.txt"


@contextlib.contextmanager
def _compiler_process(marker: Path, environment: Mapping[str, str]) -> Iterator[None]:
    """Runs `main` in a new process, which ends with the block at the latest."""
    own_variables = {
        "PYTHONPATH": library.python_variables()["OZAKI_PYTHON_PATH"],
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # A group of its own spares it the program's signals. In a new session, Linux would ignore its priority.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as it; it.main()", marker],
        env={**environment, **own_variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY)
            # If memory runs out, the kernel should end this process and not the program.
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        yield
    finally:
        process.kill()
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_REAPING_SECONDS)


def main() -> None:
    """Compiles the usual kernels for this machine's GPU, and then fills in the marker that is named first."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    settings = resolve({})
    card = present_card(settings)
    usual, architecture = usual_variants(card, settings), card.architecture
    threads = affordable_threads(binaries.usable_cores() // 2)
    outcomes = binaries.compile_together(usual, architecture, threads)
    if all(isinstance(outcomes[each], str) or compiler.stored(*each, architecture) for each in usual):
        Path(sys.argv[1]).write_text(f"{len(usual)} kernels for {card.name}\n", encoding="utf-8")


def _end_with_parent() -> None:
    """Ends this process once its standard input is closed, as it is even if `ozaki run` is killed."""
    os.read(0, 1)
    os._exit(0)
