"""Times a calculation by repeating it, so that compiling is never part of the time."""

import itertools
import statistics
from collections.abc import Callable
from types import ModuleType

import numpy as np

from apps.common.device import clock

# A GPU is faster for its first few tenths of a second, until it meets its power limit.
SUSTAIN_SECONDS = 0.7
CPU_SECONDS = 0.1  # On a CPU, repeating only evens out the noise in short calculations.


def seconds_to_repeat(calculation: Callable[[], object], xp: ModuleType) -> float:
    """Repeats a calculation back to back, at least once, and returns the median time of the later half.

    The caller must have made the same calculation on the same data before. Which kernels ozaki needs depends
    on the data but not on earlier calls, so a repeat needs only those that are loaded already. The same holds
    for the kernels of CuPy and cuBLAS.
    """
    least_seconds = CPU_SECONDS if xp is np else SUSTAIN_SECONDS
    times = [clock(xp)]
    while len(times) == 1 or times[-1] - times[0] < least_seconds:
        calculation()
        times.append(clock(xp))
    durations = [end - start for start, end in itertools.pairwise(times)]
    return statistics.median(durations[len(durations) // 2 :])
