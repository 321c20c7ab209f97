"""Claims on files of the cache, by which threads and processes avoid doing the same work twice.

A claim only saves time. Whoever cannot get one may do the work anyway, and nothing goes wrong.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_POLLING_SECONDS = 0.01


@contextlib.contextmanager
def claimed(path: Path, patience: float) -> Iterator[bool]:
    """Claims a file for a block, after creating it if it is missing. Raises `OSError` if it is unwritable.

    The block is given False if someone else has kept the claim for `patience` seconds. That holder may be a
    process that is stopped, or starved of time. A claim ends with its process.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        claimant, deadline = os.getpid(), time.monotonic() + patience
        while not (is_ours := _try_to_lock(file)) and time.monotonic() < deadline:
            time.sleep(_POLLING_SECONDS)
        try:
            yield is_ours
        finally:
            # Closing would not end the lock while a child that was forked meanwhile shares the open file.
            if sys.platform != "win32" and os.getpid() == claimant:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)


def _try_to_lock(file: BinaryIO) -> bool:
    """Locks a file, and returns False if someone else has. Where there are no locks, it returns True."""
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some clusters mount their file systems without locks.
        return not isinstance(error, BlockingIOError)
    return True
