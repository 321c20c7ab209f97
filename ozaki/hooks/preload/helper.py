"""Runs the helper process, which computes a program's caught calls on host arrays.

c/helper.h has the protocol. The program's side starts the helper with a socket as its standard input, and
ends it by closing that.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import time
import warnings
from pathlib import Path

from ozaki.arrays.numpy_arrays import NUMPY
from ozaki.core.context import GpuUnavailable
from ozaki.core.settings import Settings
from ozaki.cuda import availability, compiler
from ozaki.engine.product import LEAST_FREE
from ozaki.hooks.preload import handling
from ozaki.hooks.preload.arguments import Arguments
from ozaki.hooks.preload.handling import Declined
from ozaki.hooks.preload.shared_memory import SharedMemory, available_bytes
from ozaki.hooks.preload.structs import Element, Outcome, Phase, Request, Scope
from ozaki.planning.dispatch import Card

IDLE_SECONDS = 1.5  # After so long without a call, the helper gives its memory back.
CUDA_BYTES = 2**31  # Starting CUDA and its libraries takes less host memory than this.
_COMPUTE_MODE, _SHARED_MODE = 20, 0  # These are cudaDevAttrComputeMode and cudaComputeModeDefault.


class Helper:
    """Serves the calls of one program, which sends them over a socket."""

    def __init__(self, program: socket.socket, settings: Settings) -> None:
        self.program = program
        self.run_settings = settings
        # These are for the call in hand, and name the device that was chosen for it.
        self.settings = settings
        self.memory = SharedMemory()
        self.is_starting = True
        self.has_used_gpu = False
        self.warned: set[str] = set()

    def serve(self) -> None:
        """Answers requests until the program hangs up. Between calls, it gives back what it does not need."""
        is_between_calls = False
        while True:
            if is_between_calls and not select.select([self.program], [], [], IDLE_SECONDS)[0]:
                self._give_back()
            if not (message := self.program.recv(ctypes.sizeof(Request))):
                return
            request = Request.from_buffer_copy(message)
            if request.phase != Phase.DONE:
                self._answer(request)
            is_declined = request.phase == Phase.ASK and request.outcome < Outcome.NATIVE
            is_between_calls = request.phase == Phase.DONE or is_declined

    def _answer(self, request: Request) -> None:
        """Does what an ASK or a RUN message says, and replies with the outcome and any warning."""
        work = self._consider if request.phase == Phase.ASK else self._run
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
            remark = handling.answer(request, lambda: work(request))
        if self.is_starting:  # The answer to the first ASK has also started CUDA, if that is needed.
            request.ready_at, self.is_starting = time.monotonic_ns(), False
        for warning in caught:  # Each warning is passed on only once, as Python would show it.
            text = f"{warning.category.__name__}: {warning.message}"
            if issubclass(warning.category, RuntimeWarning) and not remark and text not in self.warned:
                remark = text
                self.warned.add(text)
        is_accepted = request.phase == Phase.ASK and request.outcome >= Outcome.NATIVE
        reply = bytes(request) + remark.encode(errors="replace")
        if is_accepted and request.mapped < request.bytes:  # The program must map more of the shared memory.
            socket.send_fds(self.program, [reply], [self.memory.file])
        else:
            self.program.send(reply)

    def _consider(self, request: Request) -> None:
        """Accepts a request by reserving shared memory for its operands, or raises `Declined`."""
        arguments = Arguments(request, NUMPY)
        self.settings = self.run_settings
        try:
            card = self._card_for(arguments)
        except Declined:
            if not (request.forced or request.has_no_original):
                raise
            card, self.settings = None, self.settings._replace(device="cpu")
            handling.check_gain(arguments, self.settings)
        self.memory.reserve(request.bytes, for_gpu=card is not None)
        request.outcome = Outcome.NATIVE

    def _card_for(self, arguments: Arguments) -> Card | None:
        """Returns the card that the call should use, once it is sure that this is harmless and will work."""
        if self.settings.device == "auto" and not self.has_used_gpu and available_bytes() < CUDA_BYTES:
            raise Declined("there is too little memory free to start CUDA", Scope.THIS_CALL)
        try:
            card = handling.check_gain(arguments, self.settings)
        except Declined:
            if why := availability.found_missing():
                raise Declined(why, Scope.EVERY_CALL) from None
            raise
        if card and ":" not in self.settings.device:  # The helper uses any GPU that the program has chosen.
            card = availability.card(max(arguments.request.current_gpu, 0)).planned_as(self.settings.profile)
            self.settings = self.settings._replace(device=f"cuda:{card.number}")
        if card:
            self._open_gpu(card.number)
        return card

    def _open_gpu(self, device: int) -> None:
        """Starts CUDA on a GPU, or raises `Declined` if the GPU is exclusive, unusable or nearly full."""
        from cupy.cuda import runtime

        from ozaki.cuda.visit import visit

        if (
            self.run_settings.device == "auto"
            and runtime.deviceGetAttribute(_COMPUTE_MODE, device) != _SHARED_MODE
        ):
            raise Declined("the GPU takes only one process, and is left to the program", Scope.EVERY_CALL)
        try:
            with visit(device, []) as gpu:
                self.has_used_gpu = True
                if gpu.free() < LEAST_FREE:
                    raise MemoryError
        except (GpuUnavailable, MemoryError) as error:
            raise Declined(str(error) or "the GPU has too little memory free", Scope.THIS_CALL) from None

    def _run(self, request: Request) -> None:
        """Computes an accepted call, in place in the shared memory."""
        arguments = Arguments(request, NUMPY, self.memory.address)
        for name, raw in arguments.arrays.items():  # An empty call has no step that would clear its `info`.
            if arguments.operands[name].element == Element.STATUS:
                arguments.context.array(raw.layout, raw.address)[...] = 0
        handling.carry_out(arguments, self.settings, handling.prepare(arguments, self.settings))

    def _give_back(self) -> None:
        """Frees the shared memory, and the GPU memory that lies idle in CuPy's pool."""
        self.memory.give_back()
        if self.has_used_gpu:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def main() -> None:
    """Sets up the helper process, and serves the program until it hangs up. c/keeper.c starts this."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(OSError):  # If memory runs out, the kernel should end us and not the program.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(RuntimeError):  # There may be no home folder.
        os.environ["OZAKI_CACHE_DIR"] = str(compiler.cache_directory().absolute())
    settings = handling.run_settings()
    os.chdir("/")  # The program's folder may be on a disk that is to be unmounted.
    Helper(socket.socket(fileno=0), settings).serve()
