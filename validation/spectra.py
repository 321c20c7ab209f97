"""Random matrices with chosen singular values or eigenvalues, made on the CPU or the GPU."""

from __future__ import annotations

from typing import Any

import numpy as np

from validation.device import Array


def gaussian(rng: Any, rows: int, columns: int, dtype: Any) -> Array:
    """Returns a row-major float64 or complex128 matrix whose real and imaginary parts are N(0,1)."""
    return rng.standard_normal((rows, columns * np.dtype(dtype).itemsize // 8)).view(dtype)


def orthonormal(rng: Any, rows: int, columns: int, dtype: Any, xp: Any = np) -> Array:
    """Returns a matrix with random orthonormal columns."""
    return xp.linalg.qr(gaussian(rng, rows, columns, dtype))[0]


def hermitian_part(a: Array) -> Array:
    """Returns (A + Aᴴ) / 2, which is exactly Hermitian."""
    return a / 2 + a.conj().T / 2


def with_singular_values(
    rng: Any, rows: int, columns: int, values: np.ndarray, dtype: Any, xp: Any = np
) -> Array:
    """Returns a row-major matrix with these singular values, up to rounding, and zeros for any others."""
    left, right = (orthonormal(rng, length, len(values), dtype, xp) for length in (rows, columns))
    return xp.ascontiguousarray(left * xp.asarray(values) @ right.conj().T)


def with_eigenvalues(rng: Any, values: np.ndarray, dtype: Any, xp: Any = np) -> Array:
    """Returns a row-major Hermitian matrix with these eigenvalues, up to rounding."""
    vectors = orthonormal(rng, len(values), len(values), dtype, xp)
    return xp.ascontiguousarray(hermitian_part(vectors * xp.asarray(values) @ vectors.conj().T))


def decades(count: int, span: float) -> np.ndarray:
    """Returns values that fall evenly from 1 through `span` powers of ten."""
    return np.logspace(0, -span, count)


def levels_with_gap(order: int, count: int, gap: float) -> np.ndarray:
    """Returns evenly spaced levels from −1 to 1, with a `gap` after the lowest `count`.

    The gap is given as a share of the spectrum's width.
    """
    top = -1 + 2 * (1 - gap) * count / order
    return np.concatenate([np.linspace(-1, top, count), np.linspace(top + 2 * gap, 1, order - count)])
