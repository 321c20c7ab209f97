"""Compiles the kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from enum import IntEnum
from pathlib import Path
from typing import TypeAlias, TypeVar

from ozaki.core.context import KernelError
from ozaki.cuda.claims import claimed

T = TypeVar("T")
Macros: TypeAlias = tuple[tuple[str, object], ...]  # Each pair is a name and a value for `#define`.

KERNELS = Path(__file__).parent / "kernels"
# Only unfused arithmetic gives the reference's bits, and residue.cuh needs subnormal numbers.
FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false")
# After waiting so long for someone else who is compiling a variant, a thread compiles it too.
PATIENCE_SECONDS = 3.0
_DIGEST_SIZE = hashlib.sha256().digest_size
# From this version on NVRTC keeps a cache of its own, for which it would start the driver.
_FIRST_WITH_OWN_CACHE = 12, 9
_CACHE_ERRORS = OSError, RuntimeError  # The latter means that there is no home directory.


def cubin(kernel: str, macros: Macros, architecture: str) -> bytes:
    """Returns the machine code of kernels/<kernel>.cu, from the cache on disk or else from the compiler.

    Of the threads and processes that want it at once, one compiles it. An unwritable cache costs only time.
    """
    if binary := stored(kernel, macros, architecture):
        return binary
    with contextlib.ExitStack() as claim:
        with contextlib.suppress(*_CACHE_ERRORS):
            claim.enter_context(claimed(_entry(kernel, macros, architecture), PATIENCE_SECONDS))
        if binary := stored(kernel, macros, architecture):
            return binary
        binary, _ = build(kernel, macros, architecture)
        with contextlib.suppress(*_CACHE_ERRORS):
            _entry(kernel, macros, architecture).write_bytes(hashlib.sha256(binary).digest() + binary)
    return binary


def stored(kernel: str, macros: Macros, architecture: str) -> bytes | None:
    """Returns the machine code if the cache on disk has it.

    A cached file starts with the digest of the rest, so a damaged or half-written one counts as missing.
    """
    try:
        content = _entry(kernel, macros, architecture).read_bytes()
    except _CACHE_ERRORS:
        return None
    digest, binary = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return binary if hashlib.sha256(binary).digest() == digest else None


def _entry(kernel: str, macros: Macros, architecture: str) -> Path:
    """Returns the file of the cache that is for this variant."""
    key = hashlib.sha256(repr((sources_digest(), nvrtc_version(), FLAGS, macros)).encode()).hexdigest()
    return cache_directory() / f"{kernel}-{architecture}-{key[:32]}.bin"


def cache_directory() -> Path:
    """Returns the folder in which compiled code is kept. It may not exist yet."""
    if chosen := os.environ.get("OZAKI_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ozaki"


def why_unwritable() -> str | None:
    """Returns why nothing can be added to the cache, or None if something can."""
    try:
        cache_directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_directory(), buffering=0) as file:
            file.write(b"?")
    except _CACHE_ERRORS as error:
        return f"the cache cannot be written ({error})"
    return None


def build(kernel: str, macros: Macros, architecture: str, flags: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """Compiles kernels/<kernel>.cu, and returns its machine code and the log, or raises `KernelError`.

    Other threads run meanwhile, and may compile too.
    """
    from cuda.bindings import nvrtc

    source = "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{kernel}.cu"\n'
    if nvrtc_version() >= _FIRST_WITH_OWN_CACHE:
        flags += ("--no-cache",)
    files = _sources()
    texts, names = list(files.values()), [name.encode() for name in files]
    program = _value_of(nvrtc.nvrtcCreateProgram(source.encode(), b"variant.cu", len(files), texts, names))
    try:
        options = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *FLAGS, *flags)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_value_of(nvrtc.nvrtcGetProgramLogSize(program)))
        _check(*nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            major, minor = nvrtc_version()
            raise KernelError(f"NVRTC {major}.{minor} cannot compile {kernel}.cu for {architecture}: {text}")
        binary = bytes(_value_of(nvrtc.nvrtcGetCUBINSize(program)))
        _check(*nvrtc.nvrtcGetCUBIN(program, binary))
        return binary, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    """Returns NVRTC's major and minor version."""
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def _check(status: IntEnum) -> None:
    """Raises `KernelError` unless a call of NVRTC succeeded."""
    if status:
        raise KernelError(f"NVRTC failed: {status.name}")


def _value_of(returned: tuple[IntEnum, T]) -> T:
    """Returns the value that a call of NVRTC gave along with its status, which is checked."""
    status, value = returned
    _check(status)
    return value


@functools.cache
def sources_digest() -> str:
    """Returns a digest that changes whenever a kernel or a header does."""
    return hashlib.sha256(repr(_sources()).encode()).hexdigest()


@functools.cache
def _sources() -> dict[str, bytes]:
    """Returns the text of every kernel and header, by file name."""
    return {path.name: path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}
