"""The backward errors of the decompositions, in 2-norms and in units of u times the scale of their bound.

Each function returns the errors by name, and all must be within `limit`. The residuals are formed in the
arithmetic that `widen` converts to. A result that lacks a property which is promised exactly, such as a
triangular R, gets an infinite error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import mpmath
import numpy as np

Errors: TypeAlias = dict[str, float]
Widen: TypeAlias = Callable[[np.ndarray], np.ndarray]

LEAST_ORDER, FACTOR = 16, 10
NOT_FINITE = {"finite": math.inf}


def limit(a: np.ndarray) -> int:
    """Returns c·n."""
    return FACTOR * max(LEAST_ORDER, *a.shape)


def in_long_double(a: np.ndarray) -> np.ndarray:
    return a.astype(np.result_type(a, np.longdouble))


def in_mpmath(a: np.ndarray) -> np.ndarray:
    """Returns an array of mpmath's numbers, whose arithmetic has the precision that mpmath is set to."""
    return np.frompyfunc(mpmath.mpmathify, 1, 1)(a.astype(np.result_type(a, np.float64)))


def unit_roundoff(a: np.ndarray) -> float:
    return float(np.finfo(a.dtype).eps) / 2


def _are_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def _unless(holds: object) -> float:
    return 0.0 if holds else math.inf


def _norm(wide: np.ndarray, widen: Widen, scale: float = 1.0) -> float:
    """Returns the 2-norm of a wide matrix over `scale`, which brings it into the range of doubles."""
    with np.errstate(over="ignore"):
        scaled = (wide / widen(np.full(1, scale))).astype(complex)
    if not _are_finite(scaled):
        return math.inf
    return float(np.linalg.norm(scaled, 2)) if scaled.size else 0.0


def _relative(residual: np.ndarray, a: np.ndarray, widen: Widen) -> float:
    """Returns ‖residual‖ / (u·‖a‖).

    A subnormal result has an absolute error of u times the smallest normal number, so a smaller norm that
    is not zero counts as that number.
    """
    if not a.any():
        return _unless(not (residual != 0).any())
    scale = max(float(abs(a).max()), float(np.finfo(a.dtype).smallest_normal))
    return _norm(residual, widen, scale) / max(_norm(widen(a), widen, scale), 1) / unit_roundoff(a)


def of_orthonormal(q: np.ndarray, widen: Widen = in_long_double) -> float:
    """Returns ‖QᴴQ − I‖ / u, or the same for QQᴴ if the matrix is wide."""
    tall = widen(q if q.shape[0] >= q.shape[1] else q.T)
    return _norm(tall.conj().T @ tall - np.eye(tall.shape[1]), widen) / unit_roundoff(q)


def of_qr(a: np.ndarray, q: np.ndarray, r: np.ndarray, widen: Widen = in_long_double) -> Errors:
    if not _are_finite(q, r):
        return NOT_FINITE
    residual = widen(a) - widen(q) @ widen(r)
    by_column = [_relative(residual[:, [j]], a[:, [j]], widen) for j in range(a.shape[1])]
    return {
        "A − QR": max(by_column, default=0.0),
        "Q orthonormal": of_orthonormal(q, widen),
        "R triangular": _unless(not np.tril(r, -1).any()),
    }


def of_svd(
    a: np.ndarray, u: np.ndarray, values: np.ndarray, vh: np.ndarray, widen: Widen = in_long_double
) -> Errors:
    if not _are_finite(u, values, vh):
        return NOT_FINITE
    rank = len(values)
    return {
        "A − UΣVᴴ": _relative(widen(a) - widen(u[:, :rank]) * widen(values) @ widen(vh[:rank]), a, widen),
        "U orthonormal": of_orthonormal(u, widen),
        "V orthonormal": of_orthonormal(vh, widen),
        "Σ falls to no less than 0": _unless((values[:-1] >= values[1:]).all() and (values >= 0).all()),
    }


def of_polar(
    a: np.ndarray, u: np.ndarray, p: np.ndarray, side: str = "right", widen: Widen = in_long_double
) -> Errors:
    if not _are_finite(u, p):
        return NOT_FINITE
    wide = widen(p)
    product = widen(u) @ wide if side == "right" else wide @ widen(u)
    scale = float(abs(p).max(initial=0)) or 1.0
    lowest = np.linalg.eigvalsh((wide / widen(np.full(1, scale))).astype(complex)).min(initial=0)
    return {
        "A − UP": _relative(widen(a) - product, a, widen),
        "U orthonormal": of_orthonormal(u, widen),
        "P Hermitian": _relative(wide - wide.conj().T, a, widen),
        "P semidefinite": _relative(widen(np.full((1, 1), lowest)) * scale, a, widen),
    }


def of_eigh(a: np.ndarray, values: np.ndarray, vectors: np.ndarray, widen: Widen = in_long_double) -> Errors:
    if not _are_finite(values, vectors):
        return NOT_FINITE
    wide = widen(vectors)
    return {
        "AX − XΛ": _relative(widen(a) @ wide - wide * widen(values), a, widen),
        "X orthonormal": of_orthonormal(vectors, widen),
        "Λ rises": _unless((values[:-1] <= values[1:]).all()),
    }


def _scaled(a: np.ndarray) -> np.ndarray:
    return (in_long_double(a) / (abs(a).max() or 1)).astype(complex)


def gaps(a: np.ndarray) -> np.ndarray:
    """Returns the distances between a Hermitian matrix's successive eigenvalues, over its norm."""
    values = np.linalg.eigvalsh(_scaled(a))
    return np.diff(values) / (abs(values).max() or 1)


def of_projector(a: np.ndarray, p: np.ndarray, count: int, widen: Widen = in_long_double) -> Errors:
    """The gap after the lowest `count` eigenvalues must be well over the limit."""
    if not _are_finite(p):
        return NOT_FINITE
    wide, lowest = widen(p), np.linalg.eigh(_scaled(a))[1][:, :count]
    return {
        "P² − P": _norm(wide @ wide - wide, widen) / unit_roundoff(a),
        "P Hermitian": _norm(wide - wide.conj().T, widen) / unit_roundoff(a),
        "AP − PA": _relative(widen(a) @ wide - wide @ widen(a), a, widen),
        # Any other projector that commutes with A lies at a distance of 1.
        "the lowest levels": _unless(np.linalg.norm(p - lowest @ lowest.conj().T, 2) < 0.5),
    }
