"""Tells the user, once in each process, that ozaki has had to give up on a call of JAX's."""

import os
import sys

_warned_in: set[int] = set()


def warn_once(message: str) -> None:
    """Writes a process's first warning to standard error. One from `warnings` could be made an error."""
    if os.getpid() not in _warned_in and sys.stderr:
        _warned_in.add(os.getpid())
        print("ozaki: warning:", message.splitlines()[0], file=sys.stderr)
