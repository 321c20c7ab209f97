"""PyTorch tensors. Imported only once there is one."""

import sys
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ozaki.arrays import door
from ozaki.arrays.library import Description, Library
from ozaki.core.layout import Device, Layout
from ozaki.core.site import Site

_NAMES = "float64 complex128 float32 complex64 float16 bool uint8 int8 int16 int32 int64 uint16 uint32 uint64"
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split() if hasattr(torch, name)}
_FROM_NUMPY = {theirs: ours for ours, theirs in _TO_NUMPY.items()}


class Torch(Library):
    namespace = "torch"

    def describe(self, value: Any) -> Description:
        check_plain(value)
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "a tensor requires a gradient, which flows only through ozaki.matmul without out; "
                "use that, or detach the tensor"
            )
        if (dtype := _TO_NUMPY.get(value.dtype)) is None:
            raise TypeError(f"a tensor of type {value.dtype} cannot be used in this call: cast it")
        if value.is_conj() or value.is_neg() or value._is_zerotensor():  # its values are not in its memory
            value = value.clone()
        if value.numel() and not value.untyped_storage().nbytes():
            raise ValueError("a tensor's storage has been freed")
        address, size = value.data_ptr(), dtype.itemsize
        strides = tuple([stride * size for stride in value.stride()])
        device = value.get_device() if value.is_cuda else None
        return (self, tuple(value.shape), strides, dtype, device, not address % size), address, value

    def empty(self, layout: Layout, order: str) -> tuple[int, Any]:
        if layout.dtype not in _FROM_NUMPY:
            raise TypeError(f"the result is {layout.dtype}, which PyTorch cannot hold")
        strides = [stride // layout.dtype.itemsize for stride in layout.strides]
        device = "cpu" if layout.device is None else layout.device
        tensor = torch.empty_strided(layout.shape, strides, dtype=_FROM_NUMPY[layout.dtype], device=device)
        return tensor.data_ptr(), tensor

    def site(self, device: Device) -> Site:
        if device is None:
            return Site()
        return door.adapter("cupy_arrays").site(
            device,
            stream=lambda: torch.cuda.current_stream(device).cuda_stream,
            allocator=lambda size: self.empty(Layout((size,), (1,), np.dtype("B"), device), "C"),
            blas_handle=torch.cuda.current_blas_handle,
        )

    def has_own_arithmetic(self, value: Any) -> bool:
        if type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter):
            return False
        hooks = "__torch_function__", "__torch_dispatch__"
        return any(hook in vars(kind) for kind in type(value).__mro__[:-3] for hook in hooks)  # below Tensor

    def refusal_to_write(self, value: Any) -> str | None:
        return "it is a lazily conjugated or negated view" if value.is_conj() or value.is_neg() else None

    def written(self, value: Any) -> Any:
        torch.autograd.graph.increment_version(value)  # or a backward pass would use the new values
        return value


LIBRARY = Torch()


def check_plain(tensor: Any) -> None:
    """Refuse a tensor that is more than the numbers at its address, or whose use is being recorded."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()):
        raise RuntimeError("ozaki cannot be traced: the trace would hold this call's result as a constant")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"a tensor is sparse or nested ({tensor.layout}): make it dense, or use torch.matmul")
    if LIBRARY.has_own_arithmetic(tensor):
        raise TypeError(f"a {type(tensor).__name__} has arithmetic of its own, which this call would lose")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise TypeError(f"a tensor is on the device {tensor.device}, but ozaki runs on CPUs and CUDA GPUs")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError("ozaki does not work under torch.func's transformations, such as vmap, grad and jvp")
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError("a tensor has a forward-mode tangent, which ozaki would drop")
