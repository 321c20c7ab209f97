"""Time calls of ozaki's functions without making them wait for the GPU."""

import functools
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ozaki.core.layout import on_gpu
from ozaki.hooks.redirection import patch_lock
from ozaki.report import Report, record

_MOST_IN_FLIGHT = 1024


class Stopwatch:
    """Hands each call's reports and seconds to `finished`, one call at a time, once its work is done."""

    def __init__(self, finished: Callable[[list[Report], float], None]) -> None:
        self._finished = finished
        self._in_flight: deque[tuple[Any, ...]] = deque()  # reports, the host's seconds, two CUDA events

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            stream = _stream_to_time(*args, *kwargs.values())
            start = None if stream is None else stream.record(sys.modules["cupy"].cuda.Event())
            began = time.perf_counter()
            with record() as reports:
                result = function(*args, **kwargs)
            seconds = time.perf_counter() - began
            with patch_lock:
                if stream is None:
                    self._finished(reports, seconds)
                else:
                    end = stream.record(sys.modules["cupy"].cuda.Event())
                    self._in_flight.append((reports, seconds, start, end))
                    self.finish(leaving=_MOST_IN_FLIGHT)
            return result

        return timed

    def finish(self, leaving: int = 0) -> None:
        with patch_lock:
            while len(self._in_flight) > leaving:
                reports, seconds, start, end = self._in_flight.popleft()
                end.synchronize()  # in mid-run this call is a thousand back, and long over
                on_device = sys.modules["cupy"].cuda.get_elapsed_time(start, end) / 1000
                self._finished(reports, max(seconds, on_device))


def _stream_to_time(*arguments: object) -> Any:
    """The stream on which a call's work may outlast it, or None if the host's clock will do."""
    if not any(map(on_gpu, arguments)):
        return None
    stream = sys.modules["cupy"].cuda.get_current_stream()
    return None if stream.ptr and stream.is_capturing() else stream
