"""The parts of a call that an array library computes itself: NumPy, CuPy, PyTorch or JAX."""

import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ozaki import report
from ozaki.api import exact
from ozaki.api.recipe import Call, Given
from ozaki.core.job import Activation
from ozaki.core.layout import DType, Sizes
from ozaki.report import Report

_SPECIAL = {"numpy": "scipy.special", "cupy": "cupyx.scipy.special", "jax.numpy": "jax.scipy.special"}


class Whole(NamedTuple):
    """A step that makes the whole result: activation(alpha · function(xp, *operands) + beta · out)."""

    function: Callable[..., Any]
    operands: Sequence[str]
    dtype: DType
    products: Sequence[Sizes]  # the batch, m, n and k of each
    terms: int  # that are summed or scaled in all
    activation: Activation | None = None

    def __call__(self, call: Call) -> None:
        def evaluate(xp: ModuleType, *arrays: Any) -> Any:
            return scaled_sum(
                self.function(xp, *arrays[: len(self.operands)]), call.alpha, call.beta, arrays[-1]
            )

        xp, arrays = (
            call.given.site.xp,
            [call.read(name) for name in (*self.operands, *["out"] * bool(call.beta))],
        )
        if call.given.settings.accuracy == "exact" and self.dtype.kind in "fc" and self.terms:
            result = xp.asarray(exact.by_rationals(evaluate, arrays, self.dtype, self.terms))
        else:
            result = evaluate(xp, *arrays)
        call.write("out", activated(xp, result, self.activation))
        for made in self.reports(call.given) if report.wanted() else ():
            report.publish(made)

    def reports(self, given: Given) -> list[Report]:
        where, accuracy = "cpu" if given.site.device is None else "cuda", given.settings.accuracy
        reason = f"{self.dtype} is not emulated"
        return [
            Report(
                "native",
                where,
                (m, n, k),
                batch,
                self.dtype,
                accuracy,
                0,
                None,
                None,
                batch * m * n,
                0,
                reason,
            )
            for batch, m, n, k in self.products
        ]


def scaled_sum(result: Any, alpha: complex, beta: complex, out: Any) -> Any:
    """alpha·result + beta·out. A factor of 1 multiplies nothing."""
    result = result if alpha == 1 else alpha * result
    return result if beta == 0 else result + (out if beta == 1 else beta * out)


def activated(library: ModuleType, result: Any, activation: Activation | None) -> Any:
    if activation is None:
        return result
    if library.__name__ == "torch":
        if result.is_complex():
            raise ValueError(f"{activation} needs a real result, but this one is {result.dtype}")
        return getattr(library.nn.functional, activation)(result)
    if activation == "relu":
        return library.maximum(result, library.zeros_like(result))
    erf, scaled = importlib.import_module(_SPECIAL[library.__name__]).erf, result * math.sqrt(0.5)
    return (0.5 * result * (1 + erf(scaled))).astype(scaled.dtype)
