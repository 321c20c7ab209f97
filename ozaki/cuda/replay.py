"""Decides when a solver's call on a GPU is traced, and runs the trace in place of the solver's Python.

No trace is used for an alpha of zero, or on a captured stream. Nor is there one for work that uses the
context directly, or that reads a norm outside `backend.expect`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from cupy.cuda import runtime

from ozaki.core import observers
from ozaki.core.backend import Backend
from ozaki.core.cache import cached
from ozaki.core.context import Context, KernelError, OutOfMemory
from ozaki.core.layout import Array
from ozaki.cuda import tracing
from ozaki.cuda.backend import GpuBackend
from ozaki.cuda.context import GpuContext
from ozaki.cuda.mailbox import Workbench
from ozaki.cuda.queue import Queue
from ozaki.cuda.solver_steps import ResultMaker, SolverFrame, SolverProgram

LONGEST_PAUSE = 256  # However often its guards fail, a program is tried again after so many calls.

# It does a solver's work with a backend, for the addresses of its operands and new results, and its scalars.
Work: TypeAlias = Callable[[Sequence[int], tuple[complex, ...], Backend], None]


class _Trace:
    """A solver's program for one stream, and for one pattern of which operands have the same address.

    The stream counts because the size of cuSOLVER's workspace may depend on it.
    """

    def __init__(self, replay: "Replay", stream: int, scalars: int, *slots: int) -> None:
        self._replay, self._scalars, self._slots = replay, scalars, slots
        # So many calls will not use the program. A signature that never comes again is not worth a trace, nor
        # is a program that keeps stopping worth a run. Threads may miscount this, which changes no result.
        self.pause = 1
        self.next_pause = 0
        self.frames: dict[Workbench, SolverFrame] = {}

    @functools.cached_property
    def program(self) -> SolverProgram | None:
        """The solver's steps, or None if it cannot be traced."""
        context, results, operands = self._replay.context, self._replay.results, len(self._slots)
        tracer = tracing.Tracer(context, operands, results, self._replay.overwrites)
        slots = *self._slots, *range(operands, operands + len(results))
        addresses = list(map(tracing.made_up_address, slots))
        scalars = cast(tuple[complex, ...], tuple(map(tracing.UnknownScalar, range(self._scalars))))
        try:
            self._replay.run_python(tracing.AbsentGpu(context.device), addresses, scalars, tracer)
        except (tracing.Untraceable, KernelError):
            return None
        return tracer.program()


class Replay:
    """A solver for one signature. Its result is the same, bit for bit, whether or not a trace is used.

    `run_task(context, work=...)` calls its `work` with a backend. Neither it nor `work` may have any state.
    `overwrites` says whether `work` may write to an operand. A trace hides the solver from any observer, so
    it is used beside one only if the call `is_counted` already, as a caught call is.
    """

    def __init__(
        self,
        context: Context,
        run_task: Callable[..., None],
        work: Work,
        results: Sequence[ResultMaker],
        overwrites: bool,
        is_counted: bool = False,
    ) -> None:
        self.context, self._run_task, self._work = cast(GpuContext, context), run_task, work
        self.results, self.overwrites, self._is_counted = results, overwrites, is_counted

    def run_python(
        self, context: Context, addresses: Sequence[int], scalars: tuple[complex, ...], queue: Queue
    ) -> None:
        """Runs the solver as it is written, with a backend that uses this queue."""

        def work(backend: GpuBackend) -> None:
            backend.queue = queue
            self._work(addresses, scalars, backend)

        self._run_task(context, work=work)

    def run(self, operands: list[int], scalars: tuple[complex, ...]) -> list[Array]:
        """Solves for the operands at these addresses, and returns the new results."""
        context = self.context
        before = context.enter()
        try:
            stream = context.stream()
            trace = cached(_Trace, self, stream, len(scalars), *map(operands.index, operands))
            is_observed = observers.observer and not self._is_counted
            if trace.pause > 0:
                trace.pause -= 1
            elif not (is_observed or 0 in scalars or (stream and runtime.streamIsCapturing(stream))):
                program = trace.program
                if (
                    program
                    and (results := self._run_program(trace, program, stream, operands, scalars)) is not None
                ):
                    return results
            return self._finish_in_python(operands[:], [], scalars, Queue(context))
        finally:
            if before:
                context.leave(before)

    def _run_program(
        self,
        trace: _Trace,
        program: SolverProgram,
        stream: int,
        operands: list[int],
        scalars: tuple[complex, ...],
    ) -> list[Array] | None:
        """Runs the program, and returns the new results, or None if there is no memory for its scratch."""
        mailbox = Workbench.take(self.context.device)
        if not (frame := trace.frames.get(mailbox)):
            try:
                frame = trace.frames[mailbox] = SolverFrame(program, self.context, stream, mailbox)
            except OutOfMemory:
                mailbox.give_up()
                return None
        frame.addresses[: len(operands)], frame.scalars, frame.mail = operands, scalars, b""
        results = frame.results
        try:
            for call in frame.calls:
                if (done := call()) is not None:
                    trace.pause, trace.next_pause = (
                        trace.next_pause,
                        min(2 * trace.next_pause + 2, LONGEST_PAUSE),
                    )
                    self._resume(program, frame, done, len(operands))
                    break
            else:
                trace.next_pause = 0
        except BaseException:
            runtime.streamSynchronize(stream)  # A kernel may be about to write to the mailbox or its scratch.
            raise
        finally:
            frame.results = []
            frame.owners.clear()
            mailbox.give_up()
        return results

    def _resume(self, program: SolverProgram, frame: SolverFrame, done: int, operands: int) -> None:
        """Lets the solver's Python take over from a program that has stopped, and waits for its work."""
        if not done:  # The solver starts afresh, and allocates temporaries of its own.
            frame.owners.clear()
        known = frame.addresses[: operands + len(frame.results)]
        self._finish_in_python(known, frame.results, frame.scalars, tracing.Resumer(program, frame, done))
        runtime.streamSynchronize(frame.stream)  # That work may use the scratch.

    def _finish_in_python(
        self, addresses: list[int], results: list[Array], scalars: tuple[complex, ...], queue: Queue
    ) -> list[Array]:
        """Makes the new results that these lists still lack, does `run_python`, and returns all of them."""
        for make in self.results[len(results) :]:
            address, result = make()
            addresses.append(address)
            results.append(result)
        self.run_python(self.context, addresses, scalars, queue)
        return results
