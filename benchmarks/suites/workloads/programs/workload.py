"""What each program in this folder builds. None of them imports ozaki."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # This is a PyTorch tensor or a JAX array.


class Workload(NamedTuple):
    step: Callable[[], Any]  # This is the work that is timed.
    residual: Callable[[Any], float]  # It takes the result of the step, as `answer` does.
    answer: Callable[[Any], Array]  # It gives a few numbers, on which runs with and without ozaki must agree.
    tolerance: float = 1e-10  # This is for the residual.


def relative_error(found: Array, expected: Array) -> float:
    return float((abs(found - expected) ** 2).sum() / (abs(expected) ** 2).sum()) ** 0.5


def worst(*errors: float) -> float:
    """Returns the largest error, or NaN if any is NaN."""
    return max(errors, key=lambda error: (error != error, error))
