"""The step for a result that NumPy or CuPy computes, because it is no product of an emulated type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from ozaki.api import exact
from ozaki.api.call_plan import CallData, Signature
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import Array, DType, Sizes
from ozaki.report import Report, publish, reports_wanted


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """Computes a call's whole result, activation(alpha·function(xp, *operands) + beta·out), as one step."""

    function: Callable[..., Array]
    operand_names: Sequence[str]
    dtype: DType
    product_sizes: Sequence[Sizes]  # These are the batch, m, n and k of each product, for the reports.
    term_count: int  # So many terms are summed or scaled in floating point.
    activation: Activation | None = None

    def __call__(self, call: CallData) -> None:
        """Computes the result, writes it to the call's `out`, and publishes the reports."""

        def evaluate(xp: ModuleType, *arrays: Array) -> Array:
            """Returns the result before its activation. The old `out` follows the operands if it is read."""
            result = self.function(xp, *arrays[: len(self.operand_names)])
            return scaled_sum(result, call.alpha, call.beta, arrays[-1])

        xp = call.signature.context.xp
        arrays = [call.read(name) for name in self.operand_names]
        if call.beta:
            arrays.append(call.read("out"))
        if call.signature.settings.accuracy == "exact" and self.dtype.kind in "fc" and self.term_count:
            result = exact.by_rationals(evaluate, arrays, self.dtype, self.term_count)
        else:
            result = evaluate(xp, *arrays)
        # Without this type, a result that is one Python number would become one of NumPy's.
        forced_type = object if self.dtype.hasobject else None
        result = activated(xp, xp.asarray(result, forced_type), self.activation)
        call.write("out", xp.asarray(result, forced_type))
        if reports_wanted():
            for report in self.reports(call.signature):
                publish(report)

    def reports(self, signature: Signature) -> list[Report]:
        """Returns a report for each product, which says that it is native because of its type."""
        return [
            Report(
                method="native",
                device="cpu" if signature.context.device is None else "cuda",
                shape=(m, n, k),
                batch=batch,
                dtype=self.dtype,
                accuracy=signature.settings.accuracy,
                int8_gemms=0,
                bits=None,
                bound=None,
                native_entries=batch * m * n,
                workspace=0,
                reason=f"{self.dtype} is not emulated",
            )
            for batch, m, n, k in self.product_sizes
        ]


def scaled_sum(result: Array, alpha: complex, beta: complex, out: Array) -> Array:
    """Returns alpha·result + beta·out. Nothing is multiplied by 1, and `out` is not read if beta is 0."""
    if alpha != 1:
        result = alpha * result
    if beta == 0:
        return result
    return result + (out if beta == 1 else beta * out)
