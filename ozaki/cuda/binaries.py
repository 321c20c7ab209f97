"""The machine code that this process has, and the threads that compile together what it lacks.

The threads last only while someone waits for them, so none is at work when a call has returned.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import TypeAlias

from ozaki.core.context import KernelError
from ozaki.cuda import compiler
from ozaki.cuda.variants import Variant
from ozaki.planning.dispatch import HOST_CORES

# This is a variant's machine code, or else the compiler's message.
Outcome: TypeAlias = bytes | str

_SLOWEST_SOURCES = "repair", "multiply_hopper", "multiply_ampere"
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

# The keys are variants with their architectures. Failures are kept too, as NVRTC takes seconds to repeat one.
_outcomes: dict[tuple[Variant, str], Outcome] = {}
_waits: list[float] = []
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_waits.clear)


def seconds_waited() -> float:
    """Returns for how long this process's calls have waited for the compiler, summed over its threads.

    That includes waiting for another process that was compiling the same kernel, but not reading the cache.
    """
    return math.fsum(_waits)


def machine_code(variant: Variant, architecture: str) -> bytes:
    """Returns a variant's machine code, or raises `KernelError` if it does not compile."""
    obtain([variant], architecture)
    outcome = _outcomes[variant, architecture]
    if isinstance(outcome, str):
        raise KernelError(outcome)
    return outcome


def obtain(needed: Iterable[Variant], architecture: str, likely: Iterable[Variant] = ()) -> None:
    """Compiles together those of the `needed` variants that are not cached, for `machine_code` to return.

    Cores that this leaves idle take the first of the `likely` variants, which are not read otherwise.
    """
    missing = [variant for variant in dict.fromkeys(needed) if not _is_at_hand(variant, architecture)]
    if not missing:
        return
    began = time.perf_counter()
    try:
        cores = usable_cores()
        for variant in likely:
            if len(missing) >= cores:
                break
            if variant not in missing and not _is_at_hand(variant, architecture):
                missing.append(variant)
        missing.sort(key=lambda variant: variant.source not in _SLOWEST_SOURCES)
        for variant, outcome in compile_together(missing, architecture, cores).items():
            _outcomes[variant, architecture] = outcome
    finally:
        _waits.append(time.perf_counter() - began)


def _is_at_hand(variant: Variant, architecture: str) -> bool:
    """Returns whether this process has a variant's outcome, after looking for it in the cache on disk."""
    if (variant, architecture) not in _outcomes and (binary := compiler.stored(*variant, architecture)):
        _outcomes[variant, architecture] = binary
    return (variant, architecture) in _outcomes


def compile_together(
    variants: Sequence[Variant],
    architecture: str,
    most_threads: int,
    on_progress: Callable[[int], None] = lambda done: None,
) -> dict[Variant, Outcome]:
    """Compiles different variants into the cache, starting them in order, and returns their outcomes.

    `on_progress` is told how many are done. An interrupt drops those that have not been started.
    """
    waiting = deque(variants)
    finished: SimpleQueue[tuple[Variant, Outcome | Exception]] = SimpleQueue()

    def work() -> None:
        with contextlib.suppress(IndexError):  # This means that nothing is waiting.
            while True:
                variant = waiting.popleft()
                try:
                    finished.put((variant, compiler.cubin(*variant, architecture)))
                except Exception as error:
                    finished.put((variant, str(error) if isinstance(error, KernelError) else error))

    outcomes: dict[Variant, Outcome] = {}
    try:
        threads = _start_threads(work, min(most_threads, len(variants)))
        if not threads:
            work()
        for done in range(1, len(variants) + 1):
            variant, outcome = finished.get()
            if isinstance(outcome, Exception):
                raise outcome
            outcomes[variant] = outcome
            on_progress(done)
    finally:
        waiting.clear()
    for thread in threads:
        thread.join()
    return outcomes


def _start_threads(work: Callable[[], None], count: int) -> list[threading.Thread]:
    """Starts up to so many threads, and returns them. Python may refuse to start any, as it does at exit.

    A `ThreadPoolExecutor` would refuse all work once the main thread has ended.
    """
    threads: list[threading.Thread] = []
    with contextlib.suppress(RuntimeError):
        while len(threads) < count and not sys.is_finalizing():
            # After an interrupt, Python must wait for them. NVRTC would otherwise be torn down while it runs.
            thread = threading.Thread(target=work, name="ozaki compiler", daemon=False)
            thread.start()
            threads.append(thread)
    return threads


def usable_cores() -> int:
    """Returns how many cores this process can keep busy. A container's quota may be less than it sees."""
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # With no limit, the quota is the word "max".
        return HOST_CORES
    return min(math.ceil(quota / period), HOST_CORES)
