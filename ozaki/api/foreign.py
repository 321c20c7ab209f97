"""PyTorch tensors and JAX arrays, lent to NumPy or CuPy for the length of a call, without a copy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ozaki.api.arrays import EMULATED, on_two_gpus, wrong_output_shape
from ozaki.operand import Array, on_gpu

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)


class _StreamHandle(NamedTuple):
    """The CUDA stream protocol, which older PyTorch streams do not speak."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class _Torch:
    namespace = "torch"

    def gpu_index(self, tensor: Any) -> int | None:
        return tensor.device.index if tensor.is_cuda else None

    def refusal_to_write(self, tensor: Any) -> str | None:
        if tensor.is_conj() or tensor.is_neg():
            return "it is a lazily conjugated or negated view"
        return None

    def lend(self, tensor: Any) -> Array:
        if tracks_gradient(tensor):
            raise ValueError(
                "a tensor requires a gradient, which flows only through ozaki.matmul without out; "
                "use that, or detach the tensor"
            )
        # DLPack cannot express the lazy bits, so a tensor that has one is the one case that is copied.
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return sys.modules["cupy"].from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()

    def adopt(self, array: Array) -> Any:
        import torch

        return torch.from_dlpack(array) if on_gpu(array) else torch.from_numpy(array)

    def note_write(self, tensor: Any) -> None:
        import torch

        torch.autograd.graph.increment_version(tensor)  # or a backward pass would use the new values

    @contextmanager
    def ordered(self, index: int) -> Iterator[None]:
        """Queue CuPy's work on PyTorch's current stream, which also keeps both allocators safe."""
        import cupy
        import torch

        with torch.cuda.device(index):
            address = torch.cuda.current_stream().cuda_stream
            stream = cupy.cuda.Stream.null
            if address:
                stream = cupy.cuda.Stream.from_external(_StreamHandle(address))
            with stream:
                yield


class _Jax:
    namespace = "jax.numpy"

    def gpu_index(self, array: Any) -> int | None:
        import jax

        if isinstance(array, jax.core.Tracer):
            raise TypeError("ozaki takes concrete JAX arrays: call it outside jax.jit, jax.grad and jax.vmap")
        if len(array.devices()) > 1:
            raise ValueError("a JAX array is spread over several devices; move it to one")
        (device,) = array.devices()
        return None if device.platform == "cpu" else device.local_hardware_id

    def refusal_to_write(self, array: Any) -> str | None:
        return "JAX arrays are immutable"

    def lend(self, array: Any) -> Array:
        return (np if self.gpu_index(array) is None else sys.modules["cupy"]).from_dlpack(array)

    def adopt(self, array: Array) -> Any:
        import jax

        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise TypeError(f"the result is {array.dtype}, which JAX would truncate; set jax_enable_x64")
        if not array.flags.c_contiguous or not (on_gpu(array) or array.flags.writeable):
            array = array.copy()  # JAX computes on its own row-major buffers only
        return jax.dlpack.from_dlpack(array)

    @contextmanager
    def ordered(self, index: int) -> Iterator[None]:
        """DLPack orders the hand-overs, but JAX may reuse an operand's memory as soon as we return."""
        import cupy

        try:
            yield
        finally:
            cupy.cuda.get_current_stream().synchronize()


_TORCH, _JAX = _Torch(), _Jax()


@functools.lru_cache(maxsize=128)
def _owner_of_type(kind: type) -> _Torch | _Jax | None:
    # By name, because a type can only come from a library that is already imported.
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if "torch" in packages:
        return _TORCH
    return _JAX if packages & {"jax", "jaxlib"} else None


def _owner(value: Any) -> Any:
    kind: type = type(value)
    return _owner_of_type(kind)


def gpu_index(value: Any) -> int | None:
    if owner := _owner(value):
        return owner.gpu_index(value)
    return value.device.id if on_gpu(value) else None


def among(*values: object) -> bool:
    """Whether any of `values` belongs to PyTorch or JAX."""
    return any(map(_owner_of_type, map(type, values)))


def is_tensor(value: object) -> bool:
    return _owner(value) is _TORCH


def tracks_gradient(value: Any) -> bool:
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def refusal_to_write(value: Any) -> str | None:
    """Why `value` cannot be written in place, if it is foreign and cannot."""
    owner = _owner(value)
    return owner.refusal_to_write(value) if owner else None


def check_output(out: Any) -> None:
    if refusal := refusal_to_write(out):
        raise ValueError(f"cannot write to out: {refusal}")


def assign(out: Any, result: Any) -> Any:
    """Copy a result that PyTorch or JAX computed itself into `out`."""
    if tuple(out.shape) != tuple(result.shape):
        raise wrong_output_shape(tuple(out.shape), tuple(result.shape))
    out[...] = result
    return out


def unemulated_library(*operands: Any) -> ModuleType | None:
    """`torch` or `jax.numpy` if one of its `operands` has a type that is not emulated."""
    for operand in operands:
        owner = _owner(operand)
        if owner and str(operand.dtype).removeprefix("torch.") not in _EMULATED_NAMES:
            return sys.modules[owner.namespace]
    return None


def call(function: Callable[..., Any], operands: Sequence[Any], out: Any = None) -> Any:
    """`function(*operands, out)` on NumPy and CuPy arrays; its array, or list of them, in the caller's type.

    That is the type of an operand on the GPU if there is one. If `function` returns `out`, so does this.
    """
    values = [*operands, out]
    places = [gpu_index(value) for value in values]
    gpus = sorted({place for place in places if place is not None})
    if len(gpus) > 1:
        raise on_two_gpus(*gpus[:2])
    leading = [value for value, place in zip(values, places, strict=True) if place is not None or not gpus]
    owners = list(dict.fromkeys(filter(None, map(_owner, leading))))

    def adopted(array: Any) -> Any:
        return owners[0].adopt(array if on_gpu(array) else np.asarray(array)) if owners else array

    with ExitStack() as stack:
        if gpus:
            stack.enter_context(_on_gpu(gpus[0], owners, with_cupy_arrays=any(map(on_gpu, values))))
        lent = [_owner(value).lend(value) if _owner(value) else value for value in values]
        result = function(*lent)
        if out is not None and result is lent[-1]:
            if is_tensor(out):
                _TORCH.note_write(out)
            return out
        return list(map(adopted, result)) if isinstance(result, list) else adopted(result)


@contextmanager
def _on_gpu(index: int, owners: Sequence[_Torch | _Jax], with_cupy_arrays: bool) -> Iterator[None]:
    try:
        import cupy
    except ImportError as error:
        raise ImportError("arrays on a GPU need CuPy: install ozaki[cuda12] or ozaki[cuda13]") from error

    with cupy.cuda.Device(index), ExitStack() as stack:
        callers = cupy.cuda.get_current_stream()
        for owner in owners:
            stack.enter_context(owner.ordered(index))
        ours = cupy.cuda.get_current_stream()
        two_streams = with_cupy_arrays and ours.ptr != callers.ptr
        if two_streams:
            ours.wait_event(callers.record())
        yield
        if two_streams:
            callers.wait_event(ours.record())
