"""The posterior covariance of a Gaussian process with an RBF kernel, in the unit cube."""

from __future__ import annotations

from typing import Any

from validation.algorithms.geometry import squared_distances
from validation.device import Array, Matmul

LENGTH = 0.15
NOISE_VARIANCE = 0.01


def set_up(xp: Any, rng: Any, size: int) -> tuple[Array, Array, Array]:
    """K⁻¹, K∗ and K∗∗, for `size` observed points and as many to predict at."""

    def kernel(x: Array, y: Array) -> Array:
        return xp.exp(squared_distances(x, y) / (-2 * LENGTH**2))

    observed, wanted = rng.random((size, 3)), rng.random((size, 3))
    precision = xp.linalg.inv(kernel(observed, observed) + NOISE_VARIANCE * xp.eye(size))
    return precision, kernel(observed, wanted), kernel(wanted, wanted)


def run(xp: Any, matmul: Matmul, precision: Array, cross: Array, prior: Array) -> Array:
    """K∗∗ − K∗ᵀ(K⁻¹K∗)."""
    return prior - matmul(cross.T, matmul(precision, cross))
