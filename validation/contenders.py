"""The ways to multiply that the suite sets side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ozaki
from validation import cublas
from validation.device import Array, Device
from validation.promises import Accuracy

SCHEMES = ("ozaki2", "ozaki1")


@dataclass(frozen=True)
class Contender:
    method: str  # one of ozaki's, "blas" for the array library's own product, or "cuBLAS" for its emulation
    accuracy: Accuracy = "entrywise"

    @property
    def label(self) -> str:
        if self.method == "blas":
            return "native"
        if isinstance(self.accuracy, int):
            return f"{self.method} {self.accuracy} bits"
        return "cuBLAS automatic" if self.is_peer else f"{self.method} {self.accuracy}"

    @property
    def is_peer(self) -> bool:
        """A peer is shown for comparison, and held to no promise."""
        return self.method == "cuBLAS"

    @property
    def is_default(self) -> bool:
        return self.method in ("auto", *SCHEMES) and self.accuracy == "entrywise"

    def on(self, device: Device) -> Callable[[Array, Array], Array]:
        if self.method == "blas":
            return device.xp.matmul
        if self.is_peer:
            bits = self.accuracy if isinstance(self.accuracy, int) else None
            return cublas.EmulatingCublas(device, bits).matmul
        options: dict[str, Any] = {"method": self.method, "accuracy": self.accuracy, "device": device.kind}
        return functools.partial(ozaki.matmul, **options)


NATIVE = Contender("blas")


def line_up(device: Device, bit_counts: Iterable[int]) -> tuple[Contender, ...]:
    """Native first, then each scheme at each accuracy, then cuBLAS's emulation where there is one."""
    bit_counts = tuple(bit_counts)
    accuracies: tuple[Accuracy, ...] = ("entrywise", "normwise", "exact", *bit_counts)
    contenders = [NATIVE, Contender("auto")]
    contenders += [Contender(scheme, accuracy) for scheme in SCHEMES for accuracy in accuracies]
    if device.is_gpu and cublas.has_emulation():
        contenders += [Contender("cuBLAS"), *(Contender("cuBLAS", bits) for bits in bit_counts)]
    return tuple(contenders)
