"""Adds JAX's calls to the ledger of `ozaki run`, if the process has the preloaded library."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ozaki.arrays.jax_internals import CALLS_SCIPYS_LAPACK
from ozaki.core.layout import Device
from ozaki.core.raw import Raw
from ozaki.hooks.preload import ledger
from ozaki.hooks.preload.estimates import Call
from ozaki.hooks.preload.routines import ROUTINES
from ozaki.hooks.preload.structs import Operand, Outcome, Request, fitted

_ROUTINE_NUMBERS = {name: number for number, name in enumerate(ROUTINES)}
_uncharged_starts: list[int] = []  # These are the nanoseconds of ozaki's start that no call has counted yet.


class Listing(NamedTuple):
    """Holds what the ledger is told of a call that JAX makes itself.

    Its `seconds` are an estimate. Timing it would take a callback on either side, which could change how XLA
    fuses it with its neighbours, and so its last bits.
    """

    repeats: int  # JAX makes the `call` so often, once for each member of a batch.
    call: Call
    outcome: Outcome
    why: str
    seconds: float


def _preloaded_library() -> ctypes.CDLL | None:
    """Returns the preloaded library, or None in a process that lacks it."""
    if "libozaki" not in os.environ.get("LD_PRELOAD", ""):
        return None
    library = ctypes.CDLL(None)
    if not hasattr(library, "ozaki_start_timing"):
        return None
    library.ozaki_set_inside.restype = ctypes.c_bool
    library.ozaki_count.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
    return library


_library = _preloaded_library()


def has_ledger() -> bool:
    """Returns whether a closing table will show this process's calls."""
    return _library is not None and ledger.VARIABLE in os.environ


def note_start(nanoseconds: int) -> None:
    """Notes time that ozaki has taken to start, which the next call adds to the ledger."""
    if has_ledger():
        _uncharged_starts.append(nanoseconds)


def _take_start() -> int:
    """Returns the nanoseconds of ozaki's start that have not been counted yet, and forgets them."""
    total = 0
    with contextlib.suppress(IndexError):
        while True:
            total += _uncharged_starts.pop()
    return total


def request_for(call: Call, device: Device, stream: int) -> Request:
    """Returns the request that this call would have been if the preloaded library had caught it."""
    return Request(
        routine=_ROUTINE_NUMBERS[call.routine],
        type="fdFD".index(call.dtype.char),
        m=call.m,
        n=call.n,
        k=call.k,
        batch=call.batch,
        work=round(call.multiply_adds),
        device=-1 if device is None else device,
        stream=stream,
    )


@contextlib.contextmanager
def timed(request: Request) -> Iterator[None]:
    """Times a block, and counts it with the answer that the request has by then.

    The native calls that the block makes come back through the library, which is told to let them by.
    """
    if not _library:
        yield
        return
    was_inside = _library.ozaki_set_inside(True)
    try:
        _library.ozaki_start_timing(ctypes.byref(request))
        yield
    finally:
        _library.ozaki_set_inside(was_inside)
    is_passed_on = request.outcome < Outcome.NATIVE
    if is_passed_on and request.device < 0 and CALLS_SCIPYS_LAPACK:  # JAX's own call will be counted.
        return
    request.start_nanoseconds = _take_start()
    _library.ozaki_stop_timing(ctypes.byref(request))
    # A row's time also holds the start, which the table takes out again, and JAX's time for what it is given.
    if untimed := request.start_nanoseconds + is_passed_on * request.native_nanoseconds:
        _library.ozaki_count(ctypes.byref(request), 0, untimed)


def add_listing(listing: Listing, device: Device, stream: int, factors: Sequence[Raw]) -> None:
    """Counts a call that JAX makes itself. A dry run may copy the `factors`, which lie by rows."""
    assert _library
    request = request_for(listing.call, device, stream)
    request.outcome, request.why, request.trans_b = listing.outcome, fitted(listing.why), 1
    request.stays_on_host = device is None
    for number, factor in enumerate(factors):
        rows, columns = factor.shape
        request.operands[number] = Operand(
            address=factor.address, leading=columns, rows=rows, columns=columns, row_major=1, is_read=True
        )
    nanoseconds = round(1e9 * listing.seconds / listing.repeats)
    for _ in range(listing.repeats):
        request.start_nanoseconds = _take_start()
        _library.ozaki_count(ctypes.byref(request), 1, nanoseconds + request.start_nanoseconds)
