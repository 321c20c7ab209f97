"""The adapter for PyTorch tensors. It is imported only once a call has a tensor."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar

import numpy as np
import torch

from ozaki.arrays import adapters
from ozaki.arrays.library import Framework, TypeAndDevice
from ozaki.arrays.torch_internals import (
    example_size,
    has_tangent,
    is_implicit_zero,
    is_in_func_transform,
    is_stand_in,
    is_tracing,
    is_wrapped,
    opts_out_of_overrides,
    unwrapped,
)
from ozaki.core.context import Context
from ozaki.core.epilogue import activated
from ozaki.core.job import Activation
from ozaki.core.layout import Array, Device, DType, Layout, Sizes
from ozaki.core.library import Description, Library

_NAMES = "float64 complex128 float32 complex64 float16 bool uint8 int8 int16 int32 int64 uint16 uint32 uint64"
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split() if hasattr(torch, name)}
_FROM_NUMPY = {numpy_dtype: torch_dtype for torch_dtype, numpy_dtype in _TO_NUMPY.items()}
_ONLY_PRODUCTS = "only matmul, einsum, tensordot and dot, without out,"
_WAY_ROUND = "call PyTorch's own function under `ozaki run`, which speeds that up"
_NO_VALUES = (
    "a tensor is on the meta device, so it has no values: only matmul, einsum, tensordot and dot take one, "
    "and their out must be on that device if an operand is, and only then"
)

# It is True while a compiled graph makes the call. The graph may have tangents that `forward_ad` cannot see.
in_graph = ContextVar("ozaki_in_graph", default=False)


class Torch(Framework):
    """Adapts PyTorch, and makes results of `result_class`.

    Each subclass of `Tensor` that inherits its operations has an adapter of its own.
    """

    namespace = "torch"
    xp = torch

    def __init__(self, result_class: type[torch.Tensor]) -> None:
        self.result_class = result_class

    def describe(self, value: torch.Tensor) -> Description:
        """Returns the key, the address and the owner of a tensor. Raises if it is transformed or meta."""
        device = self.device_of(value)
        dtype = self.type_of(value)
        _refuse_transformed(value)
        if value.is_meta:
            raise TypeError(_NO_VALUES)
        library = self if type(value) is torch.Tensor else _library_of_class(type(value))
        if value.is_conj() or value.is_neg() or is_implicit_zero(value):
            value = unwrapped(value.clone())  # The memory of such a tensor does not hold its values.
        if value.numel() and not value.untyped_storage().nbytes():
            raise ValueError("a tensor's storage has been freed")
        address = value.data_ptr()
        itemsize = dtype.itemsize
        strides = tuple([stride * itemsize for stride in value.stride()])
        aligned = not address % itemsize
        return (library, tuple(value.shape), strides, dtype, device, aligned), address, value

    def layout_of_meta(self, value: torch.Tensor) -> Layout:
        """Returns the layout of a meta tensor, as if it were on the CPU."""
        device = self.device_of(value)
        dtype = self.type_of(value)
        _refuse_transformed(value)
        strides = tuple(stride * dtype.itemsize for stride in value.stride())
        return Layout(tuple(value.shape), strides, dtype, device)

    def empty(self, layout: Layout, order: str) -> tuple[int, torch.Tensor]:
        """Allocates a tensor with the layout's strides. Returns its address and the tensor."""
        strides = [stride // layout.dtype.itemsize for stride in layout.strides]
        device = "cpu" if layout.device is None else layout.device
        tensor = torch.empty_strided(layout.shape, strides, dtype=torch_type(layout.dtype), device=device)
        tensor = unwrapped(tensor)
        return tensor.data_ptr(), tensor

    def deliver(self, array: torch.Tensor, layout: Layout) -> torch.Tensor:
        """Returns a tensor from `empty` as an instance of `result_class`."""
        return array if self.result_class is torch.Tensor else array.as_subclass(self.result_class)

    def outranks(self, other: Library) -> bool:
        """Returns whether this adapter makes the result, when an earlier operand belongs to the other.

        As in PyTorch, the result has the class that derives from those of all the other operands.
        """
        if not isinstance(other, Torch):
            return super().outranks(other)
        mine, theirs = self.result_class, other.result_class
        if not (issubclass(mine, theirs) or issubclass(theirs, mine)):
            names = f"{theirs.__name__} and {mine.__name__}"
            raise TypeError(f"the result has no class, since neither of {names} derives from the other")
        return not issubclass(theirs, mine)

    def operator(self) -> Callable[..., torch.Tensor]:
        """Returns the function that applies ozaki's operator. The first call registers the operator."""
        return importlib.import_module("ozaki.api.frameworks.torch_operator").product

    def context(self, device: Device) -> Context:
        """Returns a new context. On a GPU it uses PyTorch's current stream, allocator and cuBLAS handle."""
        if device is None:
            return Context()
        return adapters.adapter("cupy_arrays").context(
            device,
            stream=lambda: torch.cuda.current_stream(device).cuda_stream,
            allocator=lambda size: self.empty(Layout((size,), (1,), np.dtype("B"), device), "C"),
            blas_handle=torch.cuda.current_blas_handle,
        )

    def has_own_arithmetic(self, value: torch.Tensor) -> bool:
        """Returns whether the tensor's class overrides PyTorch's operations."""
        return type(value) is not torch.Tensor and _overrides_operations(type(value))

    def refusal_to_write(self, value: torch.Tensor) -> str | None:
        """Returns why the tensor cannot be written to, or None if it can."""
        return "it is a lazily conjugated or negated view" if value.is_conj() or value.is_neg() else None

    def written(self, value: torch.Tensor) -> torch.Tensor:
        """Tells autograd that the tensor has changed, and returns it."""
        torch.autograd.graph.increment_version(value)  # Otherwise a backward pass would use the new values.
        return value

    def shape_of(self, value: torch.Tensor) -> Sizes:
        """Returns the tensor's shape, with each symbolic size replaced by its value in this call.

        Only the order of a contraction's products depends on those values.
        """
        return tuple([size if type(size) is int else _concrete_size(size) for size in value.shape])

    def is_recording(self) -> bool:
        """Returns whether the call is inside `torch.func`, a trace or a compiled graph."""
        return is_in_func_transform() or is_tracing() or in_graph.get()

    def is_traced(self, value: torch.Tensor) -> bool:
        """Returns whether the tensor's values are out of reach, as in a trace or under `torch.func`."""
        return self.is_recording() or is_wrapped(value) or value.is_meta or is_stand_in(type(value))

    def is_transformed(self, value: torch.Tensor) -> bool:
        """Returns whether the tensor is traced, needs a gradient, or carries a tangent."""
        if self.is_traced(value):
            return True
        return (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)

    def constant_part(self, value: Array) -> torch.Tensor | None:
        """Returns the tensor detached from its derivatives, or None if it is traced or is no tensor."""
        return value.detach() if isinstance(value, torch.Tensor) and not self.is_traced(value) else None

    def type_of(self, value: torch.Tensor) -> DType:
        """Returns the tensor's type as a NumPy dtype, or raises if NumPy has no such type."""
        if (dtype := _TO_NUMPY.get(value.dtype)) is None:
            raise TypeError(f"a tensor of type {value.dtype} cannot be used in this call: cast it")
        return dtype

    def device_of(self, value: torch.Tensor) -> Device:
        """Returns the number of the tensor's GPU, or None on the CPU and on the meta device.

        Raises for a tensor that is sparse or nested, has its own arithmetic, or is on any other device.
        """
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(
                f"a tensor is sparse or nested ({value.layout}): make it dense, or use torch.matmul"
            )
        if self.has_own_arithmetic(value):
            raise TypeError(f"a {type(value).__name__} has arithmetic of its own, which this call would lose")
        if (device := value.device).type not in ("cpu", "cuda", "meta"):
            raise TypeError(f"a tensor is on the device {device}, but ozaki runs on CPUs and CUDA GPUs")
        return device.index if device.type == "cuda" else None

    def adopt(self, value: Array, device: Device, copy: bool = True) -> torch.Tensor:
        """Converts any library's array to a tensor on the device. A meta tensor stays where it is."""
        if not isinstance(value, torch.Tensor):
            array = adapters.array_of(value)
            if not isinstance(array, np.ndarray):
                value = torch.from_dlpack(array.copy() if copy else array)
            else:  # PyTorch takes neither negative strides nor another byte order.
                value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), "K", copy=copy))
        # Even a `to` that does nothing would tie an exported graph to this device and type.
        is_there = value.is_meta or value.device.index == device
        return value if is_there else value.to("cpu" if device is None else device)

    def side_by_side(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors, all moved to the meta device if any of them is there."""
        return [x.to("meta") for x in arrays] if any(x.is_meta for x in arrays) else list(arrays)

    def own_types(self) -> AbstractContextManager[object]:
        """Returns a block in which autocast is off, on the CPU and on GPUs."""
        blocks = ExitStack()
        for device in "cpu", "cuda":
            if torch.is_autocast_enabled(device):
                blocks.enter_context(torch.autocast(device, enabled=False))
        return blocks

    def cast(self, value: torch.Tensor, dtype: DType) -> torch.Tensor:
        """Returns the tensor converted to PyTorch's equivalent of a NumPy dtype."""
        wanted = torch_type(dtype)
        return value if value.dtype is wanted else value.to(wanted)

    def activated(self, value: torch.Tensor, activation: Activation) -> torch.Tensor:
        """Returns the result of applying ReLU or GELU to the tensor, in PyTorch's operations."""
        return activated(torch, value, activation)

    def placed(self, a: torch.Tensor, b: torch.Tensor) -> TypeAndDevice | None:
        """Returns the type and the device that two ordinary tensors share, or else None."""
        # A small product may be one of a large batch, which `vmap` hides.
        if a.dtype is not b.dtype or is_in_func_transform() or torch.jit.is_tracing():
            return None
        if not (a.dtype in _TO_NUMPY and _is_ordinary(a) and _is_ordinary(b)):
            return None
        device = a.get_device()  # It is -1 on the CPU.
        if device != b.get_device() or not (a.is_cuda or a.is_cpu):
            return None
        return _TO_NUMPY[a.dtype], None if device < 0 else device

    def product(
        self, left: str, right: str, out: str
    ) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        """Returns a function that computes this `einsum` of two tensors, with a result in C order."""
        # `matmul` starts sooner than `einsum`, so it is used for a batch of matrices, transposed or not.
        inner = "".join((set(left) & set(right)) - set(out))
        if len(out) > 1 and len(inner) == 1:
            batch, row, column = out[:-2], out[-2], out[-1]
            a_is_straight = left == batch + row + inner
            b_is_straight = right == batch + inner + column
            if a_is_straight and b_is_straight:
                return torch.matmul
            a_is_transposed = left == batch + inner + row
            b_is_transposed = right == batch + column + inner
            if (a_is_straight or a_is_transposed) and (b_is_straight or b_is_transposed):
                return lambda a, b: (a if a_is_straight else a.mT) @ (b if b_is_straight else b.mT)
        return lambda a, b: torch.einsum(f"{left},{right}->{out}", a, b).contiguous()


LIBRARY = Torch(torch.Tensor)


@adapters.cache_by_type
def _library_of_class(cls: type[torch.Tensor]) -> Torch:
    """Returns the adapter whose results have the class that PyTorch gives for this subclass of `Tensor`."""
    return LIBRARY if opts_out_of_overrides(cls) else Torch(cls)


@adapters.cache_by_type
def _overrides_operations(cls: type[torch.Tensor]) -> bool:
    """Returns whether a subclass of `Tensor` changes what PyTorch's operations do with it."""

    def overrides(hook: str) -> bool:
        """Returns whether the class replaces the `Tensor` method of this name."""
        return inspect.getattr_static(cls, hook) is not inspect.getattr_static(torch.Tensor, hook)

    has_own_functions = overrides("__torch_function__") and not opts_out_of_overrides(cls)
    return (has_own_functions or overrides("__torch_dispatch__")) and not is_stand_in(cls)


def _refuse_transformed(tensor: torch.Tensor) -> None:
    """Raises if reading only the tensor's values would drop a derivative, a batch or a trace."""
    if is_tracing() or is_stand_in(type(tensor)):
        raise RuntimeError(
            f"this call cannot be traced, as its result would be frozen: {_ONLY_PRODUCTS} can. "
            f"Instead, {_WAY_ROUND}"
        )
    if is_wrapped(tensor):
        raise TypeError(f"{_ONLY_PRODUCTS} work under torch.func's vmap, grad and jvp. Instead, {_WAY_ROUND}")
    if has_tangent(tensor):
        raise ValueError(
            f"a tensor has a forward-mode tangent, but {_ONLY_PRODUCTS} carry one. Instead, {_WAY_ROUND}"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"a tensor requires a gradient, but {_ONLY_PRODUCTS} have one: detach it, or {_WAY_ROUND}"
        )


def torch_type(dtype: DType) -> torch.dtype:
    """Returns PyTorch's equivalent of a result's NumPy dtype, or raises if there is none."""
    if dtype not in _FROM_NUMPY:
        raise TypeError(f"the result is {dtype}, which PyTorch cannot hold")
    return _FROM_NUMPY[dtype]


def _concrete_size(size: torch.SymInt | torch.Tensor) -> int:
    """Returns the value that a traced size has in this call, or 2 if that is unknown or zero."""
    return (example_size(size) or 2) if isinstance(size, torch.SymInt) else int(size)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is dense, and either has data or stands in for data of a known shape."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return not is_wrapped(tensor) and bool(tensor.data_ptr())
    return is_stand_in(type(tensor)) and all(type(size) is int for size in tensor.shape)
