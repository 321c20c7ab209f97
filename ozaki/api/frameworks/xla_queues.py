"""Waits for the compiled JAX programs that may still call ozaki back."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import jax
import numpy as np

from ozaki.core.layout import Device

_devices: set[jax.Device] = set()  # Programs that call ozaki back may run on these devices.
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_devices.clear)  # A child has no threads of XLA's to wait for.


def watch(platform: str) -> Device:
    """Makes `wait` cover the devices of a platform, "cpu" or "cuda". Returns the first, to plan for."""
    devices = jax.local_devices(backend=platform)
    _devices.update(devices)
    return None if platform == "cpu" else devices[0].local_hardware_id


def wait() -> None:
    """Waits until the products that XLA has queued have run and been reported.

    A device runs its programs in order, so it is enough to queue one more on each, and to wait for those.
    """
    if isinstance(threading.current_thread(), threading._DummyThread):
        return  # One of XLA's own threads would wait for itself.
    # An unused GPU is left alone, because JAX takes most of a GPU's memory at its first use.
    used = [x for x in list(_devices) if (x.memory_stats() or {}).get("peak_bytes_in_use", True)]
    # The error of an earlier program is left for whoever reads that program's result.
    with jax.ensure_compile_time_eval(), suppress(RuntimeError):
        jax.block_until_ready([_marker_program(device)() for device in used])


@cache
def _marker_program(device: jax.Device) -> Callable[[], jax.Array]:
    """Returns a function that queues a small program on the device, behind those that are there already."""
    operand = jax.device_put(np.zeros(2**12, "f"), device)  # A smaller program would jump the queue.
    return partial(jax.jit(lambda x: x + x).lower(operand).compile(), operand)
