"""One product, ready to be computed by ozaki and by the native call that it is timed against."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import ozaki
from validation.cublas import Cublas
from validation.device import Array, Device
from validation.random_matrices import DTYPES, spread

USUAL_PHI = 0.5


@dataclass(frozen=True)
class Job:
    ours: Callable[..., Array]  # takes ozaki's options as keywords
    native: Callable[[], Array]
    # The rest says what the result should be. Summed axes come in the same order in both operands.
    operands: tuple[Array, Array]
    subscripts: str = "ik,kj->ij"
    conjugate: tuple[bool, bool] = (False, False)
    upper_only: bool = False

    @property
    def multiply_adds(self) -> int:
        """Of the full-size product, which is what a report counts its INT8 GEMMs in."""
        letters = self.subscripts.split("->")[0].replace(",", "")
        lengths = dict(zip(letters, self.operands[0].shape + self.operands[1].shape, strict=True))
        return math.prod(lengths.values())

    @property
    def flops(self) -> int:
        full = (8 if self.operands[0].dtype.kind == "c" else 2) * self.multiply_adds
        return full // 2 if self.upper_only else full

    def factors(self, index: tuple[int, ...], device: Device) -> list[np.ndarray]:
        """The two vectors, on the host, whose dot product is that entry of the result."""
        inputs, output = self.subscripts.split("->")
        position = dict(zip(output, index, strict=True))
        vectors = []
        for letters, operand, conjugate in zip(inputs.split(","), self.operands, self.conjugate, strict=True):
            view = operand[tuple(position.get(letter, slice(None)) for letter in letters)]
            vector = device.to_host(view).ravel()
            vectors.append(vector.conj() if conjugate else vector)
        return vectors


def random_array(device: Device, shape: tuple[int, ...], dtype: Any, phi: float = USUAL_PHI) -> Array:
    return spread(device.rng, shape, phi, dtype, device.xp)


def matmul_job(device: Device, a: Array, b: Array) -> Job:
    return Job(
        functools.partial(ozaki.matmul, a, b),
        functools.partial(device.xp.matmul, a, b),
        (a, b),
        "bik,bkj->bij" if a.ndim == 3 else "ik,kj->ij",
    )


def random_matmul_job(
    device: Device, kind: str, m: int, n: int, k: int, batch: int = 1, phi: float = USUAL_PHI
) -> Job:
    stack = (batch,) if batch > 1 else ()
    a = random_array(device, (*stack, m, k), DTYPES[kind], phi)
    b = random_array(device, (*stack, k, n), DTYPES[kind], phi)
    return matmul_job(device, a, b)


def gemm_job(device: Device, dtype: Any, size: int, trans_a: int = 0, trans_b: int = 0) -> Job:
    """The BLAS call on square column-major operands."""
    a, b = (random_array(device, (size, size), dtype).T for _ in range(2))
    gemms: dict[str, Callable[..., Array]] = {"f": ozaki.sgemm, "d": ozaki.dgemm, "D": ozaki.zgemm}
    return Job(
        functools.partial(gemms[a.dtype.char], 1.0, a, b, trans_a=trans_a, trans_b=trans_b),
        functools.partial(Cublas(device).gemm, a, b, trans_a, trans_b),
        (a.T if trans_a else a, b.T if trans_b else b),
        conjugate=(trans_a == 2, trans_b == 2),
    )
