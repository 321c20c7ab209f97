"""Creates and reads the ledger, which is the memory in which the processes of a run count their calls.

It is shared, so that no way of ending loses a count. It is an anonymous file, which they open among
`ozaki run`'s descriptors, so it cannot outlive them.
"""

import ctypes
import os
import secrets
import time
from typing import NamedTuple

from ozaki.hooks.preload.structs import Ledger, Row

VARIABLE = "OZAKI_LEDGER"


class Account(NamedTuple):
    """Holds what a ledger says when the run is over."""

    rows: list[Row]
    processes: int
    seconds: float  # This is for how long the processes lived, summed.


def create() -> tuple[int, str]:
    """Returns a new ledger's descriptor, and the value of `VARIABLE` by which c/ledger.c finds it."""
    name = f"ozaki-{secrets.token_hex(8)}"
    file = os.memfd_create(name)
    os.fchmod(file, 0o600)
    os.posix_fallocate(file, 0, ctypes.sizeof(Ledger))
    return file, f"{name}/proc/{os.getpid()}/fd/{file}"


def read(file: int) -> Account:
    """Returns the counts in the ledger that has this descriptor."""
    ledger = Ledger.from_buffer_copy(os.pread(file, ctypes.sizeof(Ledger), 0))
    # A process that was killed, or left by _exit, counts as alive until now.
    seconds = ledger.lifetimes / 1e6 + (ledger.started - ledger.ended) * time.monotonic()
    rows = [row for row in (*ledger.of_any_shape, *ledger.by_shape) if row.calls]
    return Account(rows, ledger.started, seconds)
