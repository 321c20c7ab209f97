"""Time calls of ozaki's functions without making them wait for the GPU."""

from __future__ import annotations

import functools
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ozaki.core.layout import on_gpu
from ozaki.core.settings import process_lock
from ozaki.report import Report, record

_MOST_IN_FLIGHT = 1024


@dataclass(frozen=True, slots=True)
class _Call:
    reports: list[Report]
    host_seconds: float
    start: Any  # CUDA events on the caller's stream
    end: Any


class Stopwatch:
    """Hands each call's reports and seconds to `finished`, one call at a time, once its work is done."""

    def __init__(self, finished: Callable[[list[Report], float], None]) -> None:
        self._finished = finished
        self._in_flight: deque[_Call] = deque()

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            stream = _stream_to_time(*args, *kwargs.values())
            start = None if stream is None else stream.record(sys.modules["cupy"].cuda.Event())
            began = time.perf_counter()
            with record() as reports:
                result = function(*args, **kwargs)
            seconds = time.perf_counter() - began
            with process_lock:
                if stream is None:
                    self._finished(reports, seconds)
                else:
                    end = stream.record(sys.modules["cupy"].cuda.Event())
                    self._in_flight.append(_Call(reports, seconds, start, end))
                    self._collect(leaving=_MOST_IN_FLIGHT)
            return result

        return timed

    def finish(self) -> None:
        with process_lock:
            self._collect(leaving=0)

    def _collect(self, leaving: int) -> None:
        while len(self._in_flight) > leaving:
            call = self._in_flight.popleft()
            call.end.synchronize()  # in mid-run this call is a thousand back, and long over
            gpu_seconds = sys.modules["cupy"].cuda.get_elapsed_time(call.start, call.end) / 1000
            self._finished(call.reports, max(call.host_seconds, gpu_seconds))


def _stream_to_time(*arguments: object) -> Any:
    """The stream on which a call's work may outlast it, or None if the host's clock will do."""
    if not any(map(on_gpu, arguments)):
        return None
    stream = sys.modules["cupy"].cuda.get_current_stream()
    return None if stream.ptr and stream.is_capturing() else stream
