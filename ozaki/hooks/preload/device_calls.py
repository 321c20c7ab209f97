"""Serves a caught call on device arrays, in the program's own process. c/python.c calls `take`."""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sized

from ozaki.arrays.torch_internals import COMPILER
from ozaki.core.context import OutOfMemory
from ozaki.core.raw import Raw
from ozaki.cuda import availability
from ozaki.hooks.preload import handling
from ozaki.hooks.preload.arguments import Arguments
from ozaki.hooks.preload.structs import Outcome, Request, fitted
from ozaki.linalg import task as tasks

EXECUTION_FAILED = 13  # This is cuBLAS's status, and is an error to cuSOLVER too.
_REFUSALS = ValueError, MemoryError, ImportError, Warning  # With these, a product leaves its result alone.
_settings = functools.cache(handling.run_settings)


def take(address: int) -> bytes:
    """Gives the request at this address its outcome, and returns the message of any failure."""
    request = Request.from_address(address)
    answer = _answer_untraced() if COMPILER in sys.modules else handling.answer
    return answer(request, lambda: _serve(request)).encode(errors="replace")


@functools.cache
def _answer_untraced() -> Callable[[Request, Callable[[], object]], str]:
    """Returns `handling.answer` in a form whose frames PyTorch's compiler does not trace."""
    return sys.modules["torch"].compiler.disable(handling.answer)


def _serve(request: Request) -> None:
    """Carries out a call on the caller's stream, unless it would not gain or the stream stays blocked."""
    is_starting = "ozaki.hooks.preload.caller" not in sys.modules
    if why := availability.unusable():
        raise RuntimeError(why)
    from ozaki.hooks.preload.caller import CALLER, StreamBlocked, turn

    if is_starting:
        request.ready_at = time.monotonic_ns()
    turn.stream, turn.pool, turn.has_begun = request.stream, 0, False
    arguments, settings = Arguments(request, CALLER), _settings()
    try:
        if request.is_new_shape:  # A shape that has been taken before is known to gain.
            handling.check_gain(arguments, settings)
        steps = handling.prepare(arguments, settings)
        if arguments.routine.is_solver:
            _get_ready_to_solve(arguments)
        with _guarding_inputs(arguments, steps):
            handling.carry_out(arguments, settings, steps)
    except StreamBlocked as error:
        traceback.clear_frames(error.__traceback__)
        request.outcome, request.why = Outcome.UNSAFE, fitted("its stream stayed blocked")
    finally:
        request.pool = turn.pool


def _get_ready_to_solve(arguments: Arguments) -> None:
    """Finds now what could fail later, since a solver writes from its first step to its last."""
    library, context = arguments.library, arguments.context
    if arguments.request.is_new_shape:
        context.stream()  # Loading kernels may wait for the GPU, so the stream must be seen to move first.
        task = handling.task_of(arguments)
        tasks.run(task, library, context, _settings(), functools.partial(tasks.recursion_leaf, task))
    if context.free() < tasks.SPARE_BYTES:
        raise OutOfMemory("the GPU has too little memory free")
    context.stream()  # If the stream stays blocked, this raises while the original routine can still run.


@contextlib.contextmanager
def _guarding_inputs(arguments: Arguments, steps: Sized) -> Iterator[None]:
    """Lets a failure through only if the original routine can still run, because it would read what it must.

    Otherwise the call returns the library's error status. cuBLAS's first interface has none, so for that the
    inputs that are overwritten are copied first.
    """
    request, context, count = arguments.request, arguments.context, len(steps)
    inputs = _overwritten_inputs(arguments)
    backups = []
    for raw in inputs if request.has_no_status else ():
        with context.entered(), context.operations():
            backups.append((values := context.array(raw.layout, raw.address), values.copy()))
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # This frees the scratch while its stream surely exists.
        for values, backup in backups:
            with context.entered(), context.operations():
                context.assign(values, backup)
        is_refusal = isinstance(error, _REFUSALS) and len(steps) == count and not arguments.routine.is_solver
        is_untouched = arguments.routine.is_decomposition and not arguments.is_written_to
        if backups or is_refusal or is_untouched or not inputs:
            raise
        request.outcome, request.status = Outcome.NATIVE, EXECUTION_FAILED
        request.why = fitted(f"it failed part-way: {error!r}")


def _overwritten_inputs(arguments: Arguments) -> list[Raw]:
    """Returns the operands that the call both reads and writes."""
    arrays, operands = arguments.arrays, arguments.routine.operands
    # An operand whose other role has gone to an operand of its own is only read, or only written.
    is_replaced = {operands[name].default for name in arrays}
    is_unread = {"c"} if arguments.scalars.get("beta") == 0 else set()
    names = (name for name, each in arguments.operands.items() if each.is_read and each.is_written)
    return [arrays[name] for name in names if name in arrays.keys() - is_replaced - is_unread]
