"""A Gaussian process on 12,000 points in JAX, with a Matérn kernel: the likelihood and its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from workload import Array, Workload, relative_error

POINTS, DIFFERENCE_STEP = 12000, 1e-4


def loss(logarithms: Array, x: Array, y: Array) -> Array:
    length, variance, noise = jnp.exp(logarithms)
    scaled = jnp.sqrt(3 * ((x[:, None] - x) ** 2).sum(-1)) / length
    lower = jnp.linalg.cholesky(variance * (1 + scaled) * jnp.exp(-scaled) + noise * jnp.eye(len(x)))
    whitened = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
    return (whitened @ whitened / 2 + jnp.log(jnp.diag(lower)).sum()) / len(x)


def build(shrink: int) -> Workload:
    rng = np.random.default_rng(0)
    points = rng.random((max(4, POINTS // shrink), 3))
    values = np.sin(6 * points).sum(1) + 0.1 * rng.standard_normal(len(points))
    x, y, logarithms = map(jnp.asarray, (points, values, np.log([0.5, 1.0, 0.1])))
    with_gradient = jax.jit(jax.value_and_grad(loss))

    def residual(result: tuple[Array, Array]) -> float:
        """Compares the gradient with a central difference."""
        above, below = (with_gradient(logarithms + sign * DIFFERENCE_STEP, x, y)[0] for sign in (1, -1))
        return relative_error(result[1].sum(), (above - below) / (2 * DIFFERENCE_STEP))

    return Workload(lambda: with_gradient(logarithms, x, y), residual, np.hstack, tolerance=1e-6)
