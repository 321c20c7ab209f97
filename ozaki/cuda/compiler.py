"""Compiles the kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import contextlib
import functools
import hashlib
import os
from enum import IntEnum
from pathlib import Path
from typing import TypeAlias, TypeVar

from ozaki.core.context import KernelError

T = TypeVar("T")
Macros: TypeAlias = tuple[tuple[str, object], ...]  # Each pair is a name and a value for `#define`.

KERNELS = Path(__file__).parent / "kernels"
# Only unfused arithmetic gives the reference's bits, and residue.cuh needs subnormal numbers.
FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false")
_DIGEST_SIZE = hashlib.sha256().digest_size


def cubin(kernel: str, macros: Macros, architecture: str) -> bytes:
    """Returns the machine code of kernels/<kernel>.cu, from the cache on disk or else from the compiler.

    A cached file starts with the digest of the rest, so a damaged or half-written one is compiled again. An
    unwritable cache likewise costs only time.
    """
    key = hashlib.sha256(repr((_sources(), nvrtc_version(), FLAGS, macros)).encode()).hexdigest()
    name = f"{kernel}-{architecture}-{key[:32]}.bin"
    with contextlib.suppress(OSError, RuntimeError):  # The latter means that there is no home directory.
        stored = (cache_directory() / name).read_bytes()
        digest, binary = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if hashlib.sha256(binary).digest() == digest:
            return binary
    binary, _ = build(kernel, macros, architecture)
    with contextlib.suppress(OSError, RuntimeError):
        cache_directory().mkdir(parents=True, exist_ok=True)
        (cache_directory() / name).write_bytes(hashlib.sha256(binary).digest() + binary)
    return binary


def cache_directory() -> Path:
    """Returns the folder in which compiled code is kept. It may not exist yet."""
    if chosen := os.environ.get("OZAKI_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ozaki"


def build(kernel: str, macros: Macros, architecture: str, flags: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """Compiles kernels/<kernel>.cu, and returns its machine code and the log, or raises `KernelError`."""
    from cuda.bindings import nvrtc

    source = "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{kernel}.cu"\n'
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
def _sources() -> dict[str, bytes]:
    """Returns the text of every kernel and header, by file name."""
    return {path.name: path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}
