"""The parts of a call that an array library computes itself: NumPy, CuPy, PyTorch or JAX."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ozaki.api import exact
from ozaki.api.call_plan import CallData, Signature
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import DType, Sizes
from ozaki.report import Report, publish, reports_wanted


class Whole(NamedTuple):
    """A step that makes the whole result: activation(alpha · function(xp, *operands) + beta · out)."""

    function: Callable[..., Any]
    operands: Sequence[str]
    dtype: DType
    products: Sequence[Sizes]  # the batch, m, n and k of each
    terms: int  # that are summed or scaled in floating point
    activation: Activation | None = None

    def __call__(self, call: CallData) -> None:
        def evaluate(xp: ModuleType, *arrays: Any) -> Any:
            result = self.function(xp, *arrays[: len(self.operands)])
            return scaled_sum(result, call.alpha, call.beta, arrays[-1])

        xp, names = call.signature.context.xp, (*self.operands, *["out"] * bool(call.beta))
        arrays = list(map(call.read, names))
        if call.signature.settings.accuracy == "exact" and self.dtype.kind in "fc" and self.terms:
            result = exact.by_rationals(evaluate, arrays, self.dtype, self.terms)
        else:
            result = evaluate(xp, *arrays)
        kind = object if self.dtype.hasobject else None  # or a Python number would become NumPy's
        call.write("out", xp.asarray(activated(xp, xp.asarray(result, kind), self.activation), kind))
        for made in self.reports(call.signature) if reports_wanted() else ():
            publish(made)

    def reports(self, signature: Signature) -> list[Report]:
        where, accuracy = "cpu" if signature.context.device is None else "cuda", signature.settings.accuracy
        dtype, why = self.dtype, f"{self.dtype} is not emulated"
        return [
            Report("native", where, (m, n, k), count, dtype, accuracy, 0, None, None, count * m * n, 0, why)
            for count, m, n, k in self.products
        ]


def scaled_sum(result: Any, alpha: complex, beta: complex, out: Any) -> Any:
    """alpha·result + beta·out. A factor of 1 multiplies nothing."""
    result = result if alpha == 1 else alpha * result
    return result if beta == 0 else result + (out if beta == 1 else beta * out)
