"""A user's own pair of matrices: reading them, and saying which setting suits them."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from validation.contenders import NATIVE, SCHEMES, line_up
from validation.device import Device
from validation.matrix_files import MatrixFileError, read_matrix
from validation.output import Row, legible
from validation.promises import rms_limit
from validation.trial import Trial

BIT_COUNTS = {4: (8, 12, 16, 20, 24, 32), 8: (16, 24, 32, 40, 48, 55, 64)}  # by the bytes in a real part
TERMS_FOR_MPMATH = 10**6  # a few seconds' worth


class BadInputError(ValueError):
    pass


def load_matrix(path: Path) -> np.ndarray:
    try:
        return read_matrix(path)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    except MatrixFileError as error:
        one_line = " ".join(str(error).split())  # It may quote a library's message of several lines.
        raise BadInputError(f"{path} {one_line}") from None


def own_trial(a_path: Path, b_path: Path, device: Device) -> Trial:
    a, b = load_matrix(a_path), load_matrix(b_path)
    if a.shape[1] != b.shape[0]:
        raise BadInputError(f"cannot multiply {a_path}, of shape {a.shape}, by {b_path}, of shape {b.shape}")
    # A product that is too large raises MemoryError here, before any earlier results are overwritten.
    device.xp.empty((a.shape[0], b.shape[1]), np.result_type(a, b))
    contenders = line_up(device, BIT_COUNTS[np.finfo(np.result_type(a, b)).dtype.itemsize])
    if a.dtype != b.dtype or a.dtype.char not in "dD":  # cuBLAS emulates only DGEMM and ZGEMM
        contenders = tuple(contender for contender in contenders if not contender.is_peer)
    side = min(max(math.isqrt(TERMS_FOR_MPMATH // a.shape[1]), 4), 32)
    name = legible(f"{a_path.name} @ {b_path.name}")
    return Trial(
        name, "own", lambda device: (a, b), contenders, side, timing_seconds=0.2 if device.is_gpu else 0.01
    )


def advice(record: Row, on_gpu: bool) -> list[str]:
    results = record["results"]
    entries = math.prod(record["shape"][:2])
    lines = []
    if "rms" in (default := results["ozaki2 entrywise"]):
        proved = 1 - default["native_entries"] / entries
        lines.append(f"The default accuracy emulates {proved:.2%} of the entries: {default['reason']}.")
        if proved < 0.99 and results["ozaki2 normwise"].get("native_entries") == 0:
            lines.append('If the tiny entries of your data are noise, accuracy="normwise" needs no fallback.')

    limit = rms_limit(results[NATIVE.label]["rms"])
    sound = [
        result
        for result in results.values()
        if result["method"] in ("auto", *SCHEMES)
        and "broken" not in result
        and result.get("rms", math.inf) <= limit
    ]
    # The NumPy reference's time says nothing about a GPU's, but the number of INT8 products does.
    if on_gpu:
        best = min(sound, key=lambda result: result["seconds"], default=None)
    else:
        emulated = [result for result in sound if result["native_entries"] <= entries / 100]
        best = min(emulated, key=lambda result: result["int8_gemms"], default=None)
    if best:
        lines.append(
            f"The {'fastest' if on_gpu else 'cheapest emulated'} setting that is about as accurate as native "
            f"on the entries sampled is method={best['method']!r}, accuracy={best['accuracy']!r}."
        )
    if best and not on_gpu:
        lines.append(
            f"It takes {best['int8_gemms']} INT8 GEMMs. Run this on your GPU to see if that beats native."
        )
    return lines
