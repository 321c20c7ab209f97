"""Runs a suite on the cuBLAS in a given folder, in place of the one that CuPy would load.

The dynamic linker knows a library by its name, so two releases of one major version cannot share a process:
the second would call the first one's libcublasLt. So this one is loaded first, and CuPy then takes it too.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
from pathlib import Path

VARIABLE = "VALIDATION_CUBLAS"  # how worker processes hear of the choice


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cublas",
        type=_choose,
        metavar="FOLDER",
        help="use the cuBLAS here, as from pip install --no-deps --target FOLDER nvidia-cublas",
    )


def library_in(folder: str, name: str) -> Path:
    """Returns the one shared library of this name in a folder, or in a wheel that is unpacked there."""
    pattern = f"lib{name}.so.[0-9][0-9]"
    found = [*Path(folder).glob(pattern), *Path(folder).glob(f"nvidia/*/lib/{pattern}")]
    if len(found) != 1:
        raise argparse.ArgumentTypeError(f"{folder} must hold one lib{name}.so.NN, and holds {len(found)}")
    return found[0]


def _choose(folder: str) -> Path:
    library = library_in(folder, "cublas")
    if not (companion := _companion(library)).is_file():
        raise argparse.ArgumentTypeError(f"{companion} is missing")
    os.environ[VARIABLE] = str(library.absolute())
    return library


def _companion(library: Path) -> Path:
    return library.with_name(library.name.replace("cublas", "cublasLt"))


@functools.cache
def load() -> ctypes.CDLL | None:
    """The chosen cuBLAS, if there is one. Call this before CuPy or PyTorch is imported."""
    if not (chosen := os.environ.get(VARIABLE)):
        return None
    companion = _companion(Path(chosen))
    try:
        ctypes.CDLL(companion.name, os.RTLD_NOLOAD)
    except OSError:
        ctypes.CDLL(str(companion))
        return ctypes.CDLL(chosen)
    raise OSError(f"{chosen} cannot be used, since this process has already loaded a {companion.name}")
