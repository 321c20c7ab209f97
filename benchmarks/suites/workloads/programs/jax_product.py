"""A complex product of order 8192 in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from workload import Array, Workload, relative_error

ORDER = 8192


def build(shrink: int) -> Workload:
    order = max(2, ORDER // shrink)
    a, b = jax.random.normal(jax.random.key(0), (2, order, order), jnp.complex128)

    def residual(product: Array) -> float:
        probe = jnp.asarray(np.random.default_rng(0).standard_normal(2 * order).view(complex))
        return relative_error(product @ probe, a @ (b @ probe))

    return Workload(lambda: a @ b, residual, lambda product: np.array(product[-1, -8:]).view(float))
