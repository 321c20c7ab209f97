"""Compiles the kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import Any, TypeAlias

from ozaki.core.context import KernelError

Macros: TypeAlias = tuple[tuple[str, object], ...]

KERNELS = Path(__file__).parent / "kernels"
# The reference's bits need unfused arithmetic, and residue.cuh needs subnormals.
FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false")
_DIGEST_SIZE = hashlib.sha256().digest_size


def cubin(kernel: str, macros: Macros, architecture: str) -> bytes:
    """kernels/<kernel>.cu as machine code. A damaged, half-written or unwritable cache costs only time."""
    key = hashlib.sha256(repr((_sources(), nvrtc_version(), FLAGS, macros)).encode()).hexdigest()
    name = f"{kernel}-{architecture}-{key[:32]}.bin"
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home directory
        stored = (cache_directory() / name).read_bytes()
        if hashlib.sha256(stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return stored[_DIGEST_SIZE:]
    binary, _ = build(kernel, macros, architecture)
    with contextlib.suppress(OSError, RuntimeError):
        cache_directory().mkdir(parents=True, exist_ok=True)
        (cache_directory() / name).write_bytes(hashlib.sha256(binary).digest() + binary)
    return binary


def cache_directory() -> Path:
    if chosen := os.environ.get("OZAKI_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ozaki"


def build(kernel: str, macros: Macros, architecture: str, flags: tuple[str, ...] = ()) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    from cuda.bindings import nvrtc

    source = "".join(f"#define {name} {value}\n" for name, value in macros) + f'#include "{kernel}.cu"\n'
    files = _sources()
    headers = len(files), list(files.values()), [name.encode() for name in files]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"variant.cu", *headers))
    try:
        options = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *FLAGS, *flags)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            major, minor = nvrtc_version()
            raise KernelError(f"NVRTC {major}.{minor} cannot compile {kernel}.cu for {architecture}: {text}")
        binary = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary, text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise KernelError(f"NVRTC failed: {outcome[0].name}")
    return outcome[-1]


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(KERNELS.glob("*.cu*"))}
