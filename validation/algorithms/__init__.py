"""Eight algorithms from real work, whose matrices decay, hold exact zeros and come out of earlier products.

Each module has `set_up(xp, rng, size)`, which makes the inputs, and `run(xp, matmul, *inputs)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from validation.algorithms import (
    boundary_elements,
    gaussian_process,
    grid_density,
    lowdin,
    markov_chain,
    plane_waves,
    propagator,
    purification,
)
from validation.device import Matmul


class _Reached(Exception):
    """Ends a run at the product that was wanted, and carries its operands."""


@dataclass(frozen=True)
class Algorithm:
    module: ModuleType
    full_size: int

    def prepare(self, xp: Any, size: int | None = None, seed: int = 0) -> Callable[[Matmul], Any]:
        """Makes the inputs. What it returns runs the algorithm on them, and leaves them as they were."""
        inputs = self.module.set_up(xp, xp.random.default_rng(seed), size or self.full_size)
        return lambda matmul: self.module.run(xp, matmul, *inputs)

    def operands(self, product: int, size: int, seed: int = 0) -> tuple[np.ndarray, ...]:
        """The two factors of that product, counted from 1, in a native run on the host."""
        numbers = itertools.count(1)

        def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            if next(numbers) == product:
                raise _Reached(a, b)
            return a @ b

        try:
            self.prepare(np, size, seed)(matmul)
        except _Reached as reached:
            return reached.args
        raise ValueError(f"{self.module.__name__} has no product {product}")


ALGORITHMS = {
    "purification": Algorithm(purification, 8192),
    "Löwdin": Algorithm(lowdin, 8192),
    "Gaussian process": Algorithm(gaussian_process, 8192),
    "boundary elements": Algorithm(boundary_elements, 4096),
    "propagator": Algorithm(propagator, 4096),
    "plane waves": Algorithm(plane_waves, 2048),
    "density on a grid": Algorithm(grid_density, 4096),
    "Markov chain": Algorithm(markov_chain, 8192),
}
