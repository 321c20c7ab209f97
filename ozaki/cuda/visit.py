"""A GPU for the length of one call on host arrays, whose library has no stream or memory there."""

import atexit
import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import cupy
from cuda.bindings import driver as cuda_driver
from cupy.cuda import driver, runtime

from ozaki.core.context import GpuUnavailable, OutOfMemory
from ozaki.cuda import availability
from ozaki.cuda.context import GpuContext, ignoring_captures, returning_scratch

_context_numbers: dict[int, int] = {}  # A GPU's context gets a new number when the GPU is reset.


@contextmanager
def visit(device: int, owners: list[object]) -> Iterator[GpuContext]:
    """Makes the GPU current for a block. At its end, `owners` is cleared and large scratch goes back.

    If CUDA fails before the block has written to a host array, the error is a `GpuUnavailable`.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context((context := GpuContext(device)).entered())
            stack.enter_context(ignoring_captures())
            obstacle = _obstacle(context)
        except OutOfMemory:
            raise
        except Exception as error:
            raise GpuUnavailable(f"the GPU cannot be opened ({error})") from error
        if obstacle:
            raise GpuUnavailable(obstacle)
        stack.enter_context(returning_scratch(owners))
        try:
            yield context
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            if context.has_written_to_host:
                raise
            raise GpuUnavailable(f"the GPU failed ({error})") from error


def can_visit(device: int) -> bool:
    """Returns whether host arrays could go to this GPU now."""
    if availability.unusable():
        return False
    with suppress(GpuUnavailable, OutOfMemory), visit(device, []):
        return True
    return False


@atexit.register
def _keep_cupy_kernels() -> None:
    """Keeps CuPy from unloading its kernels at exit, which prints errors after a fork or a reset.

    A program that has only host arrays never asked for them.
    """
    if _context_numbers:
        kernels = [each for each in gc.get_objects() if type(each) is cupy.cuda.Function]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([kernels, GpuContext.pool]))


def _obstacle(context: GpuContext) -> str | None:
    """Returns why the GPU, which is current, must not be used now."""
    _, number = cuda_driver.cuCtxGetId(driver.ctxGetCurrent())
    if _context_numbers.setdefault(context.device, number) != number:
        return "the GPU has been reset"
    # The default stream answers with an error while any stream that it would wait for is being captured.
    error, is_captured = cuda_driver.cuStreamIsCapturing(context.stream())
    torch = getattr(sys.modules.get("torch"), "cuda", None)
    if error or is_captured or (torch and torch.is_initialized() and torch.is_current_stream_capturing()):
        return "a CUDA graph is being captured, and it cannot hold a call on host arrays"
    return None
