"""Wall-clock time of whole calls."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from validation.device import Device


def seconds_per_call(call: Callable[[], object], device: Device, count: int = 1) -> float:
    device.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    device.synchronize()
    return (time.perf_counter() - start) / count


def sustained(call: Callable[[], object], device: Device, duration: float) -> float:
    """Seconds per call in the second half of `duration` seconds of calls back to back.

    The first half brings the card to its power limit: one call on a cool card flatters it by a fifth.
    `call` should have run before, so that nothing is left to compile.
    """
    calls, elapsed = 1, seconds_per_call(call, device)
    if elapsed >= duration:
        return elapsed
    while elapsed < duration / 2:
        count = math.ceil((duration / 2 - elapsed) * calls / elapsed)
        elapsed += count * seconds_per_call(call, device, count)
        calls += count
    return seconds_per_call(call, device, calls)
