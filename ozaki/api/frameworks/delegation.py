"""Small products on a GPU are left to PyTorch or JAX, which start cuBLAS sooner than Python can."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ozaki.api.frameworks.pair import MOST_LABELS, Pair, letters, native_report
from ozaki.api.network import Network
from ozaki.arrays.frameworks import common_framework, transforming_framework
from ozaki.arrays.library import Framework, TypeAndDevice
from ozaki.core.cache import cached
from ozaki.core.layout import Sizes
from ozaki.core.settings import Settings
from ozaki.report import Report, overheard, publish, reports_wanted

Planner: TypeAlias = Callable[[Sizes, Sizes], Network | None]


class _Delegated(NamedTuple):
    product: Callable[[Any, Any], Any]
    report: Report
    with_derivatives: bool  # whether their products would be native too


def attempt(plan: Network | Planner, operands: Sequence[Any], settings: Settings) -> Any:
    """The framework's own product of two operands, or None if we must make it."""
    a, b = operands
    framework = common_framework(type(a), type(b))
    if not (framework and settings.workspace is None and (placed := framework.placed(a, b))):
        return None
    if not (found := cached(_delegated, framework, plan, a.shape, b.shape, placed, settings)):
        return None
    if (is_recorded := reports_wanted()) or not found.with_derivatives:
        if transforming_framework(
            a, b
        ):  # its derivatives and later runs would be the framework's too, and unreported
            return None
        if is_recorded:
            publish(found.report)
    return found.product(a, b)


def _delegated(
    framework: Framework,
    plan: Network | Planner,
    a: Sizes,
    b: Sizes,
    placed: TypeAndDevice,
    settings: Settings,
) -> _Delegated | None:
    if not (planned := plan(tuple(a), tuple(b)) if callable(plan) else plan):
        return None
    (dtype, device), terms = placed, planned.terms
    if any(None in term or len({*term}) < len(term) for term in terms) or len(planned.sizes) > MOST_LABELS:
        return None
    letter = letters(planned.sizes)
    left, right, out = ("".join(letter[label] for label in term) for term in (*terms, planned.output))
    pair, a, b = Pair(left, right, out, dtype, 1, settings), tuple(a), tuple(b)
    if not (report := native_report(pair, a, b, device)):
        return None
    (of_a, _), (of_b, _), result = pair.transposed(0), pair.transposed(1), pair.shape(a, b)
    derivatives = native_report(of_a, result, b, device), native_report(of_b, a, result, device)
    return _Delegated(cached(framework.product, left, right, out), report, all(derivatives))


def compute(framework: Framework, pair: Pair, a: Any, b: Any) -> Any:
    """What a framework's operator does with arrays that hold their data."""
    placed = framework.placed(a, b)
    is_ordinary = placed and placed[0] == pair.dtype and not (pair.has_buffer or transforming_framework(a, b))
    report = placed and is_ordinary and cached(native_report, pair, tuple(a.shape), tuple(b.shape), placed[1])
    with overheard():
        if not report:
            return pair.run(a, b)
        if reports_wanted():
            publish(report)
    return cached(framework.product, *pair[:3])(a, b)
