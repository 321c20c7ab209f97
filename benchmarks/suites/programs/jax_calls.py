"""Small computations in JAX, which must keep their own speed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timed import report


def log_determinant(a: Any) -> Any:
    return jnp.log(jnp.diag(jnp.linalg.cholesky(a @ a.T + jnp.eye(len(a))))).sum()


def report_call(name: str, function: Callable[[Any], Any], order: int) -> None:
    a = jnp.asarray(np.random.default_rng(0).random((order, order)) - 0.5)
    latest = function(a)

    def call() -> Any:
        nonlocal latest
        return (latest := function(a))

    report(f"{name}, {order}", call, lambda: latest.block_until_ready())


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    for order in 64, 1024:
        report_call("JAX a @ a", lambda a: a @ a, order)
    report_call("JAX jitted gradient of a Cholesky", jax.jit(jax.grad(log_determinant)), 256)


if __name__ == "__main__":
    main()
