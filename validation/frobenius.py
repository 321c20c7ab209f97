"""The residuals of large decompositions, relative and in the Frobenius norm.

They are computed natively, on the device that holds the arrays. At thousands of rows that adds about 1e-15,
which is far under the limits. Every function gives infinity in place of NaN.
"""

from __future__ import annotations

import math

import numpy as np

from validation.device import Array

LIMIT = 1e-13
PROJECTOR_LIMIT = 1e-12


def norm(a: Array) -> float:
    return math.sqrt(float((abs(a) ** 2).sum()))


def _relative(residual: Array, scale: float) -> float:
    size = norm(residual)
    if size == 0:
        return 0.0
    return size / scale if math.isfinite(size) and scale > 0 else math.inf


def distance(found: Array, expected: Array) -> float:
    return _relative(found - expected, norm(expected))


def of_orthonormal(q: Array) -> float:
    """Returns ‖QᴴQ − I‖ / ‖I‖, or the same for QQᴴ if the matrix is wide."""
    gram = q.conj().T @ q if q.shape[0] >= q.shape[1] else q @ q.conj().T
    diagonal = np.arange(len(gram))
    gram[diagonal, diagonal] -= 1
    return _relative(gram, math.sqrt(len(gram)))


def of_qr(a: Array, q: Array, r: Array) -> float:
    return max(distance(q @ r, a), of_orthonormal(q))


def of_svd(a: Array, u: Array, values: Array, vh: Array) -> float:
    rank = len(values)
    return max(distance(u[:, :rank] * values @ vh[:rank], a), of_orthonormal(u), of_orthonormal(vh))


def of_polar(a: Array, u: Array, p: Array) -> float:
    return max(distance(u @ p, a), distance(p.conj().T, p), of_orthonormal(u))


def of_eigh(a: Array, values: Array, vectors: Array) -> float:
    return max(_relative(a @ vectors - vectors * values, norm(a)), of_orthonormal(vectors))


def of_projector(a: Array, p: Array, count: int) -> float:
    """Returns the worst of P² − P, AP − PA, and the difference of the trace from `count`."""
    return max(distance(p @ p, p), _relative(a @ p - p @ a, norm(a)), _relative(p.trace() - count, count))
