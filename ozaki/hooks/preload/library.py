"""Compiles the preloaded library on first use, and gives the variables that make a program load it."""

import hashlib
import importlib.util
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

from ozaki.cuda.claims import claimed
from ozaki.hooks.preload import generator

SOURCES = Path(__file__).parent / "c"
STARTUP = Path(__file__).parents[1] / "startup"
FLAGS = (
    *("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-ftls-model=initial-exec"),
    "-Werror=implicit-function-declaration",  # An older C library must fail now, and not in mid-run.
    "-fno-stack-protector",  # The canary belongs to a thread, and keeper.c has code that runs on none.
)
GENERATED_FILES = 8  # The entry points are shared among so many files, which are compiled at once.
PATIENCE_SECONDS = 20  # A process waits so long for another that is compiling, and then compiles too.
_DIGEST_SIZE = hashlib.sha256().digest_size
_OUR_LIBRARY = re.compile(r"libozaki-\w+\.so$")


class Unavailable(Exception):
    """The library cannot be built or loaded. The message says why, and how to mend that."""


def built(folder: Path) -> Path:
    """Returns the path of the library in this folder, after compiling it if it is missing or damaged.

    Of the ranks of a job that want it at once, one compiles it.
    """
    if sys.platform != "linux":
        raise Unavailable("that needs Linux")
    folder = folder.absolute()
    if re.search("[:;$]", str(folder)):
        raise Unavailable(f"the loader cannot take the path {str(folder)!r}; set OZAKI_CACHE_DIR to another")
    sources = [
        path.read_bytes() for path in (*sorted(SOURCES.glob("*.[ch]")), *sorted(SOURCES.parent.glob("*.py")))
    ]
    key = repr((sources, FLAGS, platform.machine(), platform.libc_ver()))
    path = folder / f"libozaki-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not _is_whole(path):
        with claimed(path.with_suffix(".claim"), PATIENCE_SECONDS):
            if not _is_whole(path):
                _replace(path)
    return path


def _replace(path: Path) -> None:
    """Compiles the library, and stores it under this path with its digest at the end."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        fresh = Path(scratch, path.name)
        compile_to(fresh)
        binary = fresh.read_bytes()
        fresh.write_bytes(binary + hashlib.sha256(binary).digest())
        fresh.replace(path)  # This is atomic, since other ranks of a job may be loading the library.


def _is_whole(path: Path) -> bool:
    """Returns whether the file exists and ends with the digest of the rest, as `_replace` wrote it."""
    stored = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(stored[:-_DIGEST_SIZE]).digest() == stored[-_DIGEST_SIZE:]


def compile_to(path: Path) -> None:
    """Compiles the library, with the generated sources and the objects in the same folder."""
    folder = path.parent
    (folder / "table.h").write_text(generator.header())
    entry_points = [folder / f"entry_points_{number}.c" for number in range(GENERATED_FILES)]
    for file, text in zip(entry_points, generator.sources(GENERATED_FILES), strict=True):
        file.write_text(text)

    def compile_object(source: Path) -> str:
        # The scans in operands.c need vectorizing, which would take long on the hundreds of entry points.
        optimization = "-O1" if source in entry_points else "-O3"
        includes = "-iquote", str(SOURCES), "-iquote", str(folder)
        target = str(folder / f"{source.stem}.o")
        _run_compiler(*FLAGS, *includes, optimization, str(source), "-c", "-o", target)
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_object, [*entry_points, *sorted(SOURCES.glob("*.c"))]))
    # Only a glibc before 2.34 needs -pthread and -ldl. Later ones have both in libc.
    _run_compiler("-shared", "-Wl,-z,now", *objects, "-pthread", "-ldl", "-o", str(path))


def _run_compiler(*arguments: str) -> None:
    """Runs the C compiler, and raises `Unavailable` if there is none or it fails."""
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
    """Returns this Python's shared library, if it has one. A program with no Python needs it on a GPU."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")
    candidates = [Path(folder, name) for folder in folders if folder]
    return next((path for path in candidates if path.exists()), None)


def _lapack_libraries() -> list[str]:
    """Returns the libraries in which c/last_resort.c looks for a routine that the program lacks.

    The wheels of SciPy and NumPy bring their own. Other builds use the environment's, or the system's.
    """
    specs = (importlib.util.find_spec(package) for package in ("scipy", "numpy"))
    folders = [Path(spec.origin).parent.with_suffix(".libs") for spec in specs if spec and spec.origin]
    paths = [path for folder in folders for path in sorted(folder.glob("*openblas*.so*"))]
    paths += Path(sys.prefix, "lib").glob("liblapack.so.3")
    return [*map(str, paths), "liblapack.so.3"]


def python_variables() -> dict[str, str]:
    """Returns the environment variables by which the preloaded library finds this Python and its packages."""
    home = str(Path(__file__).parents[3])
    # Without `safe_path`, the first entry is only the folder of the script, or the current folder.
    search_path = sys.path if sys.flags.safe_path else sys.path[1:]
    folders = [os.path.abspath(folder) for folder in search_path]
    return {
        "OZAKI_PYTHON": sys.executable,
        "OZAKI_LIBPYTHON": str(libpython() or ""),
        "OZAKI_LAPACK": os.pathsep.join(_lapack_libraries()),
        "OZAKI_PYTHON_PATH": os.pathsep.join(dict.fromkeys([*folders, home])),
    }


def loader_variables(library: Path) -> dict[str, str]:
    """Returns what must go in front of each environment variable to load the library and the hook."""
    # AddressSanitizer stops a program in which another library comes before its own.
    variables = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    variables["PYTHONPATH"] = str(STARTUP)
    if re.search(r"\s", str(library)):  # LD_PRELOAD cannot hold a path with white space.
        variables |= {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return variables


def prepended(variables: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables, each with its value in front of what it holds in the environment.

    The library of an outer `ozaki run` is dropped from LD_PRELOAD, so that only this one is loaded.
    """
    kept = {name: environment.get(name, "") for name in variables}
    if "LD_PRELOAD" in kept:
        preloaded = re.split("[ :]", kept["LD_PRELOAD"])
        kept["LD_PRELOAD"] = ":".join(path for path in preloaded if not _OUR_LIBRARY.search(path))
    return {name: f"{value}:{kept[name]}" if kept[name] else value for name, value in variables.items()}
