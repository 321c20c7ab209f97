"""Leaves small native products on a GPU to PyTorch or JAX, which start cuBLAS sooner than ozaki can."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from ozaki.api.frameworks.forecast import native_report
from ozaki.api.frameworks.pair import MOST_LABELS, Pair, assign_letters, spelled
from ozaki.api.network import Network
from ozaki.arrays.frameworks import common_framework, transforming_framework
from ozaki.arrays.library import Framework, TypeAndDevice
from ozaki.core.cache import cached
from ozaki.core.layout import Array, Sizes
from ozaki.core.settings import Settings
from ozaki.report import Report, overheard, publish, reports_wanted

# Such a function returns the network for operands of two shapes, or None if it must not be delegated.
NetworkForShapes: TypeAlias = Callable[[Sizes, Sizes], Network | None]


class _Delegation(NamedTuple):
    """Holds the framework's own function for a product, and the report to publish when it is used."""

    product: Callable[[Array, Array], Array]
    report: Report
    has_native_derivatives: bool  # The two products that give its gradients would be native too.


def attempt(network: Network | NetworkForShapes, a: Array, b: Array, settings: Settings) -> Array | None:
    """Returns the framework's own product of two operands, or None if ozaki must make the product."""
    framework = common_framework(type(a), type(b))
    if not framework or settings.workspace is not None:
        return None
    type_and_device = framework.placed(a, b)
    if not type_and_device:
        return None
    delegation = cached(_plan_delegation, framework, network, a.shape, b.shape, type_and_device, settings)
    if not delegation:
        return None
    is_recorded = reports_wanted()
    # Under a transformation, the framework would also make the derivatives and any later runs. Those would
    # all be native, and would go unreported.
    if (is_recorded or not delegation.has_native_derivatives) and transforming_framework(a, b):
        return None
    if is_recorded:
        publish(delegation.report)
    return delegation.product(a, b)


def _plan_delegation(
    framework: Framework,
    network: Network | NetworkForShapes,
    a: Sizes,
    b: Sizes,
    type_and_device: TypeAndDevice,
    settings: Settings,
) -> _Delegation | None:
    """Returns how the framework makes the product of operands with these shapes, or None if it may not."""
    a, b = tuple(a), tuple(b)  # PyTorch's shapes are a subclass of tuple.
    planned = network(a, b) if callable(network) else network
    if not planned or len(planned.sizes) > MOST_LABELS:
        return None
    # A `Pair` cannot express an ignored axis or a diagonal.
    if any(None in term or len(set(term)) < len(term) for term in planned.terms):
        return None
    dtype, device = type_and_device
    letters = assign_letters(planned.sizes)
    left, right, out = (spelled(labels, letters) for labels in (*planned.labels, planned.output))
    pair = Pair(left, right, out, dtype, alpha=1, settings=settings)
    report = native_report(pair, a, b, device)
    if not report:
        return None
    result = pair.result_shape(a, b)
    a_gradient, _index = pair.transposed(0)
    b_gradient, _index = pair.transposed(1)
    gradient_reports = (
        native_report(a_gradient, result, b, device),
        native_report(b_gradient, a, result, device),
    )
    return _Delegation(cached(framework.product, left, right, out), report, all(gradient_reports))


def compute(framework: Framework, pair: Pair, a: Array, b: Array) -> Array:
    """Returns the value of ozaki's operator for arrays that hold their data.

    The framework makes the product if it is sure to be native, and ozaki makes it otherwise.
    """
    report = None
    if type_and_device := framework.placed(a, b):
        dtype, device = type_and_device
        if dtype == pair.dtype and not pair.has_buffer and not transforming_framework(a, b):
            report = cached(native_report, pair, tuple(a.shape), tuple(b.shape), device)
    with overheard():
        if not report:
            return pair.run(a, b)
        if reports_wanted():
            publish(report)
    return cached(framework.product, pair.left, pair.right, pair.out)(a, b)
