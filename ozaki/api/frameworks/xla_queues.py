"""Waits for the compiled JAX programs that may still call ozaki back."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import jax
import numpy as np

from ozaki.arrays.jax_internals import plain_settings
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

    A device runs a thread's programs in order, so it is enough to queue one more on each, and wait for it.
    """
    if isinstance(threading.current_thread(), threading._DummyThread):
        return  # One of XLA's own threads would wait for itself.
    # An unused GPU is left alone, because JAX takes most of a GPU's memory at its first use.
    used = [x for x in list(_devices) if (x.memory_stats() or {}).get("peak_bytes_in_use", True)]
    for device in used:
        # The error of an earlier program is left for whoever reads that program's result. The `ValueError`
        # is JAX's refusal to run anything while it traces a `shard_map`.
        with suppress(RuntimeError, ValueError), plain_settings(device):
            _marker_program(device)().block_until_ready()


@atexit.register
def _wait_at_exit() -> None:
    """Does `wait`, and also waits for the results that other threads have queued on the CPU.

    Each thread has its own queue there, and a callback that comes while Python is ending aborts the process.
    """
    wait()
    if any(device.platform == "cpu" for device in list(_devices)):
        for array in jax.live_arrays("cpu"):
            with suppress(RuntimeError):
                array.block_until_ready()


@cache
def _marker_program(device: jax.Device) -> Callable[[], jax.Array]:
    """Returns a function that queues a small program on the device, behind those that are there already."""
    operand = jax.device_put(np.zeros(2**12, "f"), device)  # A smaller program would jump the queue.
    return partial(jax.jit(lambda x: x + x).lower(operand).compile(), operand)
