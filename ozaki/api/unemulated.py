"""The parts of a call that an array library computes itself: NumPy, CuPy, PyTorch or JAX."""

from __future__ import annotations

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np

from ozaki.core.job import Activation
from ozaki.core.layout import Device, DType, Sizes
from ozaki.core.settings import Settings
from ozaki.report import Report

_SPECIAL = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}


def epilogue(library: ModuleType, result: Any, bias: Any, activation: Activation | None) -> Any:
    """activation(result + bias)"""
    if bias is not None:
        result = result + bias
    if activation is None:
        return result
    if library.__name__ == "torch":
        if result.is_complex():
            raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
        return getattr(library.nn.functional, activation)(result)
    if activation == "relu":
        return library.maximum(result, library.zeros_like(result))
    scaled = result * math.sqrt(0.5)
    return (0.5 * result * (1 + importlib.import_module(_SPECIAL[library.__name__]).erf(scaled))).astype(
        scaled.dtype
    )


@np.errstate(all="ignore")
def scaled_sum(result: Any, alpha: complex, beta: complex, out: Any) -> Any:
    """alpha·result + beta·out. A factor of 1 multiplies nothing."""
    if alpha != 1:
        result = alpha * result
    return result if beta == 0 else result + (out if beta == 1 else beta * out)


def report_of(sizes: Sizes, dtype: DType, device: Device, settings: Settings) -> Report:
    """`sizes` are the batch, m, n and k."""
    batch, m, n, k = sizes
    where, reason = "cpu" if device is None else "cuda", f"{dtype} is not emulated"
    return Report(
        "native", where, (m, n, k), batch, dtype, settings.accuracy, 0, None, None, batch * m * n, 0, reason
    )
