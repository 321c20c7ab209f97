"""Creates and reads the ledger, which is the memory in which the processes of a run count their calls.

It is shared, so that no way of ending loses a count. It is an anonymous file, which they open among
`ozaki run`'s descriptors, so it cannot outlive them.
"""

import ctypes
import math
import os
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ozaki.api.arguments import TYPES
from ozaki.hooks.preload.shared_memory import anonymous_file
from ozaki.hooks.preload.structs import (
    NOT_ARRIVED,
    SAMPLE_BYTES,
    SAMPLE_ROWS,
    SAMPLES,
    SAMPLES_START,
    Ledger,
    Row,
)

VARIABLE = "OZAKI_LEDGER"
Factors: TypeAlias = NDArray[np.inexact]  # The axes are the two factors, their rows, and their columns.


class Sample(NamedTuple):
    """Holds a few rows of the factors of one call."""

    key: int  # This is the key of the call's row.
    call: int  # This is the call's number in that row, from 1.
    factors: Factors


class Account(NamedTuple):
    """Holds what a ledger says when the run is over."""

    rows: list[Row]
    processes: int
    seconds: float  # This is for how long the processes lived, summed.
    samples: Sequence[Sample] = ()


def create(with_samples: bool = False) -> tuple[int, str]:
    """Returns a new ledger's descriptor, and the value of `VARIABLE` by which c/ledger.c finds it."""
    name = f"ozaki-{secrets.token_hex(8)}"
    file = anonymous_file(name)
    os.posix_fallocate(file, 0, ctypes.sizeof(Ledger))
    if with_samples:  # Their pages take no memory until they are written.
        os.ftruncate(file, SAMPLES_START + SAMPLES * SAMPLE_BYTES)
    return file, f"{name}/proc/{os.getpid()}/fd/{file}"


def read(file: int) -> Account:
    """Returns the counts and the samples in the ledger that has this descriptor."""
    ledger = Ledger.from_buffer_copy(os.pread(file, ctypes.sizeof(Ledger), 0))
    # A process that was killed, or left by _exit, counts as alive until now.
    seconds = ledger.lifetimes / 1e6 + (ledger.started - ledger.ended) * time.monotonic()
    rows = [row for row in (*ledger.of_any_shape, *ledger.by_shape) if row.calls]
    return Account(rows, ledger.started, seconds, list(_whole_samples(file, ledger, rows)))


def _whole_samples(file: int, ledger: Ledger, rows: list[Row]) -> Iterator[Sample]:
    """Yields the samples that had arrived when their processes ended."""
    types = {row.key: TYPES[row.name.decode()[0]] for row in rows}
    for number, header in enumerate(ledger.samples):
        if header.columns and header.key in types:
            dtype, shape = types[header.key], (2, SAMPLE_ROWS, header.columns)
            values = os.pread(file, math.prod(shape) * dtype.itemsize, SAMPLES_START + number * SAMPLE_BYTES)
            if int.from_bytes(values[-4:], sys.byteorder) != NOT_ARRIVED:
                yield Sample(header.key, header.call, np.frombuffer(values, dtype).reshape(shape))
