"""The functions that a compiled JAX program calls back, with its buffers and its stream."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence

import numpy as np

from ozaki.api.frameworks.xla_callbacks import ExecutionContext, gpu_address, keeping_subnormals
from ozaki.api.frameworks.xla_worker import DLPACK_CPU
from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.cache import cached
from ozaki.core.context import address_of
from ozaki.core.layout import Array, Device, Layout
from ozaki.core.library import Library
from ozaki.core.raw import Raw
from ozaki.core.settings import Settings
from ozaki.cuda import availability
from ozaki.hooks.preload import handling, notes
from ozaki.hooks.preload.structs import Outcome, Request
from ozaki.hooks.xla import counting
from ozaki.hooks.xla.routine import Buffers, XlaRoutine
from ozaki.hooks.xla.warning import warn_once
from ozaki.linalg.decomposition import HandOver
from ozaki.linalg.task import must_emulate
from ozaki.report import FallbackWarning, record

_NATIVE = Settings(method="native")
_DONE = np.ones(1, np.int32)


def compute(
    routine: XlaRoutine,
    settings: Settings,
    xla_context: ExecutionContext,
    outputs: Sequence[Array],
    *inputs: Array,
) -> None:
    """Computes a product or a solve. If that fails with its inputs intact, it starts again natively."""
    with _serving(routine, settings, xla_context, inputs, outputs) as (buffers, request):
        if failure := _try(routine, settings, buffers, request):
            warn_once(f"JAX's {routine.operation.name} was computed natively: {failure}")
            _run(routine, _NATIVE, buffers, request)


def attempt(
    routine: XlaRoutine,
    settings: Settings,
    xla_context: ExecutionContext,
    outputs: Sequence[Array],
    *inputs: Array,
) -> None:
    """Computes a decomposition and sets a flag, or leaves the flag clear for JAX to compute it.

    The flag is both the first input and the first output.
    """
    with _serving(routine, settings, xla_context, inputs[1:], outputs[1:]) as (buffers, request):
        if not (failure := _try(routine, settings, buffers, request)):
            buffers.context.upload(_raw(outputs[0], buffers.context.device, buffers.library).address, _DONE)
        elif request.outcome == Outcome.FAILED or request.forced:
            warn_once(f"JAX's {routine.operation.name} was left to JAX: {failure}")


@contextlib.contextmanager
def _serving(
    routine: XlaRoutine,
    settings: Settings,
    xla_context: ExecutionContext,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
) -> Iterator[tuple[Buffers, Request]]:
    """Sets the thread up for one call, and counts the call with the answer that its request gets."""
    device = _device_of(outputs[0])
    stream = 0 if device is None else xla_context.stream
    request = counting.request_for(routine.call, device, stream)
    request.forced = must_emulate(routine.call.dtype, settings)
    with keeping_subnormals(), _library(device, stream) as library:
        context = cached(library.context, device)
        read, written = ([_raw(each, device, library) for each in some] for some in (inputs, outputs))
        with context.entered(), counting.timed(request):
            yield Buffers(read, written, library, context), request
            if device is not None:
                profile = availability.card(device).profile
                request.native_nanoseconds = round(1e9 * routine.library_seconds(profile))


def _try(routine: XlaRoutine, settings: Settings, buffers: Buffers, request: Request) -> str:
    """Runs a call, and returns why it gave up if it did, or else "".

    It raises if an input has been spoiled, or if the options or the program's filters of warnings ask for an
    error in place of a fallback.
    """
    fatal: list[Exception] = []

    def work() -> None:
        try:
            _run(routine, settings, buffers, request)
        except Exception as error:
            is_asked_for = settings.fallback == "raise" and not isinstance(error, HandOver)
            if buffers.is_spoiled or is_asked_for or isinstance(error, FallbackWarning):
                fatal.append(error)
            traceback.clear_frames(error.__traceback__)  # This frees the scratch.
            raise

    failure = handling.answer(request, work)
    if fatal:
        raise fatal.pop()
    return failure or (request.why.decode(errors="replace") if request.outcome == Outcome.DECLINED else "")


def _run(routine: XlaRoutine, settings: Settings, buffers: Buffers, request: Request) -> None:
    """Fills the outputs, and notes in the request how the call ran."""
    with record(only_own=True) as reports:
        routine.run(buffers, settings)
    notes.note_outcome(request, reports, settings, buffers.context.device is not None)


def list_call(
    listing: counting.Listing, xla_context: ExecutionContext, unused: Array, *factors: Array
) -> None:
    """Lists a call that JAX makes itself. In a dry run, `factors` are rows of its largest product's."""
    device = _device_of(unused)
    stream = 0 if device is None else xla_context.stream
    counting.add_listing(listing, device, stream, [_raw(each, device, NUMPY) for each in factors])


def _device_of(buffer: Array) -> Device:
    """Returns the GPU that holds one of XLA's buffers, or None for the host."""
    kind, number = buffer.__dlpack_device__()
    return None if kind == DLPACK_CPU else number


def _raw(buffer: Array, device: Device, library: Library) -> Raw:
    """Returns one of XLA's buffers by its address."""
    address = address_of(np.asarray(buffer)) if device is None else gpu_address(buffer)
    return Raw(address, cached(Layout.packed, tuple(buffer.shape), buffer.dtype, device), library)


@contextlib.contextmanager
def _library(device: Device, stream: int) -> Iterator[Library]:
    """Yields the adapter that gives a call its stream and its scratch."""
    if device is None:
        yield NUMPY
        return
    from ozaki.hooks.xla import scratch

    with scratch.on_stream(device, stream) as library:
        yield library
