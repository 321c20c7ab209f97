"""Compiles the library on first use, and gives the variables that make a program load it."""

import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ozaki.hooks.preload import generator

SOURCES = Path(__file__).parent / "c"
STARTUP = Path(__file__).parents[1] / "startup"
FLAGS = (
    *("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-ftls-model=initial-exec"),
    "-Werror=implicit-function-declaration",  # An older C library must fail now, and not in mid-run.
    "-fno-stack-protector",  # The canary is a thread's, and keeper.c runs on none.
)
_DIGEST_SIZE = hashlib.sha256().digest_size
_OURS = re.compile(r"libozaki-\w+\.so$")


class Unavailable(Exception):
    """Says why, and how to mend that."""


def built(folder: Path) -> Path:
    """The library in this folder. It is compiled unless it is there, and whole."""
    if sys.platform != "linux":
        raise Unavailable("that needs Linux")
    if re.search("[:;$]", str(folder := folder.absolute())):
        raise Unavailable(f"the loader cannot take the path {str(folder)!r}; set OZAKI_CACHE_DIR to another")
    sources = [
        path.read_bytes() for path in (*sorted(SOURCES.glob("*.[ch]")), *sorted(SOURCES.parent.glob("*.py")))
    ]
    key = repr((sources, FLAGS, platform.machine(), platform.libc_ver()))
    path = folder / f"libozaki-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    stored = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(stored[:-_DIGEST_SIZE]).digest() != stored[-_DIGEST_SIZE:]:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            compile_to(fresh := Path(scratch, path.name))
            fresh.write_bytes((binary := fresh.read_bytes()) + hashlib.sha256(binary).digest())
            fresh.replace(path)  # at a stroke, since other ranks of a job may be loading it
    return path


def compile_to(path: Path) -> None:
    """Compiles the library, with the generated sources and the objects in the same folder."""
    (path.parent / "table.h").write_text(generator.header())
    (entry_points := path.parent / "entry_points.c").write_text(generator.source())
    start = *FLAGS, "-iquote", str(SOURCES), "-iquote", str(path.parent)
    # The copies' scans need vectorizing, which would take long on the hundreds of entry points.
    parts = {"entry_points.o": ("-O1", str(entry_points))}
    parts |= {f"{source.stem}.o": ("-O3", str(source)) for source in sorted(SOURCES.glob("*.c"))}
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda name: _compile(*start, *parts[name], "-c", "-o", str(path.parent / name)), parts)
        )
    # The two libraries are part of libc from glibc 2.34.
    objects = (str(path.parent / name) for name in parts)
    _compile("-shared", "-Wl,-z,now", *objects, "-pthread", "-ldl", "-o", str(path))


def _compile(*arguments: str) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    try:
        done = subprocess.run([*compiler, *arguments], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        cause = f"there is no C compiler ({compiler[0]}: {error.strerror})"
        raise Unavailable(f"{cause}; install gcc or clang, or name one in CC") from None
    if done.returncode:
        log = done.stderr.decode(errors="replace").strip()[:2000]
        raise Unavailable(f"the C compiler {compiler[0]} failed; name a working one in CC\n{log}".strip())


def libpython() -> Path | None:
    """This Python as a shared library, which a program with no Python needs for calls on a GPU."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")
    return next((path for folder in folders if folder and (path := Path(folder, name)).exists()), None)


def python_variables() -> dict[str, str]:
    """How a program finds this Python and this ozaki."""
    home = str(Path(__file__).parents[3])
    folders = [os.path.abspath(folder) for folder in sys.path[not sys.flags.safe_path :]]
    return {
        "OZAKI_PYTHON": sys.executable,
        "OZAKI_LIBPYTHON": str(libpython() or ""),
        "OZAKI_PYTHON_PATH": os.pathsep.join(dict.fromkeys([*folders, home])),
    }


def loader_variables(library: Path) -> dict[str, str]:
    """Each goes in front of what the variable holds already."""
    # AddressSanitizer stops a program in which another library comes before its own.
    variables = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    variables["PYTHONPATH"] = str(STARTUP)
    if re.search(r"\s", str(library)):  # which LD_PRELOAD cannot hold
        variables |= {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return variables


def in_front(variables: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """An outer `ozaki run`'s library gives way to this one."""
    kept = {name: environment.get(name, "") for name in variables}
    if "LD_PRELOAD" in kept:
        kept["LD_PRELOAD"] = ":".join(x for x in re.split("[ :]", kept["LD_PRELOAD"]) if not _OURS.search(x))
    return {name: f"{value}:{kept[name]}" if kept[name] else value for name, value in variables.items()}
