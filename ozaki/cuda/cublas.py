"""The calls that ozaki makes to cuBLAS: native products, and the INT8 products of one multiply stage."""

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ozaki.core import column_major
from ozaki.core.context import Action, Frame, OutOfMemory
from ozaki.core.steps import Blas
from ozaki.cuda.binding import Binding, Handle, int64, pointer
from ozaki.cuda.int8_calls import Gemm

if TYPE_CHECKING:
    from ozaki.cuda.context import GpuContext

_FLAGS = {"N": 0, "T": 1, "C": 2, "L": 0, "U": 1, "R": 1}  # Its enumerations agree where they share a letter.
_EMULATION_SWITCHES = "CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"
_PEDANTIC_MATH = 2  # Only this mode overrides those variables. It makes DGEMM a fifth slower.
_INT8, _INT32, _COMPUTE_INT32, _DEFAULT_ALGORITHM = 3, 10, 72, -1
HANDLE_BYTES = 2**28  # This is more memory than a handle takes.


def _new_handle(context: "GpuContext") -> Handle:
    """Creates our own handle. On a card too full for that, the array library's is borrowed for one call."""
    made, has_room = ctypes.c_void_p(), context.free() - context.pool.free_bytes() > HANDLE_BYTES
    if has_room and not CUBLAS.function("Create_v2")(ctypes.byref(made)):
        if any(os.environ.get(name, "0") != "0" for name in _EMULATION_SWITCHES):
            CUBLAS.function("SetMathMode")(made, _PEDANTIC_MATH)
        return CUBLAS.handles.setdefault(context.device, Handle(made))
    if not _is_the_only_cublas():
        raise OutOfMemory("the GPU has too little memory free to start cuBLAS")
    return Handle(pointer(context.blas_handle()))


def _is_the_only_cublas() -> bool:
    """Returns whether ours is sure to be the cuBLAS that made the array library's handle."""
    mapped = Path("/proc/self/maps").read_text(errors="replace") if sys.platform == "linux" else ""
    return len(set(re.findall(r"/\S*libcublas\.so\S*", mapped))) == 1


CUBLAS = Binding("cublas", "cublas", "SetStream_v2", _new_handle)


def link(step: Blas) -> Action:
    """Returns the action that carries out a native product, with all but its addresses and scalars ready."""
    call, count, dtype = column_major.call(step), step.out.count, step.out.dtype
    assert call and (count == 1 or step.routine == "gemm")
    name = "gemmStridedBatched" if count > 1 else "syrkx" if step.routine == "syrkx" else f"{step.routine}_v2"
    function, scalar = CUBLAS.function(f"{name}_64", dtype.char), column_major.packer(dtype)
    start = *map(_FLAGS.get, call.flags), *map(int64, call.sizes)
    end = (int64(count),) if count > 1 else ()
    (a, a_steps), (b, b_steps), (c, c_steps) = (
        (each.at, tuple(map(int64, (each.leading, each.batch_stride) if count > 1 else (each.leading,))))
        for each in (call.factors[0], call.factors[-1], call.out)
    )
    has_b, has_beta = len(call.factors) == 2, step.routine != "trmm"

    def multiply(frame: Frame) -> None:
        """Calls the step's routine with this run's addresses and scalars."""
        alpha, beta = column_major.scalars(step, frame)
        first = scalar(alpha.real, alpha.imag), pointer(frame[a]), *a_steps
        second = (pointer(frame[b]), *b_steps) if has_b else ()
        third = (scalar(beta.real, beta.imag),) if has_beta else ()
        CUBLAS.invoke(
            frame.context, function, *start, *first, *second, *third, pointer(frame[c]), *c_steps, *end
        )

    return multiply


def link_int8(gemm: Gemm) -> Action:
    """Returns an INT8 product's action. Being column-major, cuBLAS is asked for outᵀ = right · leftᵀ."""
    (m, n, k), batched = gemm.sizes, gemm.matrices > 1
    function = CUBLAS.function("GemmStridedBatchedEx_64" if batched else "GemmEx_64")
    a, b, c = (
        (kind, *map(int64, (each.pitch, each.stride)[: 1 + batched]))
        for kind, each in ((_INT8, gemm.right), (_INT8, gemm.left), (_INT32, gemm.out))
    )
    alpha, beta = (bytes(ctypes.c_int32(each)) for each in (1, gemm.adds))
    start = _FLAGS["T"], _FLAGS["N"], *map(int64, (n, m, k)), alpha
    end = *c, *[int64(gemm.matrices)] * batched, _COMPUTE_INT32, _DEFAULT_ALGORITHM

    def multiply(frame: Frame) -> None:
        left, right, out = (pointer(frame[each.at]) for each in (gemm.left, gemm.right, gemm.out))
        CUBLAS.invoke(frame.context, function, *start, right, *a, left, *b, beta, out, *end)

    return multiply
