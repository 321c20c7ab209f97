"""The usual test matrices for emulated products, made where the generator lives."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from validation.device import Array

DTYPES = {"real": np.dtype(np.float64), "complex": np.dtype(np.complex128)}


def generator_for(name: str, seed: int) -> np.random.Generator:
    """Returns a trial's own generator, so that its matrices do not depend on which other trials are run."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def spread(rng: Any, shape: tuple[int, ...], phi: float, dtype: Any, xp: Any = np) -> Array:
    """Entries (U(0,1) − ½)·exp(φ·N(0,1)), so φ sets the range of exponents. Complex parts are independent."""
    dtype = np.dtype(dtype)
    parts = (*shape[:-1], 2 * shape[-1]) if dtype.kind == "c" else shape
    values = (rng.random(parts) - 0.5) * xp.exp(float(phi) * rng.standard_normal(parts))
    return values.astype(np.finfo(dtype).dtype, copy=False).view(dtype)
