"""The cuSOLVER calls that CuPy does not wrap, from the installed release or from a second one in a folder.

The arguments are those of cusolverDn.h, and the constants those of cublas_api.h and library_types.h.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import weakref
from pathlib import Path

import numpy as np

from validation.cublas_folder import library_in
from validation.device import Array, Device

VARIABLE = "VALIDATION_CUSOLVER"  # Worker processes hear of the chosen folder through this.
NEEDED = "cublas", "cusparse", "nvJitLink"

WITH_VECTORS, ECONOMIC = 1, 1
FILL_MODE_LOWER, FILL_MODE_FULL = 0, 2
DATA_TYPES = {"float32": 0, "float64": 1, "complex64": 4, "complex128": 5}


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cusolver",
        type=_choose,
        metavar="FOLDER",
        help="also time the cuSOLVER here, as from pip install --no-deps --target FOLDER nvidia-cusolver",
    )


def _choose(folder: str) -> Path:
    library = library_in(folder, "cusolver")
    os.environ[VARIABLE] = str(library.absolute())
    return library


@functools.cache
def installed() -> ctypes.CDLL:
    """Returns the cuSOLVER that CuPy uses, and loads the libraries that any release of it needs."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    for name in NEEDED:
        load_nvidia_dynamic_lib(name)
    return ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)


@functools.cache
def chosen() -> ctypes.CDLL | None:
    """Returns the cuSOLVER that `--cusolver` named, if there is one, loaded beside the installed one."""
    if not (path := os.environ.get(VARIABLE)):
        return None
    # Both have one name, under which later libraries get whichever was loaded first.
    installed()
    # cuSOLVER calls its own public functions by name, and must not find those of the other release.
    return ctypes.CDLL(path, os.RTLD_LOCAL | os.RTLD_DEEPBIND)


def version(library: ctypes.CDLL) -> str:
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for which, part in enumerate(parts):
        _call(library, "cusolverGetProperty", which, ctypes.byref(part))
    return ".".join(str(part.value) for part in parts)


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise RuntimeError(f"{function} failed with cuSOLVER status {status}")


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data.ptr)


def _vector(array: Array) -> tuple[object, ...]:
    return DATA_TYPES[array.dtype.name], _pointer(array)


def _matrix(array: Array) -> tuple[object, ...]:
    return *_vector(array), ctypes.c_int64(len(array))


def _sizes(array: Array) -> tuple[object, ...]:
    return tuple(map(ctypes.c_int64, array.shape))


class Cusolver:
    """A handle of one release, on the current stream. Each routine works on a column-major copy."""

    def __init__(self, library: ctypes.CDLL, device: Device) -> None:
        self._library, self._cupy = library, device.xp
        self._handle, self._parameters = ctypes.c_void_p(), ctypes.c_void_p()
        _call(library, "cusolverDnCreate", ctypes.byref(self._handle))
        weakref.finalize(self, library.cusolverDnDestroy, self._handle).atexit = False
        _call(library, "cusolverDnCreateParams", ctypes.byref(self._parameters))
        weakref.finalize(self, library.cusolverDnDestroyParams, self._parameters).atexit = False
        stream = ctypes.c_void_p(self._cupy.cuda.get_current_stream().ptr)
        _call(library, "cusolverDnSetStream", self._handle, stream)

    def geqrf(self, a: Array) -> tuple[Array, Array]:
        """Returns the reflectors with R above them, and their scalar factors."""
        packed, tau = a.copy(order="F"), self._cupy.empty(min(a.shape), a.dtype)
        self._run("geqrf", a.dtype, (*_sizes(a), *_matrix(packed), *_vector(tau)))
        return packed, tau

    def polar(self, a: Array) -> tuple[Array, Array]:
        """Returns U and P of a matrix that is not wide."""
        u, p = a.copy(order="F"), self._cupy.zeros((a.shape[1],) * 2, a.dtype, order="F")
        residual, norm, condition = (self._cupy.empty(1, np.float64) for _ in range(3))
        operands = FILL_MODE_FULL, *_sizes(a), *_matrix(u), *_matrix(p)
        self._run("polar", a.dtype, operands, before_info=tuple(map(_pointer, (residual, norm, condition))))
        return u, p

    def gesvdp(self, a: Array) -> tuple[Array, Array, Array]:
        """Returns the economic U, the singular values and Vᴴ."""
        work, rank, perturbation = a.copy(order="F"), min(a.shape), ctypes.c_double()
        values = self._cupy.empty(rank, np.finfo(a.dtype).dtype)
        u, v = (self._cupy.empty((length, rank), a.dtype, order="F") for length in a.shape)
        factors = *_vector(values), *_matrix(u), *_matrix(v)
        operands = WITH_VECTORS, ECONOMIC, *_sizes(a), *_matrix(work), *factors
        self._run("gesvdp", a.dtype, operands, after_info=(ctypes.byref(perturbation),))
        return u, values, v.conj().T

    def syevd(self, a: Array) -> tuple[Array, Array]:
        """Returns the eigenvalues and the eigenvectors."""
        vectors, values = a.copy(order="F"), self._cupy.empty(len(a), np.finfo(a.dtype).dtype)
        operands = WITH_VECTORS, FILL_MODE_LOWER, ctypes.c_int64(len(a)), *_matrix(vectors), *_vector(values)
        self._run("syevd", a.dtype, operands)
        return values, vectors

    def _run(
        self,
        routine: str,
        dtype: np.dtype[np.generic],
        operands: tuple[object, ...],
        before_info: tuple[object, ...] = (),
        after_info: tuple[object, ...] = (),
    ) -> None:
        """Asks for the workspace's sizes, calls the routine, and waits for its `info`."""
        name = f"cusolverDnX{routine}"
        shared = self._handle, self._parameters, *operands, DATA_TYPES[dtype.name]
        device_bytes, host_bytes = ctypes.c_size_t(), ctypes.c_size_t()
        _call(self._library, f"{name}_bufferSize", *shared, *map(ctypes.byref, (device_bytes, host_bytes)))
        on_device = self._cupy.empty(device_bytes.value, np.uint8)
        on_host, info = np.empty(host_bytes.value, np.uint8), self._cupy.zeros(1, np.int32)
        workspace = _pointer(on_device), device_bytes, ctypes.c_void_p(on_host.ctypes.data), host_bytes
        _call(self._library, name, *shared, *workspace, *before_info, _pointer(info), *after_info)
        if status := info.item():
            raise RuntimeError(f"{name} gave info = {status}")
